"""People's decisions on a collection's clips, and how they change its rows."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from capmill.collections.rows import Caption
from capmill.datasets.spans import Span, format_clip_id

Status = Literal["accepted", "corrected", "rejected"]
_MIN_OVERLAP = 0.8  # the fraction of a clip that a correction's span must cover


@dataclass(frozen=True)
class Correction:
    video: str
    span: Span | None  # None for a whole video
    status: Status
    caption: str  # empty if rejected
    model_caption: str = ""  # at the time of the review
    other_cells: Mapping[str, str] = field(default_factory=dict)  # columns that a person added

    @cached_property
    def clip_id(self) -> str:
        return format_clip_id(normalise_name(self.video), self.span)

    def apply_to(self, row: Caption) -> Caption:
        if self.status == "rejected" or self.caption != row.caption:
            row = replace(row, log_probability=None, confidence=None, alternatives=[])
        return replace(
            row, caption=None if self.status == "rejected" else self.caption, review=self.status
        )


def normalise_name(video: str) -> str:
    """Equal for the spellings of one relative path on different systems."""
    return os.path.normpath(unicodedata.normalize("NFC", video).replace("\\", "/"))


class Corrections:
    """A correction is matched by time, so it outlasts a small change in a shot's boundaries."""

    def __init__(self, corrections: Iterable[Correction]) -> None:
        self.by_id = {correction.clip_id: correction for correction in corrections}
        self._segments: dict[str, list[Correction]] = defaultdict(list)
        for correction in self.by_id.values():
            if correction.span:
                self._segments[normalise_name(correction.video)].append(correction)
        self._spans = {
            name: np.array([c.span for c in group]) for name, group in self._segments.items()
        }

    def find_correction(self, row: Caption, is_whole_video: bool) -> Correction | None:
        """Of the corrections that cover the row, the shortest."""
        if not self.by_id or row.error:
            return None
        name = normalise_name(row.video)
        whole = self.by_id.get(name) if is_whole_video else None
        if (spans := self._spans.get(name)) is None:
            return whole
        starts, ends = spans.T
        overlaps = np.minimum(ends, row.span.end) - np.maximum(starts, row.span.start)
        # The exact span wins over a slightly shorter one.
        costs = np.where(
            overlaps >= _MIN_OVERLAP * row.duration, ends - starts - 2 * overlaps, np.inf
        )
        return self._segments[name][costs.argmin()] if costs.min() < np.inf else whole
