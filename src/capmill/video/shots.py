"""Dividing a video into shots, at its cuts, fades, dissolves and wipes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from capmill.settings.collection import DEFAULT_MIN_SHOT_SECONDS
from capmill.video.blends import find_blends
from capmill.video.container import open_media, read_image, select_video_stream
from capmill.video.cuts import compute_distances, crop_borders, find_cuts, find_fades
from capmill.video.frames import read_frames
from capmill.video.plan import FramePlan, plan_spans
from capmill.video.thumbnails import ThumbnailReader, downscale_thumbnails, make_thumbnail
from capmill.video.timeline import read_packet_timeline

MAX_SHOT_SECONDS = 30.0
_MAX_FLASH_SECONDS = 0.4
_MAX_SCENE_DISTANCE = 30  # mean absolute difference, out of 255
_MAX_FADE_PAUSE_SECONDS = 1.0  # a longer flat picture within a fade is a shot of its own
_CHUNK_SECONDS, _CONTEXT_SECONDS = 60.0, 5.0


class Shot(NamedTuple):
    """Seconds on the file's clock. The stable span excludes gradual transitions."""

    start: float
    end: float
    stable_start: float
    stable_end: float


@dataclass(frozen=True)
class Transition:
    """Indices among the decoded frames. All three are equal for a cut."""

    start: int
    boundary: int  # the first frame of the new shot
    end: int
    sides: np.ndarray | None = None  # of a cut: the thumbnails before and after it


def find_shots(
    path: str, threads: int = 1, min_seconds: float = DEFAULT_MIN_SHOT_SECONDS
) -> list[Shot]:
    """The shots, which together cover the video."""
    timeline = read_packet_timeline(path)
    if timeline and timeline.files:
        thumbnails = (make_thumbnail(read_image(file)) for file in timeline.files)
        transitions = detect_transitions(zip(timeline.times.tolist(), thumbnails, strict=True))
        times, duration, offset = timeline.times, timeline.duration, timeline.offset
    else:
        with open_media(path) as container:
            reader = ThumbnailReader(select_video_stream(container), threads, timeline is not None)
            transitions = detect_transitions(reader.read_thumbnails())
        clock, boundaries = reader.clock, reader.clock.get_boundaries()
        times, duration, offset = boundaries[:-1], float(boundaries[-1]), clock.offset
        if timeline and timeline.stamps is not None:
            times = (np.array(clock.stamps) - timeline.stamps[0]) * clock.time_base
            duration, offset = timeline.duration, timeline.offset
            times = _refine_cut_times(path, transitions, times, timeline.times, offset)
    return build_shots(transitions, times + offset, offset, offset + duration, min_seconds)


def detect_transitions(thumbnails: Iterable[tuple[float, np.ndarray]]) -> list[Transition]:
    """`thumbnails` have approximate times. Only one chunk of them is in memory at a time."""
    transitions = []
    for first_index, owned, frames, times in _split_chunks(thumbnails):
        for item in _detect_in_chunk(frames, times):
            if item.boundary in owned:
                start, boundary, end = (
                    first_index + i for i in (item.start, item.boundary, item.end)
                )
                transitions.append(replace(item, start=start, boundary=boundary, end=end))
    return transitions


def _split_chunks(
    thumbnails: Iterable[tuple[float, np.ndarray]],
) -> Iterator[tuple[int, range, np.ndarray, np.ndarray]]:
    """Yield overlapping chunks: the first frame's index, the range it owns, frames and times."""
    frames: list[np.ndarray] = []
    times: list[float] = []
    first_index, owned_start, last_time, clock = 0, 0, None, 0.0
    for time, thumbnail in thumbnails:
        # Timestamps may jump in either direction.
        clock += time % 1 if last_time is None else min(max(time - last_time, 1e-3), 1.0)
        frames.append(thumbnail)
        times.append(clock)
        last_time = time
        if clock - times[0] > _CHUNK_SECONDS + 2 * _CONTEXT_SECONDS:
            cutoffs = clock - 2 * _CONTEXT_SECONDS, clock - _CONTEXT_SECONDS
            kept, owned_end = np.searchsorted(times, cutoffs).tolist()
            owned = range(owned_start, owned_end)
            yield first_index, owned, np.stack(frames), np.array(times)
            first_index, owned_start = first_index + kept, owned_end - kept
            del frames[:kept], times[:kept]
    if frames:
        owned = range(owned_start, len(frames))
        yield first_index, owned, np.stack(frames), np.array(times)


