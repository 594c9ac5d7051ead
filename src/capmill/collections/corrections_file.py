"""corrections/NAME.csv, which the review page writes and people may edit in a spreadsheet."""

import csv
import io
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime

from capmill.collections.corrections import Correction, Corrections, Status
from capmill.collections.writers import encode_text
from capmill.datasets.layouts.base import format_cell, read_text
from capmill.datasets.layouts.columns import normalise_column_name
from capmill.datasets.layouts.table import find_separator, parse_rows
from capmill.datasets.spans import make_span, parse_seconds
from capmill.runtime.errors import CapmillError
from capmill.settings.collection import get_corrections_path
from capmill.settings.dataset import Annotations, Columns
from capmill.storage.files import get_file_version, write_atomically
from capmill.storage.locks import hold_lock
from capmill.text.spreadsheet import format_csv, unescape_formula

FORMAT = 1
_COLUMNS = ["video", "start", "end", "status", "caption", "model_caption", "format"]
_COLUMN_BY_SPELLING = {normalise_column_name(name): name for name in _COLUMNS}
_REQUIRED = Annotations(captions=("",), columns=Columns(video="video", caption=("caption",)))
_STATUS_BY_SPELLING: dict[str, Status] = {
    "accept": "accepted",
    "accepted": "accepted",
    "corrected": "corrected",
    "edited": "corrected",
    "reject": "rejected",
    "rejected": "rejected",
}


class CorrectionsFile:
    def __init__(self, collection: str) -> None:
        self.path = get_corrections_path(collection)
        self._version: str | None = None
        self._written_version: str | None = None  # after the last write from here
        self._corrections = Corrections([])

    def get_version(self) -> str | None:
        return get_file_version(self.path) if self.path.exists() else None

    def read_corrections(self) -> Corrections:
        """The same object is returned until the file changes."""
        if (version := self.get_version()) != self._version:
            rows = list(self._parse_file()) if version else []
            self._corrections, self._version = Corrections(rows), version
        return self._corrections

    def hold_lock(self) -> AbstractContextManager[None]:
        """Hold this from `read_corrections` to `replace_correction`."""
        self.path.parent.mkdir(exist_ok=True)
        return hold_lock(self.path.with_name(f".{self.path.name}.lock"))

    def replace_correction(self, clip_id: str, correction: Correction | None) -> None:
        """The change is on disk when this returns. After an error, the file is unchanged."""
        by_id = dict(self.read_corrections().by_id)
        earlier = by_id.get(clip_id)
        other_cells = earlier.other_cells if earlier else {}
        if not correction or correction.clip_id != clip_id:
            by_id.pop(clip_id, None)
        if correction:
            by_id[correction.clip_id] = replace(correction, other_cells=other_cells)
        if (other_cells and not correction) or self._has_unparsed_content():
            suffix = f".{datetime.now():%Y%m%d-%H%M%S-%f}.bak"
            shutil.copyfile(self.path, self.path.with_name(self.path.name + suffix))
        target = self.path.resolve()
        with write_atomically(target) as partial, partial.open("wb") as file:
            file.write(_format_file(by_id.values()))
            file.flush()
            os.fsync(file.fileno())
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        self._corrections, self._version = Corrections(by_id.values()), self.get_version()
        self._written_version = self._version

    def _has_unparsed_content(self) -> bool:
        """Whether rewriting might drop text, such as a title or a row that states no decision."""
        if self._version in (None, self._written_version):
            return False
        return self.path.read_bytes() != _format_file(self._corrections.by_id.values())

    def _parse_file(self) -> Iterator[Correction]:
        lines = list(io.StringIO(read_text(self.path), newline=""))
        if not any(map(str.strip, lines)):
            return
        separator, header_row, header = find_separator(lines, _REQUIRED)
        if not header.is_complete:
            raise CapmillError(
                f"{self.path} needs a header with the columns `video` and `caption`."
            )
        names = [
            _COLUMN_BY_SPELLING.get(normalise_column_name(name), name or f"column {index}")
            for index, name in enumerate(header.names, 1)
        ]
        seen: dict[str, Correction] = {}
        number = 0
        try:
            for number, row in enumerate(parse_rows(lines, separator), 1):
                if number <= header_row or not any(map(str.strip, row)):
                    continue
                if any(map(str.strip, row[len(names) :])):
                    raise ValueError(
                        f"it has more cells than the header; quote a caption that holds {separator!r}"
                    )
                if any("\n" in cell and cell.count(separator) > 3 for cell in row):
                    list(parse_rows(lines, separator, strict=True))  # an unmatched quote joins rows
                cells = {
                    name: unescape_formula(format_cell(cell))
                    for name, cell in zip(names, row, strict=False)
                }
                if correction := _parse_correction(cells, separator):
                    earlier = seen.setdefault(correction.clip_id, correction)
                    if (earlier.status, earlier.caption) != (correction.status, correction.caption):
                        raise ValueError(
                            f"an earlier row differs for {correction.clip_id}; keep one"
                        )
                    yield correction
        except (ValueError, csv.Error) as error:
            raise CapmillError(f"{self.path}, row {number}: {error}.") from None


def _parse_correction(cells: dict[str, str], separator: str) -> Correction | None:
    """None for a row that states no decision."""
    video, start, end, status, caption, model_caption, version = (
        cells.pop(name, "") for name in _COLUMNS
    )
    if not (status or caption):
        return None
    if (parse_seconds(version) or FORMAT) > FORMAT:
        raise ValueError("it was written by a newer capmill; upgrade to open it")
    # Where cells are not separated by commas, 1,500 has a decimal comma.
    times = (time if separator == "," else time.replace(",", ".") for time in (start, end))
    span = make_span(*times)
    if (start or end) and not (span and span.start < span.end):
        raise ValueError(f"'{start}' to '{end}' is not a span of seconds")
    parsed_status = _STATUS_BY_SPELLING.get(status.lower() or "corrected")
    if parsed_status is None:
        raise ValueError(f"the status '{status}' is not accepted, corrected or rejected")
    if not video or not (caption or parsed_status == "rejected"):
        raise ValueError(f"it has no {'caption' if video else 'video'}")
    other_cells = {name: value for name, value in cells.items() if value}
    return Correction(video, span, parsed_status, caption, model_caption, other_cells)


def _format_file(corrections: Collection[Correction]) -> bytes:
    other_columns = list(dict.fromkeys(name for c in corrections for name in c.other_cells))
    rows: list[list[object]] = [[*_COLUMNS, *other_columns]]
    for c in corrections:
        other_cells = (c.other_cells.get(name, "") for name in other_columns)
        rows.append(
            [
                c.video,
                *(c.span or ("", "")),
                c.status,
                c.caption,
                c.model_caption,
                FORMAT,
                *other_cells,
            ]
        )
    return encode_text(format_csv(rows))
