"""Plain text with no header: captions, timed captions, an id mapping, or the clips of a split."""

import re
from pathlib import Path

from capmill.datasets.corpus import ColumnMapping
from capmill.datasets.layouts.base import (
    Listing,
    UnknownLayoutError,
    find_split_in_name,
    read_text_lines,
)
from capmill.datasets.layouts.columns import Header
from capmill.datasets.layouts.parallel_lists import find_parallel_lists, read_parallel_lists
from capmill.datasets.layouts.rows import SAMPLE_ROWS, read_rows
from capmill.datasets.layouts.table import read_delimited
from capmill.datasets.spans import make_span
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations, Columns

_NUMBERED = re.compile(r"vid(eo)?\d+")
_TIMED = re.compile(r"(-?\d[\d:.,]*)\s+(-?\d[\d:.,]*)(?:\s*##\s*|\s+)(.*)")  # as in Charades-STA


def read_lines(path: Path, settings: Annotations) -> Listing:
    if lists := find_parallel_lists(path):
        if path == lists.videos:  # the captions are read once, with the list of prompts
            return Listing(ColumnMapping(str(path), {"video": ["each line"]}))
        return read_parallel_lists(lists, settings)
    try:
        return read_delimited(path, settings)  # a table saved as .txt
    except UnknownLayoutError:
        pass
    numbered = {
        number: line.split("\t" if "\t" in line else None, 1)
        for number, line in enumerate(read_text_lines(path), 1)
        if line and not line.startswith("#")
    }
    rows = list(numbered.values())
    if rows and all(len(row) == 2 and _NUMBERED.fullmatch(row[1]) for row in rows):
        mapping = ColumnMapping(str(path), {"video": ["field 1"], "alias": ["field 2"]})
        return Listing(mapping, renames={number: name for name, number in rows})
    if rows and all(len(row) == 1 for row in rows) and find_split_in_name(path):
        listing = Listing(ColumnMapping(str(path), {"video": ["each line"]}))
        for (video,) in rows:
            listing.add(video)
        return listing
    sample = rows[:: max(1, len(rows) // SAMPLE_ROWS)]
    if sum(len(row) == 2 and _is_captioned(*row) for row in sample) > len(sample) / 2:
        is_timed = sum(_parse_timed_line(row[-1]) is not None for row in sample) > len(sample) / 2
        return _read_caption_lines(path, numbered, is_timed, settings)
    raise UnknownLayoutError(
        f"{path} is neither a table with `video` and `caption` columns, nor lines of a video's "
        "name and a caption."
    )


def _is_captioned(name: str, text: str) -> bool:
    """Whether a line is a video id and a caption, rather than prose such as a README."""
    is_id = re.search(r"[\d_]|\.\w", name) is not None
    return (is_id and (" " in text or not text.isascii())) or _parse_timed_line(text) is not None


def _parse_timed_line(text: str) -> tuple[str, ...] | None:
    parts = _TIMED.fullmatch(text.strip())
    return parts.groups() if parts and make_span(parts[1], parts[2]) else None


def _read_caption_lines(
    path: Path, lines: dict[int, list[str]], is_timed: bool, settings: Annotations
) -> Listing:
    rows = []
    for number, (video, *rest) in lines.items():
        cells = _parse_timed_line("".join(rest)) if is_timed else ["".join(rest).strip()]
        if cells is None:
            raise CapmillError(
                f"{path}, line {number}: expected a video, a start, an end and a caption, as on "
                "the other lines."
            )
        rows.append((number, [video, *cells]))
    if sum("\t" in row[-1] or "##" in row[-1] for _, row in rows) > len(rows) / 10:
        raise CapmillError(
            f"{path} has more fields on a line than a video, its times and a caption. Separate "
            "them with tabs, and name them on its first line, as in video, caption, split."
        )
    names = ["field 1", *(["field 2", "field 3"] if is_timed else []), "the rest of the line"]
    header = Header(names, [0], [len(names) - 1], {"start": 1, "end": 2} if is_timed else {})
    # The file has no column names, so the user's `columns` do not apply.
    columns = Columns(caption=(names[-1],))
    return read_rows(header, rows, settings.model_copy(update={"columns": columns}), str(path))
