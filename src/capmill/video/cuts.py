"""Hard cuts and fades in a sequence of thumbnails, which are uint8 (frames, rows, columns, 3)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from capmill.video.transition_classifier import classify_windows, compute_window_features

# Distances are mean absolute differences, out of 255.
_MAX_BORDER_RANGE, _MIN_PICTURE_FRACTION = 10, 0.2
_MAX_REPEAT_SECONDS = 0.25  # a frame that repeats for longer is a still image, not a low frame rate
_MAX_REPEAT_DISTANCE = 0.5
# The least distance of a cut, and its least ratio to the distances around it. The classifier
# decides between the two; it takes a change of colours in one composition for lighting.
_CANDIDATE, _CERTAIN = (5, 1.2), (25, 4.5)
# Likewise for the fraction of values that change, which finds cuts in flat graphics.
_MIN_PIXEL_CHANGE, _CERTAIN_FRACTION = 3, (0.6, 4.5)
_OFFSETS = -4, -2, -1, 0, 1, 3  # from the first frame after a cut
_MIN_LOGIT = 0.7
_MAX_FLAT_CONTRAST = 4  # standard deviation of the pixels of a frame in a fade
_MAX_FADE_SECONDS = 3.0


def crop_borders(frames: np.ndarray) -> np.ndarray:
    """Remove the outer rows and columns that keep one colour throughout `frames`."""
    highest, lowest = frames.max(0).astype(np.int16), frames.min(0)
    corner = highest[0, 0]
    is_picture = np.maximum(highest - corner, corner - lowest).max(-1) > _MAX_BORDER_RANGE
    if not is_picture.any():
        return frames
    # A logo may cover a minority of a border's pixels.
    counts = is_picture.sum(1), is_picture.sum(0)
    rows, columns = (_to_inner_slice(count > count.max() / 2) for count in counts)
    cropped = frames[:, rows, columns]
    return cropped if cropped.size >= _MIN_PICTURE_FRACTION * frames.size else frames


def _to_inner_slice(is_picture: np.ndarray) -> slice:
    """Without the line next to each border, which is partly border."""
    first, last = np.flatnonzero(is_picture)[[0, -1]].tolist()
    return slice(first + (first > 0), last + (last + 1 == len(is_picture)))


def _subtract_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first, second) - np.minimum(first, second)


def compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The mean absolute difference of corresponding frames."""
    return _subtract_frames(first, second).sum((-3, -2, -1), np.uint32) / np.prod(first.shape[-3:])


def find_cut_candidates(frames: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Three frames before and three after each locally large difference, and if it is certain."""
    distances = np.append(np.inf, compute_distances(frames[1:], frames[:-1]))
    # Between repeated frames, ordinary motion would look like a cut.
    distinct, last_time = [], -np.inf
    for index, (distance, time) in enumerate(zip(distances.tolist(), times.tolist(), strict=True)):
        if distance >= _MAX_REPEAT_DISTANCE or abs(time - last_time) >= _MAX_REPEAT_SECONDS:
            distinct.append(index)
            last_time = time
    indices = np.array(distinct)
    steps = np.append(0, distances[indices[1:]])
    differences = _subtract_frames(frames[indices[1:]], frames[indices[1:] - 1])
    changed = np.append(0, (differences > _MIN_PIXEL_CHANGE).mean((1, 2, 3)))
    is_candidate = _find_peaks(steps, *_CANDIDATE)
    is_certain = _find_peaks(steps, *_CERTAIN) | _find_peaks(changed, *_CERTAIN_FRACTION)
    windows = np.flatnonzero(is_candidate)[:, None] + _OFFSETS
    return indices[windows.clip(0, len(indices) - 1)], is_certain[is_candidate]


def _find_peaks(values: np.ndarray, min_value: float, min_ratio: float) -> np.ndarray:
    neighbours = sliding_window_view(np.pad(values, 3), 7)[:, [0, 1, 2, 4, 5, 6]]
    # The largest neighbour may be another cut, or the other side of a flash.
    return values > np.maximum(min_value, min_ratio * np.sort(neighbours)[:, -2])


def find_cuts(frames: np.ndarray, times: np.ndarray) -> list[int]:
    """The index of the first frame after each cut."""
    windows, is_certain = find_cut_candidates(frames, times)
    if not len(windows):
        return []
    logits, _ = classify_windows("cut", compute_window_features(frames, windows))
    return windows[is_certain | (logits > _MIN_LOGIT), 3].tolist()


def find_fades(frames: np.ndarray, times: np.ndarray) -> list[tuple[int, int, int, int]]:
    """Fades to or from a flat colour, as the indices (start, first flat, last flat, end).

    `start` equals the first flat index where the picture vanishes at once, and `end` likewise.
    """
    green = frames[..., 1].reshape(len(frames), -1)
    contrast = green.std(1, dtype=np.float32)
    changes = np.diff(np.pad(contrast < _MAX_FLAT_CONTRAST, 1).astype(np.int8))
    fades = []
    for first, stop in np.flatnonzero(changes).reshape(-1, 2).tolist():
        start, end = (
            _follow_ramp(contrast, times, first, -1),
            _follow_ramp(contrast, times, stop - 1, 1),
        )
        if (start, end) != (first, stop - 1):
            fades.append((start, first, stop - 1, end))
    return fades


def _follow_ramp(contrast: np.ndarray, times: np.ndarray, flat: int, step: int) -> int:
    """The index at which `contrast` stops rising from `flat`, or `flat` if there is no ramp."""
    peak = index = flat
    while 0 <= (index := index + step) < len(times):
        since_peak = abs(times[index] - times[peak])
        if abs(times[index] - times[flat]) > _MAX_FADE_SECONDS:
            break
        # A linear fade of _MAX_FADE_SECONDS gains a third of its final contrast in each second.
        if contrast[index] > contrast[peak] * (1 + 0.3 * since_peak):
            peak = index
        elif since_peak > 0.25:
            break
    ramp = contrast[min(flat, peak) : max(flat, peak) + 1]
    is_gradual = len(ramp) > 2 and np.abs(np.diff(ramp)).max() < 0.7 * contrast[peak]
    return peak if is_gradual and contrast[peak] > 3 * _MAX_FLAT_CONTRAST else flat
