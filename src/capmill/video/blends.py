"""Dissolves and wipes in a sequence of thumbnails.

In such a *blend*, the middle frame resembles both ends, while the ends do not resemble each other.
Camera motion leaves no such pattern in the edges.
"""

import numpy as np

from capmill.video.transition_classifier import classify_windows, compute_window_features

STEP_SECONDS = 0.2  # between the frames that the classifier sees
HALF_WIDTHS = 2, 4, 6  # of the windows, in steps
_OFFSETS = np.array([[-h - 2, -h, -h // 2, 0, h // 2, h, h + 2] for h in HALF_WIDTHS])
_MIN_LOGIT = 0.5


def sample_uniformly(times: np.ndarray) -> np.ndarray:
    """The index of the frame on screen at each multiple of STEP_SECONDS."""
    steps = np.arange(np.ceil(times[0] / STEP_SECONDS - 1e-3), times[-1] / STEP_SECONDS + 1e-3)
    return np.searchsorted(times, steps * STEP_SECONDS + 1e-3, side="right") - 1


def compute_blend_features(frames: np.ndarray) -> np.ndarray:
    """(frames, half widths, features) of the windows that are centred on each of `frames`."""
    features = compute_window_features(frames, np.arange(len(frames))[:, None, None] + _OFFSETS)
    widths = np.tile(np.eye(len(HALF_WIDTHS), dtype=np.float32), (len(frames), 1, 1))
    return np.concatenate([features, widths], -1)


def find_blends(frames: np.ndarray, times: np.ndarray) -> list[tuple[float, float, float]]:
    """The start, middle and end of each blend. `frames` must have no cut and no fade."""
    indices = sample_uniformly(times)
    if len(indices) <= 2 * HALF_WIDTHS[0]:
        return []
    logits, half_lengths = classify_windows("blend", compute_blend_features(frames[indices]))
    times, blends = times[indices], []
    while logits.max() > _MIN_LOGIT:
        best = np.unravel_index(logits.argmax(), logits.shape)
        # The margin covers the errors of both the middle and the length.
        margin = float(half_lengths[best].clip(0.2, 1.5)) + 2 * STEP_SECONDS
        middle = float(times[best[0]])
        blends.append((middle - margin, middle, middle + margin))
        logits[np.abs(times - middle) <= margin + STEP_SECONDS] = -np.inf
    return sorted(blends)
