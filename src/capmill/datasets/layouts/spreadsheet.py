"""Excel and OpenDocument workbooks."""

import re
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from capmill.datasets.layouts.base import Listing, format_cell
from capmill.datasets.layouts.columns import make_no_header_error
from capmill.datasets.layouts.rows import read_rows
from capmill.datasets.layouts.table import MAX_HEADER_ROW, find_header
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.settings.dataset import Annotations

# calamine allocates every cell from A1 to the last non-empty one, even in a sparse sheet.
MAX_CELLS = 5_000_000
MAX_XML_BYTES = 500_000_000
_EXCEL_CELL = re.compile(
    rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,7})(\d{1,12})["'][^<>]*+(?<!/)>"""
)
_OPEN_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)(?=[\s/>])([^<>]*)")


def read_spreadsheet(path: Path, settings: Annotations) -> Listing:
    try:
        if zipfile.is_zipfile(path):
            _check_cell_limit(path, _count_cells(path))
        with CalamineWorkbook.from_path(path) as workbook:
            names = all_names = workbook.sheet_names
            if settings.sheet is not None:
                names = [name for name in names if name.casefold() == settings.sheet.casefold()]
            if not names:
                raise make_unknown_name_error(f"sheet in {path}:", str(settings.sheet), all_names)
            sheets = {name: _read_sheet_rows(workbook, name, path) for name in names}
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise CapmillError(f"{path} cannot be read as a spreadsheet ({error}).") from None
    headers = {name: find_header(rows, settings) for name, rows in sheets.items()}
    usable = [name for name in headers if headers[name][1].is_complete]
    if len(usable) > 1:
        raise CapmillError(
            f"{path} has captions on the sheets {', '.join(usable)}. Choose one in the dataset's "
            f"config, as in `sheet: {usable[0]}`."
        )
    name = max(headers, key=lambda name: headers[name][1].rank)
    (start, header), location = headers[name], f"{path} (sheet {name})"
    if not usable:
        raise make_no_header_error(header, sheets[name][start:MAX_HEADER_ROW], settings, location)
    listing = read_rows(header, islice(enumerate(sheets[name], 1), start, None), settings, location)
    listing.is_table = True
    return listing


def _read_sheet_rows(workbook: CalamineWorkbook, name: str, path: Path) -> list[list[Any]]:
    """The value of a vertically merged cell is copied to each of its non-empty rows."""
    has_merges = path.suffix.lower() != ".ods"  # unsupported by calamine for .ods
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
    last_row, last_column = sheet.end or (0, 0)
    _check_cell_limit(path, (last_row + 1) * (last_column + 1))
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(map(format_cell, row)):
                row[left] = rows[top][left]
    return rows


def _check_cell_limit(path: Path, cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise CapmillError(
            f"{path} spans {cell_count:,} cells, and the limit is {MAX_CELLS:,}. If a stray cell "
            "is far from the table (Ctrl+End finds it), delete it. Otherwise save the table as CSV."
        )


def _count_cells(path: Path) -> int:
    """The number of cells that all sheets span, counted in their XML without allocating them."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.lower().endswith(".xml")]
        if sum(part.file_size for part in parts) > MAX_XML_BYTES:
            limit = f"{MAX_XML_BYTES // 10**6} MB"
            raise CapmillError(f"{path} unpacks to more than {limit}. Save the table as CSV.")
        counters = {"content.xml": _count_opendocument_cells}
        return sum(counters.get(p.filename, _count_excel_cells)(archive.read(p)) for p in parts)


def _count_excel_cells(xml: bytes) -> int:
    height, columns = 0, {b""}
    for cell in _EXCEL_CELL.finditer(xml):
        columns.add(cell[1])
        height = max(height, int(cell[2]))
    last = max(columns, key=lambda letters: (len(letters), letters))
    return height * sum((letter - 64) * 26**power for power, letter in enumerate(last[::-1]))


def _count_opendocument_cells(xml: bytes) -> int:
    """OpenDocument gives no addresses, but says how often each row and cell repeats."""
    total = row = column = height = width = 0
    for tag in _OPEN_TAG.finditer(xml):
        repeated = re.search(rb"""-repeated=["'](\d{1,12})""", tag[2])
        repeat_count = int(repeated[1]) if repeated else 1
        if tag[1] == b"table":
            total += height * width
            row = height = width = 0
        elif tag[1] == b"table-row":
            row, column = row + repeat_count, 0
        else:
            column += repeat_count
            if b"value" in tag[2]:
                height, width = row, max(width, column)
    return total + height * width
