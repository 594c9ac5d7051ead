"""Two small networks that classify a window of thumbnails by its frames' pairwise similarities.

One finds cuts, and the other dissolves and wipes. scripts/fit_transition_classifiers.py fits both.
"""

from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import load_file

WEIGHTS_FILE = Path(__file__).with_name("transition_classifiers.safetensors")
# The quadrants of the whole picture, and of its top, bottom, left and right halves.
_REGIONS = np.array(
    [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1]], np.float32
)


def compute_window_features(frames: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """(..., features) of `windows` (..., points), which are indices into `frames`."""
    indices, points = np.unique(windows.clip(0, len(frames) - 1), return_inverse=True)
    frames, points = frames[indices], points.reshape(windows.shape)
    pixels = frames.reshape(len(frames), -1).astype(np.float32)
    pixels -= pixels.mean(1, keepdims=True)
    first, second = (points[..., side] for side in np.triu_indices(np.shape(windows)[-1], 1))
    covariance, colour_overlap = (
        (vectors @ vectors.T)[first, second] for vectors in (pixels, _compute_histograms(frames))
    )
    edge_correlations = _correlate_edges(frames, first, second)
    covariance, variance = covariance / pixels.shape[1], np.square(pixels).mean(1)
    contrast = np.sqrt(variance + 1)
    log_contrast = np.log(contrast[points])
    parts = [
        covariance / (contrast[first] * contrast[second]),
        edge_correlations[0],
        edge_correlations[1:].max(0),  # a wipe leaves half of the picture as it was
        np.sqrt((1 - colour_overlap).clip(0)),
        np.log1p((variance[first] + variance[second] - 2 * covariance).clip(0)),
        log_contrast - log_contrast.mean(-1, keepdims=True),
    ]
    return np.concatenate(parts, -1, dtype=np.float32)


def _correlate_edges(frames: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(5, ...): the pairs' correlation of gradients in the whole picture, and in each half."""
    grey = frames.astype(np.float32) @ np.full(3, 1 / 3, np.float32)
    edges = np.stack([grey[:, 1:, :-1], grey[:, :-1, 1:]], 1) - grey[:, None, :-1, :-1]
    edges /= np.sqrt(np.abs(edges) + 4)  # so that no single edge dominates
    products = []
    for half in np.array_split(edges, 2, 2):
        for quadrant in np.array_split(half, 2, 3):
            gram = (vectors := quadrant.reshape(len(frames), -1)) @ vectors.T
            products.append([gram[first, second], gram[first, first], gram[second, second]])
    cross, first_energy, second_energy = np.tensordot(_REGIONS, products, 1).swapaxes(0, 1)
    return cross / np.sqrt((first_energy + 1) * (second_energy + 1))


def _compute_histograms(frames: np.ndarray) -> np.ndarray:
    """The square root of each frame's distribution over 4x4x4 colours."""
    red, green, blue = np.moveaxis((frames >> 6).reshape(len(frames), -1, 3), -1, 0)
    bins = red * 16 + green * 4 + blue + 64 * np.arange(len(frames))[:, None]
    counts = np.bincount(bins.ravel(), minlength=64 * len(frames)).reshape(-1, 64)
    return np.sqrt(counts / bins.shape[1], dtype=np.float32)


@cache
def _load_weights() -> dict[str, np.ndarray]:
    return load_file(WEIGHTS_FILE)


def classify_windows(kind: Literal["cut", "blend"], features: np.ndarray) -> np.ndarray:
    """(2, ...): each window's logit, and half the length of its transition in seconds."""
    weights = _load_weights()
    hidden = np.maximum(features @ weights[f"{kind}.0.weight"].T + weights[f"{kind}.0.bias"], 0)
    return np.moveaxis(hidden @ weights[f"{kind}.2.weight"].T + weights[f"{kind}.2.bias"], -1, 0)
