"""CLIPScore and RefCLIPScore (Hessel et al., 2021), over a clip's frames and on SigLIP's vectors."""

from collections.abc import Sequence

import numpy as np

from capmill.evaluation.significance import MetricSet

BACKBONE, POINTS = "siglip", 8
# The paper's weight, 2.5, scales CLIP's cosines to about 0..1. SigLIP's are half as large.
WEIGHT = 5.0

# A clip's statistics are its two scores, and a 1 that counts it.
MEANING = MetricSet(
    ("SigLIP-S", "RefSigLIP-S"),
    lambda sums: 100 * sums[..., :2] / sums[..., 2:],
    (100 * WEIGHT, 200),
)


def normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale to unit L2 norm along the last axis."""
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def compute_clip_vector(frames: np.ndarray) -> np.ndarray:
    """(width,) from (points, width)."""
    return normalise_vectors(normalise_vectors(frames).mean(0))


def compute_meaning_statistics(
    caption: np.ndarray | None, clip: np.ndarray, references: np.ndarray
) -> Sequence[float]:
    """From vectors (width,), (width,) and (references, width). None is a caption with no word."""
    if caption is None:
        return 0.0, 0.0, 1.0
    caption = normalise_vectors(caption)
    clip_score = WEIGHT * max(float(normalise_vectors(clip) @ caption), 0)
    text_score = max(float((normalise_vectors(references) @ caption).max()), 0)
    harmonic_mean = 2 * clip_score * text_score / (clip_score + text_score) if clip_score else 0.0
    return clip_score, harmonic_mean, 1.0
