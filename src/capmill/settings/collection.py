"""A collection: a directory of videos to caption."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from capmill.settings.base import OneOrMore, Settings
from capmill.settings.inference import ModelOptions

MIN_WINDOW_SECONDS = 0.1
DEFAULT_MIN_SHOT_SECONDS = 0.4
DEFAULT_SPEECH_MODEL = "openai/whisper-small"
ORIGINAL = "original"  # the experiment that holds the captions from before a review
REVIEWED_PREDICTIONS = "corrections/"  # its `predictions`, which each dataset resolves
MAX_EXPORT_SECONDS = 600  # a clip's sound is in memory while it is encoded
Flag = Literal["blank", "static", "duplicate", "short"]
_Side = Annotated[int, Field(ge=16, le=8192, multiple_of=2)]


def get_corrections_path(collection: str) -> Path:
    return Path("corrections", f"{collection}.csv")


def get_reviewed_path(dataset: str, role: Literal["references", "predictions"]) -> Path:
    """A table that planning derives from the corrections, for a dataset of a collection."""
    return Path(".snakemake/capmill/reviewed", dataset, f"{role}.csv")


class EncodingSettings(Settings):
    size: _Side | tuple[_Side, _Side] | None = None  # a limit on the shorter side, or exact
    fps: float | None = Field(None, ge=1, le=240)
    crop_bars: bool = False
    crf: int = Field(18, ge=1, le=51)  # x264's constant rate factor


class ExportSettings(EncodingSettings):
    format: Literal["videofolder", "webdataset"] = "videofolder"
    caption_prefix: str = ""
    keep_flags: Annotated[tuple[Flag, ...], OneOrMore] = ()
    min_duration: float = Field(0, ge=0)
    max_duration: PositiveFloat = Field(MAX_EXPORT_SECONDS, le=MAX_EXPORT_SECONDS)
    min_motion: float = Field(0, ge=0, le=1)
    max_motion: float = Field(1, ge=0, le=1)
    min_confidence: float = Field(0, ge=0, le=1)

    def get_encoding(self) -> EncodingSettings:
        return EncodingSettings(**self.model_dump(include=set(EncodingSettings.model_fields)))


class CollectionSettings(ModelOptions):
    videos: str = Field(min_length=1)
    # DATASET_EXPERIMENT, a model folder or hf/ORG/NAME. Without one, the pretrained model.
    model: str | None = Field(None, min_length=1)
    sample: PositiveInt | None = None  # caption only this many of the videos
    every: float | None = Field(None, ge=MIN_WINDOW_SECONDS)
    shots: bool = False
    min_shot: float | None = None
    merge: bool = True  # adjacent shots with equal captions
    transcribe: bool = False
    language: str | None = None  # of the speech
    speech_model: str | None = None
    speech_context: bool = False  # add each clip's transcript to the prompt
    index: bool = False  # keep frame embeddings, for search
    export: ExportSettings = ExportSettings()

    @model_validator(mode="after")
    def _validate_segmentation(self) -> Self:
        if self.every and self.shots:
            raise ValueError("`every` and `shots` are two ways to divide a video. Choose one.")
        return self
