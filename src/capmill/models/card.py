"""model.json: the contents and training record of a model folder. Reading it runs no code."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_serializer, model_validator

from capmill.features.spec import FeatureSpec, Weights
from capmill.runtime.errors import CapmillError
from capmill.runtime.project_code import is_project_code
from capmill.settings.inference import ModelOptions
from capmill.settings.registry import get_backbone_entry
from capmill.settings.search import SearchSettings
from capmill.storage.files import Json, compute_content_digest, compute_digest
from capmill.storage.migrations import is_format_1, migrate_model_card
from capmill.storage.records import FrozenModel, Record

CARD_FILE = "model.json"
CODE_DIRECTORY = "code"  # the subdirectory with copies of the project's modules
_FRAMES_PER_PART = 2  # of a detailed caption, for a model that was not trained on another count
_DTYPES = {
    "chat": ("auto", "float32", "bfloat16", "float16"),
    "vlm": ("auto", "float32", "bfloat16", "int8"),
}


def _validate_relative_path(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or name.startswith("~"):
        raise ValueError(f"'{name}' lies outside the model folder")
    return name


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]


class Epoch(FrozenModel):
    epoch: int
    loss: float
    cider: float  # on the validation clips
    learning_rate: float
    seconds: float
    meteor: float | None = None  # computed only if it chooses the epoch

    @model_serializer(mode="wrap")
    def _omit_missing_meteor(self, serialize: Any) -> Json:
        return {key: value for key, value in serialize(self).items() if value is not None}

    @property
    def metric(self) -> str:
        """The name of the metric that chooses the epoch."""
        return "CIDEr" if self.meteor is None else "METEOR"

    @property
    def score(self) -> float:
        return self.cider if self.meteor is None else self.meteor


class TrainingRecord(FrozenModel):
    """Extra fields hold the model's `facts`."""

    model_config = ConfigDict(extra="allow")

    key: str
    seed: int
    best_epoch: int
    history: list[Epoch]
    precision: str
    device: str
    threads: int
    versions: dict[str, str]
    notes: list[str] = []


class ModelCard(Record):
    FORMAT = 2
    INDENT = 2

    model: str
    network: Json  # as serialised by the model's settings class, which may be user code
    streams: dict[str, FeatureSpec] = Field(min_length=1)
    search: SearchSettings = SearchSettings()
    training: TrainingRecord | None = None  # None for an unmodified pretrained model
    state: Json = {}  # model-specific data needed to load its files
    members: list[RelativePath] = []  # subdirectories of the models whose candidates it pools
    language_model: Weights | None = None  # for `search.fluency_weight`
    files: dict[RelativePath, str] = {}  # the checksum of every other file
    notice: str | None = None  # for a user who shares the folder

    @model_serializer(mode="wrap")
    def _omit_empty_notice(self, serialize: Any) -> Json:
        """A pool's digest covers the bytes of its members' cards."""
        return {key: value for key, value in serialize(self).items() if key != "notice" or value}

    @classmethod
    def migrate(cls, values: Json, version: int) -> Json:
        return migrate_model_card(values)

    @model_validator(mode="after")
    def _validate_weight_urls(self) -> Self:
        for weights in self.weights:
            if weights.url and weights.url != get_backbone_entry(weights.title).url:
                raise ValueError(f"the weights of {weights.title} are not at {weights.url}")
        return self

    @property
    def weights(self) -> list[Weights]:
        weights = [*(spec.weights for spec in self.streams.values()), self.language_model]
        return list(filter(None, weights))

    @property
    def project_code(self) -> list[str]:
        """The user classes that loading this model imports from its directory."""
        names = [self.model, *(weights.title for weights in self.weights)]
        return [name for name in dict.fromkeys(names) if is_project_code(name)]

    def compute_digest(self) -> str:
        """The digest is equal for two models that give the same captions."""
        values = self.model_dump(mode="json", exclude={"training", "notice"})
        return compute_digest(values | {"search": self.search.get_identity()})

    def with_options(self, options: ModelOptions) -> Self:
        """Return a copy with the prompt, token limit, frame count and dtype of `options`."""
        keys = {"prompt", "max_tokens", "frames", "dtype"}
        overrides = options.model_dump(include=keys, exclude_none=True)
        update: Json = {}
        if options.dtype and options.dtype not in _DTYPES.get(self.model, ()):
            choices = ", ".join(_DTYPES.get(self.model, ()))
            raise CapmillError(
                f"The dtype of a {self.model} model is one of {choices}, not {options.dtype}."
                if choices
                else f"A {self.model} model takes no dtype. Only vision-language models do."
            )
        if self.model == "vlm" and overrides.pop("dtype", "auto") != "auto":
            update["precision"] = options.dtype
        elif options.dtype == "auto" and "dtype" not in self.network:
            overrides.pop("dtype", None)  # the default, which must not change the digest
        if overrides and "prompt" not in self.network:
            option = next(iter(overrides)).replace("_", "-")
            raise CapmillError(
                f"A {self.model} model takes no {option} option. Only vision-language models do."
            )
        if options.frames or (options.detailed and not self.training):
            update["points"] = overrides.pop("frames", _FRAMES_PER_PART)
        streams = {
            name: spec.model_copy(update=update) if spec.kind in ("tokens", "pixels") else spec
            for name, spec in self.streams.items()
        }
        return self.model_copy(update={"network": self.network | overrides, "streams": streams})

    def with_checksums(self, directory: Path) -> Self:
        """Return a copy with the checksums of all files in `directory`."""
        paths = sorted(path for path in directory.rglob("[!.]*") if path.is_file())
        names = (path.relative_to(directory).as_posix() for path in paths)
        files = {
            name: compute_content_digest(directory / name) for name in names if name != CARD_FILE
        }
        return self.model_copy(update={"files": files})

    def locate_streams(self, directory: Path) -> dict[str, FeatureSpec]:
        """Return the streams, with the paths of bundled weights resolved against `directory`."""

        streams = dict(self.streams)
        for name, spec in self.streams.items():
            if spec.weights and spec.weights.path:
                streams[name] = spec.with_weights_path(str(directory / spec.weights.path))
        return streams


