"""Parsing the captions in one cell: a string, a list, a serialised list, or a conversation."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from capmill.datasets.layouts.base import format_cell

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# NumPy prints a list with no commas, which Python would read as one joined text.
_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{_QUOTED})\s*+[,;]?\s*+)*+[\])}}]", re.S)
_STRUCTURE = re.compile(r"""\[\s*(['"{\[]|\]$)|\{\s*['"]|\(\s*['"].*['"],?\s*\)$""", re.S)
_TEXT_KEY = re.compile(r"(text|caption|sentence|description|desc|raw)s?", re.I)
_ASSISTANT_ROLES = {"gpt", "assistant", "model", "bot"}


class InvalidCaptionError(ValueError):
    """A cell holds something other than captions."""


def extract_texts(
    cell: object, separator: str | None = None, is_prediction: bool = False
) -> list[str]:
    """The non-empty texts in `cell`, null markers such as "None" included."""
    if isinstance(cell, str) and cell[:1].isalpha() and not separator:  # fast path
        return [format_cell(cell)]
    if isinstance(cell, str) and _STRUCTURE.match(cell.lstrip()):
        cell = _parse_literal(cell.strip())
    if isinstance(cell, str) and separator:
        cell = cell.split(separator)
    if isinstance(cell, list | tuple) and cell and all(map(_is_turn, cell)):
        cell = _extract_answer(cell)
    if isinstance(cell, dict):
        cell = _extract_text(cell, is_prediction)
    if not isinstance(cell, list | tuple):
        return [text] if (text := format_cell(cell)) else []
    parts = [_extract_text(p, is_prediction) if isinstance(p, dict) else p for p in cell]
    if any(isinstance(part, dict | list | tuple) for part in parts):
        raise InvalidCaptionError("a caption must be text, or a list of texts")
    return [text for part in parts if (text := format_cell(part))]


def _parse_literal(text: str) -> Any:
    """JSON, or what Python and NumPy print."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with warnings.catch_warnings(action="ignore"), suppress(*errors):  # unknown escapes are kept
        if _LIST.fullmatch(text):
            return [ast.literal_eval(part) for part in re.findall(_QUOTED, text, re.S)]
        return ast.literal_eval(text)
    raise InvalidCaptionError(
        "the caption starts like a list, but is not one. Write it as JSON, or give each caption "
        "its own row"
    )


def _extract_text(entry: dict[Any, Any], is_prediction: bool) -> Any:
    if entry.get("reference") and not is_prediction:  # DREAM-1K reserves `text` for the prediction
        return entry["reference"]
    keys = [key for key in entry if _TEXT_KEY.fullmatch(str(key))]
    if len(keys) != 1:
        raise InvalidCaptionError("a caption must be text, or a list of texts")
    return entry[keys[0]]


def _is_turn(part: object) -> bool:
    return isinstance(part, dict) and ("from" in part or "role" in part)


def _extract_answer(turns: Sequence[dict[str, Any]]) -> Any:
    """The assistant's turn in a conversation, as LLaVA and OpenAI write them."""
    answers = [
        turn.get("value", turn.get("content"))
        for turn in turns
        if str(turn.get("from", turn.get("role"))).lower() in _ASSISTANT_ROLES
    ]
    if len(answers) != 1:
        raise InvalidCaptionError(
            f"the conversation has {len(answers)} answers, but a caption needs exactly one. Keep "
            "the turn that describes the video"
        )
    return answers[0]
