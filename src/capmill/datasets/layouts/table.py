"""Delimited text, such as CSV. Title rows may precede the header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from capmill.datasets.layouts.base import Listing, UnknownLayoutError, read_text
from capmill.datasets.layouts.columns import (
    Header,
    Row,
    make_no_header_error,
    match_header,
    normalise_column_name,
)
from capmill.datasets.layouts.rows import read_rows
from capmill.datasets.layouts.times import find_time_columns
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations, PredictionAnnotations

_SEPARATORS = ",;\t|"
MAX_HEADER_ROW = 30


def parse_rows(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _get_first_lines(lines: list[str]) -> list[str]:
    return [line[:3000] for line in lines[:MAX_HEADER_ROW]]


def find_separator(lines: list[str], settings: Annotations) -> tuple[str, int, Header]:
    """The separator that gives the most likely header, with the results of `find_header`."""
    first_lines = _get_first_lines(lines)
    headers = {char: find_header(parse_rows(first_lines, char), settings) for char in _SEPARATORS}
    separator = max(headers, key=lambda char: headers[char][1].rank)
    return separator, *headers[separator]


def read_delimited(path: Path, settings: Annotations) -> Listing:
    lines = list(io.StringIO(read_text(path), newline=""))
    first_lines, (separator, start, header) = (
        _get_first_lines(lines),
        find_separator(lines, settings),
    )
    is_id_list = start == len(header.names) == len(header.video) == 1 and lines[0][0] != "#"
    if not header.is_complete and not is_id_list:
        error = make_no_header_error(
            header, [*parse_rows(first_lines, separator)][start:], settings, str(path)
        )
        # With no header, the separator is the one that occurs on every row. A tab wins a tie.
        tables = {
            char: [row for row in parse_rows(first_lines, char) if any(row)] for char in "\t;|,"
        }
        separator = max(tables, key=lambda char: min(map(len, tables[char]), default=0))
        sample = tables[separator]
        width = max(map(len, sample), default=0)
        start, names = 0, [f"column {number}" for number in range(1, width + 1)]
        if not re.fullmatch(r"column\d+", normalise_column_name(settings.columns.video)):
            if header.video or header.captions or isinstance(settings, PredictionAnnotations):
                raise error
            raise _suggest_positions(names, sample, path) or error
        header = match_header(names, settings)
        if not header.is_complete:
            raise make_no_header_error(header, sample, settings, str(path))

    def read_data_rows() -> Iterator[tuple[int, Row]]:
        parsed = parse_rows(lines, separator)
        number = end = 0
        try:
            for number, row in enumerate(parsed, 1):
                first, end = end, parsed.line_num
                if number <= start:
                    continue
                if end > first + 1:  # an unmatched quote would consume the following rows
                    list(parse_rows(lines[first:end], separator, strict=True))
                if len(row) > len(header.names) and any(map(str.strip, row[len(header.names) :])):
                    raise CapmillError(
                        f"{path}, row {number}: more cells than the header has. Put quotes around "
                        f"a caption that holds {separator!r}."
                    )
                yield number, row
        except csv.Error as error:
            message = f"{path}, near row {number}: {error}. Check the quotes there."
            raise CapmillError(message) from None

    listing = read_rows(header, read_data_rows(), settings, str(path))
    listing.is_table = True
    return listing


def _suggest_positions(
    names: list[str], sample: list[list[str]], path: Path
) -> UnknownLayoutError | None:
    """The error for a table whose first row holds a sentence, and so is no header."""
    if len(names) < 2 or any(len(row) < len(names) for row in sample):
        return None
    word_counts = [len(cell.split()) for cell in sample[0]]
    if max(word_counts) < 3:
        return None
    caption_index = word_counts.index(max(word_counts))
    video_index = int(caption_index == 0)
    columns = f"video: {names[video_index]}, caption: {names[caption_index]}"
    message = (
        f"{path} has no header. Name its columns by position in the dataset's config, as in "
        f"`columns: {{{columns}}}`"
    )
    if times := find_time_columns(Header(names, [video_index], [caption_index], {}), sample):
        message += (
            f" with `segments: false` if the files are already cut. Otherwise also name `start` "
            f"and `end`, from among {', '.join(names[index] for index in times)}"
        )
    return UnknownLayoutError(f"{message}.")


def find_header(table: Iterable[Row], settings: Annotations) -> tuple[int, Header]:
    """The 1-based number of the most likely header row, and its columns."""
    headers = enumerate((match_header(row, settings) for row in islice(table, MAX_HEADER_ROW)), 1)
    return max(headers, key=lambda pair: pair[1].rank, default=(0, match_header([], settings)))
