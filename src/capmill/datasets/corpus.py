"""The corpus: each clip with its split, its captions and its file."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from capmill.datasets.problems import Problem
from capmill.datasets.spans import Span
from capmill.storage.files import Json, read_record, write_record
from capmill.storage.records import translate_validation_errors

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
SPLITS = tuple(SPLIT_NAMES)


@dataclass(slots=True)
class Clip:
    """A whole video, or a segment of one: the span from `start` to `end`, in seconds."""

    id: str  # a segment's is like clip1@0-1.5
    split: str | None  # None until the seeded split has been drawn
    captions: list[str]
    path: str | None = None
    alias: str | None = None
    group: str | None = None
    category: str | None = None
    video: str = ""  # the id of the recording, which is `id` itself for a whole video
    start: float | None = None
    end: float | None = None
    source: str | None = None  # the longer video that the file was cut from

    def __post_init__(self) -> None:
        self.video = self.video or self.id

    @property
    def span(self) -> Span | None:
        return None if self.start is None or self.end is None else Span(self.start, self.end)


@dataclass
class ColumnMapping:
    """The roles assigned to an annotation file's columns, which `capmill check` prints."""

    file: str
    columns: dict[str, list[str]]  # for each role, such as "caption", the columns read as it
    ignored: list[str] = field(default_factory=list)


@dataclass
class Corpus:
    clips: list[Clip]
    benchmark: str | None = None
    seeded: bool = False
    problems: list[Problem] = field(default_factory=list)
    readings: list[ColumnMapping] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # clips excluded before a seeded split

    def get_split(self, name: str) -> list[Clip]:
        return [clip for clip in self.clips if clip.split == name]

    def get_held_out_clips(self) -> list[Clip]:
        return [*self.get_split("val"), *self.get_split("test")]

    def count_splits(self) -> Json:
        splits = {name: self.get_split(name) for name in SPLITS}
        return {
            name: {
                "videos": len({clip.video for clip in clips}),
                "clips": len(clips),
                "captions": sum(len(clip.captions) for clip in clips),
            }
            for name, clips in splits.items()
        }

    def write(self, path: Path) -> None:
        write_record(path, _ADAPTER.dump_python(self, mode="json"))


_ADAPTER = TypeAdapter(Corpus)


def read_corpus(path: Path) -> Corpus:
    with translate_validation_errors(path):
        return _ADAPTER.validate_python(read_record(path))
