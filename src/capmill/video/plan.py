"""Frame sampling: a plan gives the frame index for each point in time, without any pixels."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from capmill.storage.files import compute_digest
from capmill.video.container import VideoDecodeError
from capmill.video.timeline import Timeline, read_timeline

_EPSILON = 1e-6  # a point that falls on a frame's boundary belongs to the later frame
_MIN_SPAN_SECONDS = 1e-4
_LOOKBACK_SECONDS = 2.0
MAX_FULL_AUDIO_SECONDS = 600  # of a longer clip, only one second at each point is decoded
# decord indexes the whole file each time it opens it, and decodes ahead into memory.
_DECORD_MAX_FRAMES = 3000
_DECORD_MAX_PIXELS = 1280 * 720


@dataclass(frozen=True)
class FramePlan:
    """`start`, `end` and `times` are seconds on the file's clock, as players show it."""

    path: str
    start: float
    end: float
    whole: bool  # whether start..end is all of the video
    times: list[float]  # the points: the middles of equal spans of start..end
    frames: list[int]  # the frame on screen at each point
    first: int  # the first and last frame within start..end
    last: int
    rate: float  # frames a second, on average
    has_sound: bool
    size: list[int]  # width and height with square pixels, before rotation
    reshaped: list[list[int]]  # see Layout
    flipped: bool  # top to bottom, before rotation
    rotation: int  # degrees anticlockwise
    # Seek data, for a long video with unreliable timestamps:
    entries: list[list[int]]  # the keyframes before the points, each a SeekPoint
    checksums: list[int]  # of the frame at each point
    spliced: bool  # whether the timestamps have a discontinuity
    decord: bool  # whether decord reads this file exactly, and is quick to open it
    fixes: list[str]  # corrections to release 0.1's decoding that apply; part of the feature key
    faults: list[str]
    offset: float = 0.0  # the time of the video's first frame

    @property
    def relative_span(self) -> tuple[float, float]:
        """`start` and `end` from the first frame: these identify the frames in stored records."""
        return self.start - self.offset, self.end - self.offset

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.size
        return (height, width) if self.rotation % 180 else (width, height)

    @property
    def has_one_size(self) -> bool:
        """Whether every frame is known to come in `upright_size`. A directory's images may not."""
        return not (self.reshaped or self.rotation % 90 or os.path.isdir(self.path))


def plan_spans(
    path: str, points: int, spans: Sequence[tuple[float | None, float | None]]
) -> list[FramePlan | VideoDecodeError]:
    """A plan or an error for each span, in seconds. None is the video's own start or end."""
    timeline = read_timeline(path)
    plans: list[FramePlan | VideoDecodeError] = []
    for start, end in spans:
        try:
            plans.append(_build_plan(path, timeline, points, *_clamp_span(start, end, timeline)))
        except VideoDecodeError as error:
            plans.append(error)
    return plans


def plan_windows(path: str, points: int, every: float | None = None) -> list[FramePlan]:
    """One plan for each `every` seconds of the video, or a single one for all of it."""
    timeline = read_timeline(path)
    # A remainder of up to a quarter of `every` is merged into the last window.
    count = max(1, math.ceil(timeline.duration / every - 0.25)) if every else 1
    edges = [index * (every or 0.0) for index in range(count)] + [timeline.duration]
    return [_build_plan(path, timeline, points, start, end) for start, end in pairwise(edges)]


def compute_feature_key(content: str, plan: FramePlan) -> str:
    """The name of a clip's stored features, given the digest of its video's content."""
    if plan.whole and not plan.fixes:
        return content
    span = None if plan.whole else [round(time, 6) for time in plan.relative_span]
    return compute_digest([content, span, plan.fixes])


def _clamp_span(start: float | None, end: float | None, timeline: Timeline) -> tuple[float, float]:
    """Converts a span on the file's clock to seconds from the first frame, within the video."""
    offset, duration = timeline.offset, timeline.duration
    start = offset if start is None else float(start)
    if start - offset > max(0, duration - _MIN_SPAN_SECONDS):
        raise VideoDecodeError(
            f"ends at {offset + duration:g} s, before the segment that starts at {start:g} s"
        )
    relative_start = max(start - offset, 0.0)
    relative_end = duration if end is None else float(end) - offset
    if not relative_end - relative_start >= min(_MIN_SPAN_SECONDS, duration):  # also true of NaN
        raise VideoDecodeError(
            f"has nothing in the segment from {start:g} s to {relative_end + offset:g} s"
        )
    return relative_start, duration if relative_end > duration - _EPSILON else relative_end


def _build_plan(path: str, timeline: Timeline, points: int, start: float, end: float) -> FramePlan:
    """`start` and `end` are seconds from the first frame."""

    def find_frame_indices(times: np.ndarray) -> list[int]:
        return (np.searchsorted(timeline.times, times + _EPSILON, side="right") - 1).tolist()

    times = start + (np.arange(points) + 0.5) * (end - start) / points
    first, last = find_frame_indices(np.array([start, end - 2 * _EPSILON]))
    layout, frames = timeline.layout, find_frame_indices(times)
    # A clip of several frames starts a little before its point.
    earlier_frames = find_frame_indices(times - _LOOKBACK_SECONDS)
    entries = timeline.find_seek_points([first, *frames, *earlier_frames])
    fixes = set(layout.fixes)
    if timeline.spliced and layout.has_sound and end - start > MAX_FULL_AUDIO_SECONDS:
        fixes.add("spliced sound")
    use_decord = timeline.plain_h264 and not (layout.rotation or fixes)
    is_small = math.prod(layout.size) <= _DECORD_MAX_PIXELS
    return FramePlan(
        path=path,
        start=start + timeline.offset,
        end=end + timeline.offset,
        whole=start == 0 and end == timeline.duration,
        times=(times + timeline.offset).round(4).tolist(),
        frames=frames,
        first=first,
        last=last,
        rate=len(timeline.times) / timeline.duration,
        has_sound=layout.has_sound,
        size=list(layout.size),
        reshaped=[[*coded, *shown] for coded, shown in layout.reshaped.items()],
        flipped=layout.flipped,
        rotation=layout.rotation,
        entries=entries,
        checksums=timeline.checksums[frames].tolist() if entries else [],
        spliced=timeline.spliced,
        decord=use_decord and is_small and len(timeline.times) <= _DECORD_MAX_FRAMES,
        fixes=sorted(fixes),
        faults=list(timeline.faults),
        offset=timeline.offset,
    )
