"""Text in spreadsheet cells."""

import csv
import io
from collections.abc import Iterable


def escape_formula(text: str) -> str:
    """Prefix text that a spreadsheet would evaluate as a formula, or take for escaped."""
    return f"'{text}" if text.lstrip("'").lstrip().startswith(("=", "+", "-", "@")) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text and escape_formula(text[1:]) == text else text


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        (escape_formula(c) if isinstance(c, str) else c for c in row) for row in rows
    )
    return buffer.getvalue()


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """A whole file, with the byte-order mark by which Excel recognises UTF-8."""
    return "\N{BYTE ORDER MARK}" + format_csv_rows(rows)
