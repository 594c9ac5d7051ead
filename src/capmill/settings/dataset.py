"""The locations and the layout of a dataset's files."""

from typing import Any, Literal

from pydantic import Field

from capmill.settings.base import Settings, StringList

# Whether missing videos are allowed: in every split, in none, or only in training.
AllowMissing = bool | Literal["train"]


class Columns(Settings):
    video: str | None = None
    caption: StringList = ()
    split: str | None = None
    start: str | None = None
    end: str | None = None
    span: str | None = None  # one column that holds both the start and the end
    group: str | None = None
    source: str | None = None
    category: str | None = None
    language: str | None = None


class Annotations(Settings):
    """Everything that the corpus depends on."""

    videos: StringList = ()
    captions: StringList = Field(min_length=1)
    columns: Columns = Columns()
    sheet: str | None = None
    language: StringList = ()  # the values of the language column to keep
    caption_separator: str | None = None  # between the captions in one cell; "" for none
    segments: bool = True  # False ignores the times, so that every clip is a whole file
    chunk_seconds: float | None = Field(None, gt=0)  # if `span` holds indices of chunks this long
    split: Literal["auto", "stated", "seeded", "test"] = "auto"
    split_seed: int = 0
    group_by_source: bool = True
    allow_missing: AllowMissing = False
    allow_copies: bool = False  # accept test clips that copy, or share a recording with, training

    @property
    def reads_splits(self) -> bool:
        return self.split in ("auto", "stated")


class PredictionAnnotations(Annotations):
    """A model's captions, which have the same layouts but another text column."""

    column_option: str = "--column NAME"  # the option that error messages suggest for the column


class Dataset(Annotations):
    collection: str | None = None  # whose reviewed clips are the dataset
    labels: Literal["reviewed", "model"] = "reviewed"  # "model" takes all of its captions
    features: str = "light"
    report: StringList = ()  # this dataset's rows, in place of the top-level `report`
    meaning: bool = False  # also compute semantic scores, with SigLIP
    recipes: dict[str, dict[str, Any]] = {}  # for each model, in the shape of an experiment

    def get_annotations(self) -> Annotations:
        return Annotations(**self.model_dump(include=set(Annotations.model_fields)))
