"""The types that every layout reader returns, and shared parsing functions."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from capmill.datasets.corpus import ColumnMapping
from capmill.datasets.problems import Problem, make_problems
from capmill.datasets.spans import Span
from capmill.runtime.errors import CapmillError, format_truncated_list

_SPLIT_BY_SPELLING = {
    **dict.fromkeys("train training trn tr".split(), "train"),
    **dict.fromkeys("val valid validate validation validating".split(), "val"),
    **dict.fromkeys("dev development eval evaluation".split(), "val"),
    **dict.fromkeys("test testing tst".split(), "test"),
}
# Missing-value markers. The typed ones are valid captions, because MSVD has one as a reference.
_NULLS = frozenset(["nan", "none", "null", "#n/a", "<na>", "\\n"])
_TYPED_NULLS = frozenset(["na", "n/a"])
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # ANSI escape sequences, in text copied from a terminal


class UnknownLayoutError(CapmillError):
    """The file is in none of the known layouts."""


@dataclass(slots=True)
class VideoAnnotation:
    """The annotations of one video, or of one of its segments."""

    captions: list[str] = field(default_factory=list)
    splits: set[str] = field(default_factory=set)  # more than one is a leak
    group: str | None = None
    source: str | None = None  # the longer video that this one was cut from
    category: str | None = None
    segments: dict[Span, "VideoAnnotation"] = field(default_factory=dict)

    def get_segment(self, span: Span | None) -> "VideoAnnotation":
        return self if span is None else self.segments.setdefault(span, VideoAnnotation())

    def list_segments(self) -> list[tuple[Span | None, "VideoAnnotation"]]:
        """The whole video, and then its segments in order of time."""
        return [(None, self), *((span, self.segments[span]) for span in sorted(self.segments))]

    def merge_from(self, other: "VideoAnnotation") -> None:
        self.captions += other.captions
        self.splits |= other.splits
        self.group, self.source = self.group or other.group, self.source or other.source
        self.category = self.category or other.category
        for span, segment in other.segments.items():
            self.get_segment(span).merge_from(segment)

    def drop_times(self) -> None:
        """Merges the segments' annotations into the whole video's."""
        segments, self.segments = self.segments, {}
        for segment in segments.values():
            self.merge_from(segment)


@dataclass
class Listing:
    """The content of one file."""

    mapping: ColumnMapping
    videos: dict[str, VideoAnnotation] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)  # from the file's ids to canonical ids
    problems: list[Problem] = field(default_factory=list)
    is_table: bool = False
    null_captions: list[str] = field(default_factory=list)  # each dropped value and its location

    def add(self, video: object, text: object = None, span: Span | None = None) -> VideoAnnotation:
        name = format_cell(video)
        parent = self.videos.get(name) or self.videos.setdefault(name, VideoAnnotation())
        annotation = parent.get_segment(span)
        if caption := format_cell(text):
            annotation.captions += self.drop_nulls([caption], name)
        return annotation

    def drop_nulls(self, texts: list[str], location: str) -> list[str]:
        """Returns `texts` without null markers such as "None", and records those for a warning."""
        captions = [text for text in texts if not _is_null_marker(text)]
        if len(captions) < len(texts):
            self.null_captions += [f"'{t}' ({location})" for t in texts if _is_null_marker(t)]
        return captions

    def report_nulls(self) -> list[Problem]:
        summary = f"{self.mapping.file}: captions that are null markers are left out"
        return make_problems("warning", "null-caption", self.null_captions, summary)

    def list_segments(self) -> Iterator[VideoAnnotation]:
        for annotation in self.videos.values():
            yield annotation
            yield from annotation.segments.values()

    def list_captions(self) -> Iterator[tuple[str, Span | None, list[str]]]:
        """Yields (video id, span, captions) of each video or segment that has captions."""
        for name, annotation in self.videos.items():
            segments = annotation.list_segments()
            yield from ((name, span, part.captions) for span, part in segments if part.captions)

    @property
    def has_captions(self) -> bool:
        return any(self.list_captions())


def format_cell(value: object) -> str:
    if isinstance(value, str):
        if value.isprintable():
            return value.strip()
        return " ".join(_COLOUR_CODE.sub("", value).replace("\0", " ").split())
    if isinstance(value, float) and value.is_integer():  # spreadsheets store integers as floats
        return str(int(value))
    return "" if value is None else str(value)


def _is_null_marker(text: str) -> bool:
    return len(text) < 6 and text.lower() in _NULLS


def parse_optional_text(value: object) -> str:
    """The text of `value`, or an empty string for any null marker."""
    text = format_cell(value)
    return "" if _is_null_marker(text) or text.lower() in _TYPED_NULLS else text


def _match_split(text: str) -> str | None:
    return _SPLIT_BY_SPELLING.get(re.sub(r"[\W_]*(set|split|data|videos|clips)$", "", text.lower()))


def is_split_name(text: str) -> bool:
    return _match_split(text) is not None


def parse_split(text: str, location: str) -> str:
    if (split := _match_split(text)) is None:
        raise CapmillError(
            f"{location}: '{text}' is not a split. Write train, val or test, or set "
            "`split: seeded` to let capmill choose."
        )
    return split


def find_split_in_name(path: Path) -> str | None:
    """The split that a name such as sents_val.txt states."""
    splits = set(map(_SPLIT_BY_SPELLING.get, re.findall("[a-z]{3,}", path.stem.lower()))) - {None}
    return splits.pop() if len(splits) == 1 else None


def is_split_directory(path: Path) -> bool:
    return _match_split(path.name) is not None and path.is_dir()


def infer_splits_from_directories(paths: Collection[str]) -> dict[str, str]:
    """The split of each of `paths` that is in a directory such as train/ or validation/.

    The common prefix of `paths` is ignored, so a project under dev/ implies no split.
    """
    directories = {parent: os.path.abspath(parent) for parent in set(map(os.path.dirname, paths))}
    prefix_length = len(os.path.commonpath(list(directories.values()))) if directories else 0
    names = {parent: path[prefix_length:].split(os.sep) for parent, path in directories.items()}
    splits = {key: next(filter(None, map(_match_split, names[key])), None) for key in names}
    if len(set(splits.values()) - {None}) < 2:
        return {}
    return {path: split for path in paths if (split := splits[os.path.dirname(path)])}


def matches_language(language: str, selected: Collection[str]) -> bool:
    """A tag also matches its subtags: `en` matches `en-US` and `en_GB`."""

    def normalise_tag(tag: str) -> str:
        return tag.casefold().replace("_", "-") + "-"

    prefixes = tuple(map(normalise_tag, selected))
    return not selected or not language or normalise_tag(language).startswith(prefixes)


def reject_mixed_languages(tags: Iterable[str], location: str) -> None:
    languages = {tag.casefold(): tag for tag in tags if tag}
    if len(languages) > 1:
        names = sorted(languages.values())
        raise CapmillError(
            f"{location} holds captions in several languages: {format_truncated_list(names)}. "
            f"Choose in the dataset's config, as in `language: {names[0]}`; a list keeps several."
        )


def read_text_lines(path: Path) -> list[str]:
    return [line.strip() for line in re.split(r"\r\n?|\n", read_text(path))]


def read_text(path: Path) -> str:
    """Decodes `path` as UTF-8, or in the encoding of its byte-order mark."""
    try:
        return webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CapmillError(
            f"{path} is not UTF-8 (see line {line}), and has no byte-order mark. "
            'Save it as UTF-8; in Excel that is "CSV UTF-8", or keep it as .xlsx.'
        ) from None
