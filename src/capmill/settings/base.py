"""The base classes of settings, which are frozen and reject unknown keys."""

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_serializer,
    model_validator,
)

from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.settings.registry import Kind


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


OneOrMore = BeforeValidator(_to_list)
StringList = Annotated[tuple[str, ...], OneOrMore]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _find_stated_keys(location: tuple[int | str, ...], values: Any) -> list[str]:
    """Return the user's keys in `location`, without the names of pydantic's types."""
    keys = []
    for key in location:
        if isinstance(values, Mapping) and key in values:
            keys.append(str(key))
            values = values[key]
        elif isinstance(values, list | tuple) and isinstance(key, int):
            keys.append(str(key + 1))
            values = values[key]
    return keys


def describe_validation_error(error: ValidationError, values: Any) -> tuple[list[str], str]:
    """Return the key path of the first error, and a message that lists the valid values."""
    first = error.errors()[0]
    keys = _find_stated_keys(first["loc"], values)
    if first["type"] == "value_error":
        return keys, first["msg"].removeprefix("Value error, ")
    if first["type"] == "missing":
        return keys, f"The key '{first['loc'][-1]}' is missing."
    errors = [item for item in error.errors() if _find_stated_keys(item["loc"], values) == keys]
    expected = (
        "a section of `key: value` lines"
        if detail["type"] in ("model_type", "dict_type")
        else re.sub("^Input should be |, (unable|got) .*", "", detail["msg"])
        for detail in errors
    )
    lead_in = "It should be " if first["msg"].startswith("Input should be ") else ""
    choices = " or ".join(dict.fromkeys(expected))
    return keys, f"{lead_in}{choices}, not {reprlib.repr(first['input'])}."


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    # Keys that were added after a release. They are serialised only when they differ from their
    # defaults, so that the digests which that release stored stay valid.
    sparse_keys: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _omit_sparse_defaults(self, serialize: Any) -> dict[str, Any]:
        values, fields = serialize(self), type(self).model_fields
        for key in self.sparse_keys:
            if getattr(self, key) == fields[key].default:
                values.pop(key, None)
        return values

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        fields = cls.model_fields
        if unknown := [key for key in values if key not in fields]:
            raise ValueError(str(make_unknown_name_error("key", str(unknown[0]), fields)))
        # Drop the sections that are None, as when all of their lines are commented out.
        sections = {k for k, field in fields.items() if isinstance(field.default, dict | BaseModel)}
        return {k: value for k, value in values.items() if value is not None or k not in sections}

    @classmethod
    def parse(cls, values: Any, prefix: str) -> Self:
        """Validate `values`, which are at the dotted key path `prefix` of the config."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            keys, message = describe_validation_error(error, values)
            path = ".".join(filter(None, [prefix, *keys]))
            raise CapmillError(f"In the config{path and f', at {path}'}: {message}") from None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


@dataclass(frozen=True)
class ModelCost:
    """Approximate values for the time, memory and disk estimates."""

    training_gflops: float = 1.0  # for one caption
    search_gflops: float = 0.3  # for one beam or sample
    memory_mb: float = 4000
    disk_mb: float = 100
    shares_gpu: bool = False  # whether several training jobs may run on one card


# The word-level models converge within 12 epochs of 12,000 captions. Smaller datasets get more
# epochs, to see about as many captions.
_TARGET_CAPTION_COUNT, DEFAULT_EPOCHS, _MAX_EPOCHS = 144_000, 12, 100


class NetworkSettings(Settings):
    """The base of each model's own settings."""

    # The name of a dataset's recipe for this model, which its subclasses get too.
    family: ClassVar[str] = ""
    # This model's overrides of the common defaults, in the shape of an experiment.
    recipe: ClassVar[dict[str, Any]] = {}
    # The kinds of stream that it reads.
    reads: ClassVar[tuple[Kind, ...]] = ("vectors", "category", "sound")
    # Whether it can caption with `training.epochs: 0`, and whether it can be trained.
    pretrained: ClassVar[bool] = False
    trainable: ClassVar[bool] = True
    # The default number of clips in a step of self-critical training.
    self_critical_batch_size: ClassVar[int] = 16

    def cost(self) -> ModelCost:
        return ModelCost()

    def choose_epoch_count(self, captions: int) -> int:
        """Resolve `training.epochs: auto` for a training set of `captions` captions."""
        epochs = math.ceil(_TARGET_CAPTION_COUNT / max(captions, 1))
        return min(max(epochs, DEFAULT_EPOCHS), _MAX_EPOCHS)


def merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested mappings. Later layers take precedence, and an empty section is ignored."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(result.get(key), Mapping) and isinstance(value, Mapping | None):
                result[key] = merge_layers(result[key], value or {})
            else:
                result[key] = value
    return result
