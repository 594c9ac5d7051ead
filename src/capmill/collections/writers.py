"""Incremental writers for JSON lines, CSV, WebVTT and SRT, which escape the caption text."""

import html
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from capmill.collections.rows import Caption, CaptionOptions
from capmill.runtime.errors import CapmillError, escape_control_characters
from capmill.storage.files import Json, write_atomically
from capmill.text.spreadsheet import format_csv, format_csv_rows

DETAIL_COLUMNS = "clip_id flags width height frame_rate frame_count motion".split()
COLLECTION_COLUMNS = [*DETAIL_COLUMNS, "duplicate_of", "review"]


def to_json_row(caption: Caption, options: CaptionOptions) -> Json:
    omitted = () if options.is_segmented else ("start", "end")
    kept = ("flags",) if caption.clip_id else ()
    values = vars(caption) | {"alternatives": [vars(other) for other in caption.alternatives]}
    return {
        k: v for k, v in values.items() if k in kept or (v not in (None, []) and k not in omitted)
    }


class CaptionWriter(ABC):
    """An instance writes one file."""

    is_single_video = False

    def __init__(
        self, options: CaptionOptions, detail_columns: Sequence[str] = DETAIL_COLUMNS
    ) -> None:
        self.options, self.detail_columns = options, detail_columns

    def format_header(self) -> str:
        return ""

    @abstractmethod
    def format_row(self, caption: Caption) -> str: ...

    def encode_file(self, captions: Iterable[Caption]) -> Iterator[bytes]:
        yield encode_text(self.format_header())
        for caption in captions:
            yield encode_text(self.format_row(caption))


def encode_text(text: str) -> bytes:
    """Escape the undecodable bytes that a file name may contain."""
    return text.encode(errors="backslashreplace")


class JsonLinesWriter(CaptionWriter):
    def format_row(self, caption: Caption) -> str:
        return json.dumps(to_json_row(caption, self.options)) + "\n"


class CsvWriter(CaptionWriter):
    def format_header(self) -> str:
        return format_csv([self._build_cells(Caption("")).keys()])

    def format_row(self, caption: Caption) -> str:
        return format_csv_rows([self._build_cells(caption).values()])

    def _build_cells(self, caption: Caption) -> Json:
        cells: Json = {"video": caption.video}
        if self.options.is_segmented:
            cells |= {"start": caption.start, "end": caption.end}
        cells |= {"caption": caption.caption, "confidence": caption.confidence}
        cells["log_probability"] = caption.log_probability
        if self.options.alternatives > 0:
            cells["alternatives"] = "\n".join(other.caption for other in caption.alternatives)
        cells |= {"warnings": "; ".join(caption.warnings), "error": caption.error}
        values = vars(caption) | {"flags": " ".join(caption.flags)}
        columns = [*self.detail_columns, *["transcript"] * self.options.transcribe]
        return cells | {name: values[name] for name in columns}


class _SubtitleWriter(CaptionWriter):
    """A clip that has no caption has no cue."""

    is_single_video = True

    def format_row(self, caption: Caption) -> str:
        # A blank line would end the cue, so whitespace is collapsed.
        text = escape_control_characters(" ".join((caption.caption or "").split()))
        start, end = _format_timestamp(caption.start), _format_timestamp(caption.end)
        return self.format_cue(start, end, text) if text else ""

    @abstractmethod
    def format_cue(self, start: str, end: str, text: str) -> str: ...


class WebVttWriter(_SubtitleWriter):
    def format_header(self) -> str:
        return "WEBVTT\n\n"

    def format_cue(self, start: str, end: str, text: str) -> str:
        return f"{start} --> {end}\n{html.escape(text, quote=False)}\n\n"


class SubRipWriter(_SubtitleWriter):
    # SRT has no escapes, so markup characters are replaced by their full-width forms.
    _FULL_WIDTH = str.maketrans("<>{}\\", "＜＞｛｝＼")
    _cue_count = 0

    def format_cue(self, start: str, end: str, text: str) -> str:
        self._cue_count += 1
        times = f"{start} --> {end}".replace(".", ",")
        return f"{self._cue_count}\n{times}\n{text.translate(self._FULL_WIDTH)}\n\n"


def _format_timestamp(seconds: float | None) -> str:
    minutes, milliseconds = divmod(round((seconds or 0) * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


WRITERS: dict[str, type[CaptionWriter]] = {
    ".jsonl": JsonLinesWriter,
    ".csv": CsvWriter,
    ".vtt": WebVttWriter,
    ".srt": SubRipWriter,
}


def get_writer_class(path: Path) -> type[CaptionWriter]:
    if path.suffix.lower() not in WRITERS:
        raise CapmillError(f"The name {path} must end in one of {', '.join(WRITERS)}.")
    return WRITERS[path.suffix.lower()]


def write_captions(path: Path, captions: Iterable[Caption], options: CaptionOptions) -> None:
    with write_atomically(path) as partial, partial.open("wb") as file:
        file.writelines(get_writer_class(path)(options, COLLECTION_COLUMNS).encode_file(captions))
