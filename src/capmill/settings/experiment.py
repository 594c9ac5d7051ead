"""Experiments: as the config states them, and resolved for one dataset."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from capmill.settings.base import NetworkSettings, OneOrMore, Settings, StringList
from capmill.settings.features import MAX_POINTS, FeaturePrecision, Stream
from capmill.settings.inference import ServerOptions
from capmill.settings.registry import load_settings_class
from capmill.settings.search import SearchSettings
from capmill.settings.text import TextSettings
from capmill.settings.training import TrainingSettings


class SweptKey(Settings):
    key: str  # such as network.window
    values: tuple[Any, ...] = ()
    times: tuple[PositiveFloat, ...] = ()  # multiples of the value that the dataset would give

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if bool(self.values) == bool(self.times):
            raise ValueError("A sweep needs either `values` or `times`.")
        if self.key.count(".") != 1 and self.key not in ("features", "points"):
            raise ValueError("A sweep's `key` is a section and a setting, such as network.window.")
        return self


class ExperimentOptions(Settings):
    """What a recipe or an experiment may state about a model."""

    model: str = "rsfd"
    features: str | None = None
    points: int | None = Field(None, ge=1, le=MAX_POINTS)
    streams: StringList = ()
    backbones: dict[str, Stream] = {}  # streams that differ from the feature set's
    seeds: Annotated[tuple[NonNegativeInt, ...], OneOrMore, Field(min_length=1)] = (0,)
    pool: StringList = ()  # experiments whose models propose candidates too
    text: TextSettings = TextSettings()
    network: dict[str, Any] = {}
    training: TrainingSettings = TrainingSettings()
    search: SearchSettings = SearchSettings()
    trust_code: bool = False  # run the code that a model directory named here carries


class ExperimentEntry(ExperimentOptions, ServerOptions):
    predictions: StringList = ()  # captions made elsewhere, a file for each seed
    column: str | None = None  # of those files, where more than one could be the caption
    id_column: str | None = None  # of those files, with the clips' ids
    trained: str | None = None  # DATASET_EXPERIMENT or a model directory, to use as it is

    # These are an entry's own: `extend` does not pass them on.
    extend: str | None = None
    baseline: str | None = None
    title: str | None = None  # how tables name it
    sweep: Annotated[tuple[SweptKey, ...], OneOrMore] = ()  # several keys are crossed


class Architecture(Settings):
    """A model with the settings of its own class."""

    model: str
    network: SerializeAsAny[NetworkSettings]

    @field_validator("network", mode="before")
    @classmethod
    def _parse_network(cls, values: Any, info: ValidationInfo) -> Any:
        return load_settings_class(info.data["model"]).model_validate(values)


class Experiment(Architecture):
    """A model to make, with every setting decided."""

    points: int
    precision: FeaturePrecision
    streams: dict[str, Stream]  # each with its points and its kind
    seeds: tuple[int, ...]
    pool: tuple[str, ...]
    text: TextSettings
    training: TrainingSettings
    search: SearchSettings
    trust_code: bool

    @property
    def is_trained(self) -> bool:
        return self.training.epochs != 0

    @property
    def reads_training_clips(self) -> bool:
        return self.is_trained or self.search.uses_consensus or bool(self.pool)


class ReusedModel(Settings):
    """A finished model, used as it is."""

    trained: str
    seeds: tuple[int, ...]
    trust_code: bool


class Predictions(Settings):
    """Captions that were made elsewhere."""

    predictions: tuple[str, ...]
    column: str | None
    id_column: str | None

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(range(len(self.predictions)))


AnyExperiment = Experiment | ReusedModel | Predictions
