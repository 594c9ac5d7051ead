"""Errors that are shown as a message, without a traceback."""

import difflib
import re
from collections.abc import Collection, Iterable
from itertools import islice

# Control characters other than tab and newline, and bidirectional text controls.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class CapmillError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> CapmillError:
    """The error for a mistyped `name`, which suggests the closest of `known`."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return CapmillError(f"Unknown {kind} '{name}'. {hint}")


def format_truncated_list(names: Collection[str], limit: int = 5) -> str:
    """The first `limit` names, and the count of the rest."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(islice(names, limit)) + suffix


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a terminal prints them and does not interpret them."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
