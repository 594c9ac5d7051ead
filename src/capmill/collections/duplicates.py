"""Finding the clips that repeat an earlier clip, re-encoded copies included.

A k-d tree over coarse fingerprints gives each clip a few candidates, so not all pairs are compared.
"""

import base64
from collections.abc import Iterable

import numpy as np

from capmill.collections.rows import JournalRecord
from capmill.video.frame_statistics import FINGERPRINT_FRAMES, FINGERPRINT_SHAPE

_CANDIDATE_COUNT, _BATCH_SIZE = 8, 4096
_MAX_COARSE_DISTANCE = 32  # between two points of the tree
# The limits on a difference of two fingerprints are a constant, out of 255, plus a fraction of the
# clip's own change between frames, because a copy at another frame rate has other frames.
_RMS_LIMIT, _PEAK_LIMIT, _CHROMA_LIMIT = (1.5, 0.2), (8, 0.85), (2.5, 0.02)
_DURATION_LIMIT = 0.3, 0.03  # seconds, plus a fraction of the duration


def find_duplicates(records: Iterable[JournalRecord]) -> dict[str, str]:
    """Map the id of each repeated clip to the id of the first clip with that content."""
    first_indices: dict[tuple[bytes, float], int] = {}
    ids, indices = [], []
    for record in records:
        if record.fingerprint and record.caption.clip_id and "blank" not in record.caption.flags:
            key = base64.b64decode(record.fingerprint), record.caption.duration
            indices.append(first_indices.setdefault(key, len(first_indices)))
            ids.append(record.caption.clip_id)
    if not ids:
        return {}
    contents, durations = zip(*first_indices, strict=True)
    cells = np.frombuffer(b"".join(contents), np.uint8).reshape(-1, *FINGERPRINT_SHAPE)
    originals, first_ids = _find_originals(cells, np.array(durations))[indices], dict[int, str]()
    pairs = (
        (name, first_ids.setdefault(index, name))
        for name, index in zip(ids, originals.tolist(), strict=True)
    )
    return {name: original for name, original in pairs if name != original}


def _find_originals(cells: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """For each clip, the index of the first clip that it repeats, or else its own."""
    from scipy.spatial import KDTree

    blocks = (
        cells[:, :FINGERPRINT_FRAMES]
        .reshape(len(cells), -1, 3, 3, 4, 4)
        .mean((1, 3, 5), np.float32)
        .reshape(len(cells), -1)
    )
    points = np.column_stack(
        [blocks - blocks.mean(1, keepdims=True), blocks.mean(1), 20 * np.log(durations + 5)]
    )
    tree, originals = KDTree(points), np.arange(len(cells))
    for start in range(0, len(cells), _BATCH_SIZE):
        batch = points[start : start + _BATCH_SIZE]
        # `eps` bounds the search among many similar clips, as from a fixed camera.
        _, candidates = tree.query(
            batch, _CANDIDATE_COUNT, eps=1, distance_upper_bound=_MAX_COARSE_DISTANCE
        )
        rows, columns = np.nonzero(candidates < start + np.arange(len(batch))[:, None])
        later, earlier = start + rows, candidates[rows, columns]
        is_copy = _compare_clips(cells[later], cells[earlier], durations[later], durations[earlier])
        np.minimum.at(originals, later[is_copy], earlier[is_copy])
    while not np.array_equal(originals, originals[originals]):
        originals = originals[originals]
    return originals


def _compare_clips(
    first: np.ndarray, second: np.ndarray, first_durations: np.ndarray, second_durations: np.ndarray
) -> np.ndarray:
    axes, cells = (1, 2, 3), first.astype(np.float32)
    difference, chroma = np.split(cells - second, [FINGERPRINT_FRAMES], 1)
    change = np.diff(cells[:, :FINGERPRINT_FRAMES], axis=1)
    difference -= difference.mean(axes, keepdims=True)
    rms, change_rms, chroma_rms = (
        np.sqrt(np.square(v).mean(axes)) for v in (difference, change, chroma)
    )
    peak, change_peak = (np.abs(values).max(axes) for values in (difference, change))
    return (
        (rms <= _RMS_LIMIT[0] + _RMS_LIMIT[1] * change_rms)
        & (chroma_rms <= _CHROMA_LIMIT[0] + _CHROMA_LIMIT[1] * change_rms)
        & (peak <= _PEAK_LIMIT[0] + _PEAK_LIMIT[1] * change_peak)
        & (
            abs(first_durations - second_durations)
            <= _DURATION_LIMIT[0] + _DURATION_LIMIT[1] * first_durations
        )
    )
