"""Typed JSON records. Each is validated where it is read, and carries its format's version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from capmill.runtime.errors import CapmillError
from capmill.storage.files import Json, write_json


class FrozenModel(BaseModel):
    """A typed part of a record."""

    model_config = ConfigDict(frozen=True)


class Record(FrozenModel):
    FORMAT: ClassVar[int] = 1
    INDENT: ClassVar[int | None] = None

    @classmethod
    def migrate(cls, values: Json, version: int) -> Json:
        """Convert `values` from the format `version` to FORMAT."""
        return values

    @classmethod
    def read(cls, path: str | Path) -> Self:
        try:
            values = from_json(Path(path).read_bytes())
        except ValueError:
            raise _make_damaged_error(path, "it is not JSON") from None
        if not isinstance(values, dict) or not isinstance(values.get("format"), int):
            raise CapmillError(f"{path} was not written by capmill.")
        if (version := values.pop("format")) > cls.FORMAT:
            raise CapmillError(f"{path} was written by a newer capmill. Upgrade to open it.")
        with translate_validation_errors(path):
            if version != cls.FORMAT:
                values = cls.migrate(values, version)
            return cls.model_validate(values)

    def write(self, path: str | Path) -> None:
        write_json(path, {"format": self.FORMAT, **self.model_dump(mode="json")}, self.INDENT)


@contextmanager
def translate_validation_errors(path: str | Path) -> Iterator[None]:
    """Convert a validation error into a CapmillError that names `path` and the field."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        raise _make_damaged_error(path, f"{field}: {message}") from None
    except KeyError as error:
        raise _make_damaged_error(path, f"it lacks {error}") from None
    except (TypeError, AttributeError):
        raise _make_damaged_error(path, "its structure does not match its format") from None


def _make_damaged_error(path: str | Path, reason: str) -> CapmillError:
    return CapmillError(f"{path} is damaged ({reason}). Copy it again, or delete it and run again.")
