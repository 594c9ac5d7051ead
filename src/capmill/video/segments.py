"""Frame plans for a video's clips, one for each number of points that a model reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from capmill.video.container import VideoDecodeError
from capmill.video.plan import FramePlan, plan_spans, plan_windows
from capmill.video.shots import find_shots

Span = tuple[float | None, float | None]
_TOLERANCE = 1e-3  # seconds; rows state their times to the millisecond


class Segment(NamedTuple):
    plans: tuple[FramePlan, ...]
    stable_span: tuple[float, float] | None = None  # of a shot, without its gradual transitions


def plan_clip(path: str, point_counts: Sequence[int], span: Span) -> tuple[FramePlan, ...]:
    return plan_clips(path, point_counts, [span])[0]


def plan_row(path: str, point_count: int, start: float, end: float) -> FramePlan:
    """The plan of a row's rounded times, without a frame of either neighbour."""
    margin = min(_TOLERANCE, (end - start) / 4)
    (plan,), (inner,) = plan_clips(
        path, [point_count], [(start, end), (start + margin, end - margin)]
    )
    return replace(
        plan,
        first=inner.first,
        last=inner.last,
        frames=np.clip(plan.frames, inner.first, inner.last).tolist(),
    )


def plan_window_segments(
    path: str, point_counts: Sequence[int], after: float, every: float
) -> list[Segment]:
    """The windows of `every` seconds that end later than `after`."""
    windows = zip(*(plan_windows(path, count, every) for count in point_counts), strict=True)
    return [Segment(plans) for plans in windows if plans[0].end > after + _TOLERANCE]


def plan_shot_segments(
    path: str, point_counts: Sequence[int], after: float, min_seconds: float, threads: int
) -> list[Segment]:
    """The shots from `after` on. An earlier release may have ended a shot at another time."""
    shots = find_shots(path, threads, min_seconds)
    shots = [shot for shot in shots[:-1] if shot.end > after + min_seconds / 2] + shots[-1:]
    if after and abs(shots[0].start - after) > _TOLERANCE:
        shots[0] = shots[0]._replace(start=after, stable_start=max(shots[0].stable_start, after))
    plans = plan_clips(path, point_counts, [(shot.start, shot.end) for shot in shots])
    return [
        Segment(each, (shot.stable_start, shot.stable_end))
        for each, shot in zip(plans, shots, strict=True)
    ]


def plan_clips(
    path: str, point_counts: Sequence[int], spans: Sequence[Span]
) -> list[tuple[FramePlan, ...]]:
    columns = [plan_spans(path, count, spans) for count in point_counts]
    for plan in (plan for column in columns for plan in column):
        if isinstance(plan, VideoDecodeError):
            raise plan
    return list(zip(*columns, strict=True))
