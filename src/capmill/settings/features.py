"""Feature sets: which backbones describe a video, and at how many points in time."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from capmill.settings.base import Settings, StringList
from capmill.settings.registry import Kind

Precision = Literal["auto", "float32", "bfloat16"]
FeaturePrecision = Literal[Precision, "int8"]
MAX_POINTS = 128


class Stream(Settings):
    """One sequence of vectors for each video: from a backbone, or imported from files."""

    backbone: str | None = None
    weights: str | None = None
    revision: str | None = None
    files: StringList = ()
    points: int | None = Field(None, ge=1, le=MAX_POINTS)  # overrides the feature set's
    # A backbone declares its own kind; for imported files the default is "vectors".
    kind: Kind | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_name(cls, value: Any) -> Any:
        return {"backbone": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if bool(self.backbone) == bool(self.files):
            raise ValueError("A stream needs either `backbone` or `files`.")
        if self.files and self.kind not in (None, "vectors", "sound"):
            raise ValueError("The `kind` of imported features is vectors or sound.")
        return self


class FeatureSet(Settings):
    points: int = Field(8, ge=1, le=MAX_POINTS)
    precision: FeaturePrecision = "auto"
    streams: dict[str, Stream]
    models: dict[str, dict[str, Stream]] = {}  # streams that differ for one model
