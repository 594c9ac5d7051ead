"""A job's spec: its settings and paths. Planning writes it to a file; the job reads no config."""

from pathlib import Path
from typing import Annotated, TypeVar

from capmill.storage.records import Record

Paths = TypeVar("Paths")
# A path, a list of paths or None that the job reads. The job's rule names it as an input.
Input = Annotated[Paths, "input"]
# A path that the job waits for, but whose later changes do not run it again.
Gate = Annotated[Path, "gate"]


class Spec(Record):
    # Set by `Plan.add`.
    out: Path = Path()
    digest: str = ""  # of the other fields, the stage's code, and the dependencies' digests

    def list_paths(self, role: str) -> dict[str, list[str]]:
        """By name: the paths of the fields whose `role` is "input" or "gate"."""
        paths = {}
        for name, field in type(self).model_fields.items():
            if role in field.metadata:
                value = getattr(self, name)
                items = value.values() if isinstance(value, dict) else value
                paths[name] = [str(value)] if isinstance(value, Path) else [*map(str, items or ())]
        return paths