def read_card(directory: Path, verify: bool = True) -> ModelCard:
    """Read and validate the card. Without `verify`, the files must exist but are not hashed."""
    if not (directory / CARD_FILE).is_file():
        raise CapmillError(f"{directory} is not a model folder: it has no {CARD_FILE}.")
    card, root = ModelCard.read(directory / CARD_FILE), directory.resolve()
    bundled = [weights.path for weights in card.weights if weights.path]
    for name in [*card.files, *card.members, *bundled]:
        path = directory / name
        if not path.resolve().is_relative_to(root) or path.resolve() == root:
            raise CapmillError(f"{directory / CARD_FILE} names {name}, outside the model folder.")
        if not path.exists():
            raise CapmillError(f"{directory} is not a whole model folder: it has no {name}.")
    for name, checksum in card.files.items() if verify else ():
        if compute_content_digest(directory / name) != checksum:
            raise CapmillError(
                f"{directory / name} is damaged or has been edited. Copy the folder again, or "
                "delete it and run again."
            )
    return card


def has_format_1_card(directory: Path) -> bool:
    with suppress(OSError):
        return is_format_1((directory / CARD_FILE).read_bytes())
    return False


def reject_untrusted_code(card: ModelCard, directory: Path | None, trust_hint: str) -> None:
    if card.project_code:
        raise CapmillError(
            f"{directory} holds code of its own ({', '.join(card.project_code)}), which opening it "
            f"would run. Read {directory}/{CODE_DIRECTORY}, and if you trust it, {trust_hint}."
        )


def read_pooled_cards(directory: Path) -> dict[Path, ModelCard]:
    """Return the cards of a model and, recursively, of its members, by directory."""
    cards = {directory: read_card(directory, verify=False)}
    for member in cards[directory].members:
        cards |= read_pooled_cards(directory / member)
    return cards


def read_pooled_streams(directory: Path) -> dict[str, FeatureSpec]:
    """Return a model's streams, and its members' streams named MEMBER/STREAM."""
    return {
        (member.relative_to(directory) / name).as_posix(): spec
        for member, card in read_pooled_cards(directory).items()
        for name, spec in card.locate_streams(member).items()
    }
