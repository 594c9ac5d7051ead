"""Parsing and formatting the start and end times of segments."""

import datetime
import re
from typing import NamedTuple

_NUMBER = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?) ?(?:s|secs?|seconds?)?", re.I)
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # 1,500 could mean either
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_DOTTED_CLOCK = re.compile(r"(\d\d)\.(\d\d)\.(\d\d\.\d+)")  # as LSMDC writes it
_PAIR = re.compile(
    r"[\[(]?\s*([\d:.,]+?)\s*(?:-->|[-\u2013;]|,\s|to|,(?=[^,]*$))\s*([\d:.,]+)\s*[\])]?"
)
_IN_ID = re.compile(r"(.+)@(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)")
_MAX_TIME_LENGTH = 30


class Span(NamedTuple):
    """In seconds, to the millisecond."""

    start: float
    end: float


def parse_seconds(value: object) -> float | None:
    """The time in `value`, in seconds, or None if it is not a time."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    text = str(value).strip()
    if len(text) > _MAX_TIME_LENGTH:
        return None
    if _DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    if number := _NUMBER.fullmatch(text):
        return float(number[1])
    if clock := _CLOCK.fullmatch(text) or _DOTTED_CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return None


def round_span(start: float, end: float) -> Span:
    return Span(round(start, 3) + 0.0, round(end, 3) + 0.0)  # adding 0.0 turns -0.0 into 0.0


def make_span(start: object, end: object) -> Span | None:
    first, last = parse_seconds(start), parse_seconds(end)
    return None if first is None or last is None else round_span(first, last)


def parse_span(value: object) -> Span | None:
    """From a pair, or from text such as `[0, 1.5]` or `0:10-0:15`."""
    if isinstance(value, list | tuple):
        return make_span(*value) if len(value) == 2 else None
    text = str(value).strip()
    pair = _PAIR.fullmatch(text) if len(text) < 3 * _MAX_TIME_LENGTH else None
    return make_span(pair[1], pair[2]) if pair else None


def format_clip_id(video: str, span: Span | None) -> str:
    if span is None:
        return video
    return f"{video}@" + "-".join(f"{time:.3f}".rstrip("0").rstrip(".") for time in span)


def parse_clip_id(name: str) -> tuple[str, Span | None]:
    parts = _IN_ID.fullmatch(name)
    return (parts[1], make_span(parts[2], parts[3])) if parts else (name, None)
