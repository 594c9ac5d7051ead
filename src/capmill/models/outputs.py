"""Model outputs as text, and the records that store them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from capmill.runtime.errors import CapmillError
from capmill.storage.files import write_json
from capmill.storage.records import FrozenModel, Record


@dataclass(frozen=True)
class Candidate:
    text: str
    log_probability: float | None  # of the caption and its end token; None if unknown
    # Set only if they equal the output of the model's `explain` for this caption.
    word_probabilities: tuple[float, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Generation:
    """The output for one clip: at least one beam, or else an `error`."""

    beams: Sequence[Candidate] = ()  # best first
    samples: Sequence[Candidate] = ()
    error: str | None = None
    warnings: Sequence[str] = ()


class Group(FrozenModel):
    """One of VMSG's semantic groups, at the step at which a word was chosen."""

    phrase: str
    weight: float
    frames: list[float]  # the phrase's attention weight for each frame


class Word(FrozenModel):
    word: str
    probability: float | None = None
    groups: list[Group] | None = None

    @classmethod
    def split_caption(cls, caption: str) -> list[Self]:
        """Return the words of `caption`, without probabilities or groups."""
        return [cls(word=word) for word in caption.split()]


class Explanations(Record):
    """words.json: the words of each test clip's caption."""

    videos: dict[str, list[Word]]
    confidence: dict[str, float] = {}
    notes: list[str] = []  # for the result


class _CocoRow(FrozenModel):
    image_id: str
    caption: str


def write_coco_captions(path: Path, captions: Mapping[str, str]) -> None:
    """Write COCO's results format, which other scorers read."""
    write_json(path, [{"image_id": clip, "caption": text} for clip, text in captions.items()], 1)


def read_coco_captions(path: Path) -> dict[str, str]:
    try:
        rows = TypeAdapter(list[_CocoRow]).validate_json(path.read_bytes())
    except ValidationError:
        raise CapmillError(f"{path} is damaged. Delete it and run again.") from None
    return {row.image_id: row.caption for row in rows}