def _detect_in_chunk(frames: np.ndarray, times: np.ndarray) -> list[Transition]:
    cropped, transitions, last = downscale_thumbnails(crop_borders(frames)), [], len(frames) - 1
    is_fade = np.zeros(len(frames), bool)
    for start, first_flat, last_flat, end in find_fades(cropped, times):
        if times[last_flat] - times[first_flat] <= _MAX_FADE_PAUSE_SECONDS:
            transitions.append(
                Transition(start, (first_flat + last_flat + 1) // 2, min(end + 1, last))
            )
        else:
            resumption = min(last_flat + 1, last)
            transitions.append(Transition(start, first_flat, first_flat))
            transitions.append(Transition(resumption, resumption, max(end, resumption)))
        is_fade[start : end + 2] = True
    cuts = [index for index in find_cuts(cropped, times) if not is_fade[index]]
    transitions += [
        Transition(index, index, index, frames[index - 1 : index + 1].copy()) for index in cuts
    ]
    edges = {0, len(frames), *cuts, *(np.flatnonzero(np.diff(is_fade)) + 1).tolist()}
    for start, end in pairwise(sorted(edges)):
        for blend in () if is_fade[start] else find_blends(cropped[start:end], times[start:end]):
            transitions.append(
                Transition(*np.searchsorted(times, blend).clip(start, end - 1).tolist())
            )
    return sorted(transitions, key=lambda transition: transition.boundary)


def _refine_cut_times(
    path: str,
    transitions: list[Transition],
    times: np.ndarray,
    all_times: np.ndarray,
    offset: float,
) -> np.ndarray:
    """Return `times`, with each cut that follows skipped frames moved to its exact frame."""
    indices, refined = np.searchsorted(all_times, times - 1e-6), times.copy()
    cuts = [
        t
        for t in transitions
        if t.sides is not None and indices[t.boundary] - indices[t.boundary - 1] > 1
    ]
    spans = [(offset + times[cut.boundary - 1], offset + times[cut.boundary]) for cut in cuts]
    for cut, plan in zip(cuts, plan_spans(path, 1, spans) if cuts else (), strict=True):
        if isinstance(plan, FramePlan):
            span = range(indices[cut.boundary - 1], indices[cut.boundary] + 1)
            images = read_frames(replace(plan, decord=False), span, [])
            frames = np.stack([make_thumbnail(image) for image in images])
            step = int(compute_distances(frames[1:], frames[:-1]).argmax())
            refined[cut.boundary] = all_times[span[step + 1]]
    return refined


def build_shots(
    transitions: list[Transition], times: np.ndarray, start: float, end: float, min_seconds: float
) -> list[Shot]:
    """A shot of less than `min_seconds` joins the shorter of its neighbours."""
    kept = _drop_flashes(transitions, times, min(min_seconds, _MAX_FLASH_SECONDS))
    spans = [
        (start, start, start),
        *(times[[t.start, t.boundary, t.end]].tolist() for t in kept),
        (end, end, end),
    ]
    shots: list[Shot] = []
    for first, second in pairwise(spans):
        shots.append(Shot(first[1], second[1], first[2], second[0]))
        while len(shots) > 1 and _get_duration(shots[-2]) < min_seconds - 1e-6:
            has_shorter_predecessor = len(shots) > 2 and _get_duration(shots[-3]) < _get_duration(
                shots[-1]
            )
            index = len(shots) - (3 if has_shorter_predecessor else 2)
            shots[index : index + 2] = [_join_shots(*shots[index : index + 2])]
    if len(shots) > 1 and _get_duration(shots[-1]) < min_seconds - 1e-6:
        shots[-2:] = [_join_shots(*shots[-2:])]
    limit = max(MAX_SHOT_SECONDS, 2 * min_seconds)
    return [part for shot in shots for part in _divide_shot(shot, limit)]


def _get_duration(shot: Shot) -> float:
    return shot.end - shot.start


def _join_shots(first: Shot, second: Shot) -> Shot:
    """The stable span is the longer shot's, so that it holds no transition."""
    return max(first, second, key=_get_duration)._replace(start=first.start, end=second.end)


def _divide_shot(shot: Shot, max_seconds: float) -> Iterator[Shot]:
    part_count = max(1, math.ceil(_get_duration(shot) / max_seconds - 1e-6))
    for start, end in pairwise(np.linspace(shot.start, shot.end, part_count + 1).tolist()):
        stable_start = min(max(shot.stable_start, start), end)
        yield Shot(start, end, stable_start, min(max(shot.stable_end, stable_start), end))


def _drop_flashes(
    transitions: list[Transition], times: np.ndarray, max_seconds: float
) -> list[Transition]:
    """Drop both of two close cuts if the first scene resumes."""
    kept: list[Transition] = []
    for item in transitions:
        if kept and (earlier := kept[-1].sides) is not None and item.sides is not None:
            is_close = times[item.boundary] - times[kept[-1].boundary] < max_seconds - 1e-6
            smaller = min(compute_distances(*earlier), compute_distances(*item.sides))
            resumption = compute_distances(earlier[0], item.sides[1])
            if is_close and resumption <= min(smaller / 2, _MAX_SCENE_DISTANCE):
                kept.pop()
                continue
        kept.append(item)
    return kept
