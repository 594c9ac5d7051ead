"""The cues of WebVTT and SRT files, as plain text."""

import html
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import webvtt

from capmill.datasets.layouts.base import read_text
from capmill.datasets.spans import Span, round_span
from capmill.runtime.errors import CapmillError

_RUBY_TEXT = re.compile(r"<rt\b[^<>]*>.*?(?:</rt>|(?=</ruby>)|\Z)", re.I | re.S)
# Markup that SRT files borrow from WebVTT, SubStation and MicroDVD, and that the parser keeps.
_SRT_MARKUP = re.compile(
    r"</?(?:[biuscv]|lang|ruby)(?:[ .][^<>]*)?>|<[\d:.]+>|\{(?:\\|[ycfsp]:)[^{}]*\}", re.I
)
_SRT_LINE_BREAK = re.compile(r"\\N|<br ?/?>")
# The parser appends a timing line with a mistyped arrow to the text of the previous cue.
_MISTYPED_TIMING = re.compile(r"(?!.*-->)\s*\d+:[\d:]+[.,]\d+\W+\d+:[\d:]+[.,]\d+")
# A line of spaces does not end a WebVTT cue, so the next cue's number becomes its last line.
_NEXT_CUE_NUMBER = re.compile(r"\n[ \t]+\n\d+\Z")
_MAX_TRANSITION_SECONDS = 0.011  # YouTube's automatic subtitles scroll during a 10 ms cue


class _Cue(NamedTuple):
    span: Span
    lines: list[str]

    @property
    def is_transition(self) -> bool:
        return 0 <= self.span.end - self.span.start <= _MAX_TRANSITION_SECONDS


def read_cues(path: Path) -> list[tuple[Span, str]]:
    """The span and the text of each cue that has text."""
    file_format = path.suffix.lower()[1:]
    parsed = _parse_file(path, file_format)
    cues = [_Cue(_get_span(cue), _extract_lines(cue, file_format)) for cue in parsed]
    if any(cue.is_transition and cue.lines[0] == prior.lines[-1] for prior, cue in pairwise(cues)):
        cues = _drop_repeated_lines(cues)
    texts = [(cue.span, " ".join(" ".join(cue.lines).split())) for cue in cues]
    return [(span, text) for span, text in texts if text]


def _get_span(cue: webvtt.Caption) -> Span:
    return round_span(*(time.in_milliseconds() / 1000 for time in (cue.start_time, cue.end_time)))


def _parse_file(path: Path, file_format: str) -> list[webvtt.Caption]:
    content = read_text(path)
    if not content.strip():
        return []
    timing = "00:00:01,000 --> 00:00:02,500".replace(",", "." if file_format == "vtt" else ",")
    try:
        parsed = webvtt.from_string(content, format=file_format)
    except webvtt.WebVTTError as error:
        expected = "WEBVTT on line 1, and " if file_format == "vtt" else ""
        raise CapmillError(
            f"{path} cannot be parsed ({error}): expected {expected}cue timings such as {timing}."
        ) from None
    lines = enumerate(re.split(r"\r\n?|\n", content), 1)
    invalid_lines = [number for number, line in lines if _MISTYPED_TIMING.match(line)]
    for issue in parsed.parse_issues:
        timing_index = next((i for i, line in enumerate(issue.lines) if "-->" in line), -1)
        if "".join(issue.lines[timing_index + 1 :]).strip():  # skipping an empty cue loses nothing
            invalid_lines.append(issue.line + max(timing_index, 0))
    if invalid_lines:
        number = min(invalid_lines)
        raise CapmillError(f"{path}, line {number}: expected a cue timing such as {timing}.")
    return list(parsed.captions)


def _extract_lines(cue: webvtt.Caption, file_format: str) -> list[str]:
    """The cue's lines without markup, and without ruby text, which only gives a pronunciation."""
    if file_format == "vtt":
        cue.raw_text = _RUBY_TEXT.sub("", _NEXT_CUE_NUMBER.sub("", cue.raw_text))
        text = cue.text
    else:
        text = _SRT_MARKUP.sub("", _RUBY_TEXT.sub("", cue.text))
        text = html.unescape(_SRT_LINE_BREAK.sub("\n", text))
    return [line.strip() for line in text.split("\n")]


def _drop_repeated_lines(cues: list[_Cue]) -> list[_Cue]:
    """In rolling subtitles, each cue starts with the last line of the cue before it."""
    result, last_line = [], None
    for cue in cues:
        if not cue.is_transition:
            is_repeated = len(cue.lines) > 1 and cue.lines[0] == last_line
            result.append(_Cue(cue.span, cue.lines[1:] if is_repeated else cue.lines))
            last_line = cue.lines[-1]
    return result
