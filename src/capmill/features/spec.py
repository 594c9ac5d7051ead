"""The specification of a feature stream, with enough detail to recompute it."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_serializer

from capmill.settings.features import MAX_POINTS, Stream
from capmill.settings.registry import Kind, get_backbone_entry
from capmill.storage.features import FEATURES_VERSION
from capmill.storage.files import Json
from capmill.storage.records import FrozenModel

Output = Literal["features", "category"]


class _SparseModel(FrozenModel):
    """Serialised without its empty fields."""

    @model_serializer(mode="wrap")
    def _serialize_without_empty_fields(self, serialize: Any) -> Json:
        return {key: value for key, value in serialize(self).items() if value not in (None, [], ())}


class Weights(_SparseModel):
    """Pretrained weights from the Hugging Face hub, a URL or a path. A backbone may have none."""

    backbone: str | None = None  # None for a model that gives no features, such as a language model
    hub: str | None = None
    revision: Annotated[str, StringConstraints(pattern=r"^\w[\w./-]*$")] | None = None
    url: str | None = None
    path: str | None = None
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")] | None = None
    code: str | None = None  # the fingerprint of a backbone defined in the project directory

    @property
    def title(self) -> str:
        return self.backbone or self.hub or "the model"

    @property
    def slug(self) -> str:
        """The title, made safe for a file name."""
        return re.sub(r"[^\w.+-]", "-", self.title)

    def get_identity(self) -> Json:
        """Return the fields that identify the weights, regardless of their location."""
        return self.model_dump(exclude={"url", "path"})


def get_stated_weights(stream: Stream) -> Weights:
    """Return the unpinned source of a stream's weights."""
    name = str(stream.backbone)
    entry = get_backbone_entry(name)
    if stream.weights:
        return Weights(backbone=name, path=stream.weights)
    if entry.hub:
        return Weights(backbone=name, hub=entry.hub, revision=stream.revision or entry.revision)
    return Weights(backbone=name, url=entry.url)


class FeatureSpec(_SparseModel):
    """One stream: an output of a backbone with pinned weights, or features imported from files."""

    weights: Weights | None = None
    files: tuple[str, ...] = ()
    output: Output = "features"
    precision: Literal["float32", "bfloat16", "int8"] = "float32"
    points: int = Field(ge=1, le=MAX_POINTS)
    kind: Kind = "vectors"

    @classmethod
    def from_backbone(
        cls, weights: Weights, kind: Kind | None, points: int, precision: Any
    ) -> Self:
        spec = cls(weights=weights, points=points, precision=precision)
        return spec.with_output("category" if kind == "category" else "features")

    @property
    def backbone(self) -> str:
        assert self.weights and self.weights.backbone, "imported features have no backbone"
        return self.weights.backbone

    @property
    def is_stored(self) -> bool:
        """Pixels are cheaper to decode again than to store."""
        return self.kind != "pixels"

    def with_weights_path(self, path: str) -> Self:
        assert self.weights
        return self.model_copy(update={"weights": self.weights.model_copy(update={"path": path})})

    def with_output(self, output: str) -> Self:
        """Return the spec of another output of the same forward pass."""
        kind = "category" if output == "category" else get_backbone_entry(self.backbone).kind
        return self.model_copy(update={"output": output, "kind": kind})

    def get_identity(self) -> Json:
        """Return all that the features depend on, except the clip and the preprocessing."""
        assert self.weights
        pin = self.weights.revision or self.weights.sha256 or self.weights.code
        return self.weights.get_identity() | {
            "output": self.output,
            "points": self.points,
            "precision": self.precision if pin else "float32",
            "version": FEATURES_VERSION,
        }
