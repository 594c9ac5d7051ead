"""Caption rows, journal records, and the options that determine them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from capmill.datasets.spans import Span, format_clip_id
from capmill.runtime.errors import CapmillError
from capmill.settings.collection import (
    DEFAULT_MIN_SHOT_SECONDS,
    DEFAULT_SPEECH_MODEL,
    MIN_WINDOW_SECONDS,
)

SHORT_SECONDS = 1.0  # a clip that lasts less has the flag `short`


@dataclass(frozen=True)
class CaptionOptions:
    every: float | None = None
    shots: bool = False
    merge: bool = True
    alternatives: int = 0
    category: str | None = None
    min_shot: float | None = None
    transcribe: bool = False
    language: str | None = None
    speech_model: str | None = None
    speech_context: bool = False

    def __post_init__(self) -> None:
        for name, seconds in (("A window", self.every), ("The shortest shot", self.min_shot)):
            if seconds is not None and not MIN_WINDOW_SECONDS <= seconds < float("inf"):
                raise CapmillError(
                    f"{name} must last {MIN_WINDOW_SECONDS} seconds or more, not {seconds}."
                )
        if self.every is not None and self.shots:
            raise CapmillError("`every` and `shots` are two ways to divide a video. Choose one.")
        if self.min_shot is not None and not self.shots:
            raise CapmillError("`min_shot` applies only with `shots`.")
        for name in ("language", "speech_model", "speech_context"):
            if getattr(self, name) and not self.transcribe:
                raise CapmillError(f"`{name}` applies only with `transcribe`.")

    @property
    def is_segmented(self) -> bool:
        return self.shots or self.every is not None

    def get_min_shot(self) -> float:
        return float(self.min_shot or DEFAULT_MIN_SHOT_SECONDS)

    def get_speech_model(self) -> str:
        return self.speech_model or DEFAULT_SPEECH_MODEL

    def get_speech_key(self) -> str | None:
        """All that a transcript depends on, except its video."""
        language = (self.language or "auto").lower()
        return f"{self.get_speech_model()} {language}" if self.transcribe else None


class SpokenWord(NamedTuple):
    start: float
    end: float
    text: str  # with any space before it

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


def join_words(words: Iterable[SpokenWord]) -> str:
    return "".join(word.text for word in words).strip()


@dataclass(frozen=True)
class Alternative:
    caption: str
    log_probability: float | None


@dataclass(frozen=True)
class Caption:
    """The row of one video or segment. It has no `caption` if it is blank or has an `error`."""

    video: str
    caption: str | None = None
    log_probability: float | None = None
    start: float | None = None
    end: float | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    confidence: float | None = None
    clip_id: str | None = None  # this and the following fields are absent from rows of release 0.2
    flags: list[str] = field(default_factory=list)
    duplicate_of: str | None = None
    width: int | None = None
    height: int | None = None
    frame_rate: float | None = None
    frame_count: int | None = None
    motion: float | None = None
    transcript: str | None = None
    review: str | None = None  # accepted, corrected or rejected

    @property
    def span(self) -> Span:
        assert self.start is not None and self.end is not None, "the video could not be read"
        return Span(self.start, self.end)

    @property
    def duration(self) -> float:
        return round(self.span.end - self.span.start, 3)

    def with_clip_id(self, options: CaptionOptions) -> Self:
        has_span = options.is_segmented and self.end is not None
        return replace(self, clip_id=format_clip_id(self.video, self.span if has_span else None))


def parse_caption(values: dict[str, Any]) -> Caption:
    alternatives = [Alternative(**item) for item in values.pop("alternatives", ())]
    return Caption(alternatives=alternatives, **values)


@dataclass(frozen=True)
class JournalRecord:
    """One clip's caption, with the state that a resumed run needs."""

    caption: Caption
    version: str | None  # of the video's file; None if there was none
    index: int  # among the video's clips
    count: int  # of those clips
    retry: bool = False  # the error is transient, and does not imply a damaged file
    thumbnail: str | None = None  # WebP, in base 64
    fingerprint: str | None = None  # see FrameStatistics
    stable_span: Span | None = None  # of a shot, without its gradual transitions
    speech_key: str | None = None  # see CaptionOptions.get_speech_key
    words: list[SpokenWord] = field(default_factory=list)
    embedding: str | None = None  # see encode_embedding

    def with_words(self, words: list[SpokenWord], speech_key: str | None) -> Self:
        caption = replace(self.caption, transcript=join_words(words) if speech_key else None)
        return replace(self, caption=caption, words=words, speech_key=speech_key)


def merge_shots(rows: Iterable[JournalRecord], options: CaptionOptions) -> Iterator[JournalRecord]:
    """Merge adjacent shots with equal captions, if `options` enable that."""
    if not (options.shots and options.merge):
        yield from rows
        return
    pending: JournalRecord | None = None
    for record in rows:
        if pending and _is_continuation(pending, record):
            record = _merge_records(pending, record, options)
        elif pending:
            yield pending
        pending = record
        if record.index + 1 == record.count:
            yield record
            pending = None
    if pending:
        yield pending


def _is_continuation(earlier: JournalRecord, later: JournalRecord) -> bool:
    first, second = earlier.caption, later.caption
    is_next = first.video == second.video and earlier.index + 1 == later.index
    return (
        is_next
        and first.caption is not None
        and (first.caption, first.review) == (second.caption, second.review)
    )


def _merge_records(
    earlier: JournalRecord, later: JournalRecord, options: CaptionOptions
) -> JournalRecord:
    """Keep the record with the lower confidence, so that merging never raises a confidence."""
    weaker = min(earlier, later, key=lambda record: record.caption.confidence or 0)
    first, second = earlier.caption, later.caption
    warnings = sorted({*first.warnings, *second.warnings})
    caption = replace(weaker.caption, start=first.start, end=second.end, warnings=warnings)
    if first.frame_count and second.frame_count:
        flags = [flag for flag in first.flags if flag in second.flags]
        caption = replace(
            caption,
            flags=[flag for flag in flags if flag != "short" or caption.duration < SHORT_SECONDS],
            duplicate_of=first.duplicate_of if "duplicate" in flags else None,
            frame_count=first.frame_count + second.frame_count,
            motion=max(first.motion or 0, second.motion or 0),
        )
    caption = caption.with_clip_id(options) if caption.clip_id else caption
    merged = replace(weaker, caption=caption, index=later.index, count=later.count)
    return merged.with_words(earlier.words + later.words, later.speech_key)
