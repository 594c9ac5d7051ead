"""Finding test clips that are remuxed or re-encoded copies of training clips.

Features select candidate pairs, and pixels confirm them, so that merely similar clips pass.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from capmill.datasets.corpus import Clip
from capmill.features.index import ClipLocation
from capmill.video.container import VideoDecodeError
from capmill.video.plan import plan_spans
from capmill.video.views import View, decode_views
from capmill.video.workers import WorkerPool

_MAX_WIDTH = 1024  # dimensions of a clip's mean vector that are compared
_BLOCK_SIZE = 256  # test clips per distance matrix, which keeps memory linear
_MAX_CANDIDATES = 3  # per test clip
# Thresholds, as fractions of a test clip's mean distance to the training clips.
_CANDIDATE, _SIMILAR, _IDENTICAL = 0.6, 0.15, 0.01
# Between thumbnails, in levels of 255: a frame's mean and maximum absolute difference.
_MAX_MEAN_DIFF, _MAX_PIXEL_DIFF = 3.0, 16
_THUMBNAIL = View(resize=(16, 16), crop=None, interpolation="box")
_FRAME_COUNT = 8


def find_copies(
    training: Sequence[Clip],
    test: Sequence[Clip],
    features: Callable[[Clip], np.ndarray],
    workers: WorkerPool,
) -> list[tuple[Clip, Clip]]:
    """Return (training clip, test clip) pairs that are copies."""
    if not training or not test:
        return []
    pairs, means = [], (compute_mean_vectors(map(features, clips)) for clips in (training, test))
    for row, column, distance in _find_candidates(*means):
        original, copy = training[row], test[column]
        locations = [(clip.path, clip.start, clip.end) for clip in (original, copy)]
        has_videos = original.path and copy.path
        if workers.call(is_near_duplicate, *locations) if has_videos else distance < _IDENTICAL:
            pairs.append((original, copy))
    return pairs


def compute_mean_vectors(features: Iterable[np.ndarray]) -> np.ndarray:
    """Return one row for each clip's (points, width) array."""
    rows = (array.mean(0, np.float32) for array in features)
    return np.stack([row[:: -(-len(row) // _MAX_WIDTH)].copy() for row in rows])


def find_similar_rows(training: np.ndarray, test: np.ndarray) -> Iterator[tuple[int, bool]]:
    """Yield the index of each test row near a training row, and whether they are identical."""
    training, test = training.astype(np.float32), test.astype(np.float32)
    for _, index, distance in _find_candidates(training, test):
        if distance < _SIMILAR:
            yield index, distance < _IDENTICAL


def _find_candidates(training: np.ndarray, test: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield a training row, a test row, and their distance relative to the mean distance."""
    centre = training.mean(0)
    training, test = training - centre, test - centre
    squares = (training**2).sum(1)
    for first in range(0, len(test), _BLOCK_SIZE):
        block = test[first : first + _BLOCK_SIZE]
        squared = squares + (block**2).sum(1, keepdims=True) - 2 * block @ training.T
        distances = np.sqrt(squared.clip(0))
        ratios = distances / (distances.mean(1, keepdims=True) + 1e-9)
        for column, row_ratios in enumerate(ratios, first):
            for row in np.argsort(row_ratios)[:_MAX_CANDIDATES].tolist():
                if row_ratios[row] < _CANDIDATE or len(training) == 1:
                    yield row, column, float(row_ratios[row])


def is_near_duplicate(*clips: ClipLocation) -> bool:
    """Return whether two clips have the same duration and frames. Runs in a decoding worker."""
    first, second = (plan_spans(clip[0], _FRAME_COUNT, [clip[1:]])[0] for clip in clips)
    if isinstance(first, VideoDecodeError) or isinstance(second, VideoDecodeError):
        return False
    lengths = first.end - first.start, second.end - second.start
    if abs(lengths[0] - lengths[1]) > 0.02 * max(lengths) + 1 / min(first.rate, second.rate):
        return False
    a, b = (decode_views(plan, [_THUMBNAIL])[0][0].astype(int) for plan in (first, second))
    diffs = np.abs(a - b).reshape(_FRAME_COUNT, -1)
    # Another frame rate can put a neighbouring frame at a few of the points.
    is_similar = (diffs.mean(1) <= _MAX_MEAN_DIFF) & (diffs.max(1) <= _MAX_PIXEL_DIFF)
    return bool(is_similar.mean() >= 0.75)
