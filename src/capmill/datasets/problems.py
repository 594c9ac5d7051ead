"""Errors and warnings about a dataset."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from capmill.runtime.errors import CapmillError, format_truncated_list

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Problem:
    severity: Severity  # an error stops the workflow
    kind: str
    message: str
    videos: list[str] = field(default_factory=list)


def make_problems(
    severity: Severity, kind: str, videos: Collection[str], summary: str, remedy: str = ""
) -> list[Problem]:
    """A list of one problem that names `videos`, or an empty list if `videos` is empty."""
    message = f"{summary} ({len(videos):,}): {format_truncated_list(videos)}. {remedy}".strip()
    return [Problem(severity, kind, message, list(videos))] if videos else []


def raise_errors(problems: Iterable[Problem]) -> None:
    if errors := [problem.message for problem in problems if problem.severity == "error"]:
        raise CapmillError("\n".join(errors))
