"""What a clip's sampled frames show about it, computed in the worker that decodes them.

A model can be confident about blank frames or noise, so its confidence is scaled by `structure`.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from capmill.video.plan import FramePlan
from capmill.video.sound import SoundView
from capmill.video.views import View, decode_views

_SIZE, _CELL = (160, 90), 10  # pixels; structure is measured on a grid of 16 by 9 cells
FINGERPRINT_FRAMES = 4
FINGERPRINT_SHAPE = (
    FINGERPRINT_FRAMES + 2,
    9,
    16,
)  # the frames in grey, then two planes of mean chroma
_DENSE_FRAME_COUNT = 16  # that must all agree before a clip is blank or static
# The score rises from 0 at the first value of each pair to 1 at the second.
_CONTRAST = 0.5, 2.5  # the cells' standard deviation, out of 255
_COHERENCE = 0.22, 0.38  # the correlation of neighbouring cells
# The largest ranges of a half-size cell, out of 255: within a frame, and over time.
_MAX_BLANK_RANGE, _MAX_STATIC_RANGE = 8, 4


@dataclass(frozen=True)
class FrameStatistics:
    structure: float  # from 0 for flat images or noise, to 1 for a real scene
    motion: float  # the mean absolute difference of consecutive sampled frames, from 0 to 1
    is_blank: bool
    is_static: bool
    fingerprint: str  # uint8 of FINGERPRINT_SHAPE, in base 64
    thumbnail: str | None  # WebP, in base 64


@dataclass(frozen=True)
class _SubsampledView(View):
    def get_frame_indices(self, plan: FramePlan) -> np.ndarray:
        step = -(-len(plan.frames) // FINGERPRINT_FRAMES)
        return super().get_frame_indices(plan)[step // 2 :: step]


@dataclass(frozen=True)
class _DenseView(View):
    """Without the outermost frames, which may belong to a neighbouring shot."""

    def get_frame_indices(self, plan: FramePlan) -> np.ndarray:
        indices = np.linspace(plan.first, plan.last, _DENSE_FRAME_COUNT + 2)[1:-1]
        return np.rint(indices).astype(int)[:, None]


def decode_with_statistics(
    plan: FramePlan, views: Sequence[View | SoundView], with_thumbnail: bool
) -> tuple[list[np.ndarray], list[str], FrameStatistics]:
    """Return the outputs of `decode_views`, and statistics from the same pass."""
    (*arrays, small), faults = decode_views(plan, [*views, _SubsampledView(_SIZE, None, "box")])
    frames = small[:, 0]
    cells = _average_cells(frames, _CELL)
    scores = compute_structure(cells)
    # Average the upper half, so that a fade from black does not lower the score.
    structure = float(np.sort(scores)[len(scores) // 2 :].mean())
    best = max(range(len(scores)), key=lambda n: (scores[n], -abs(n - len(scores) // 2)))
    thumbnail = _encode_thumbnail(Image.fromarray(frames[best]), plan) if with_thumbnail else None
    fine_cells = _average_cells(frames, _CELL // 2)
    is_blank, is_static = _classify_frames(fine_cells)
    if is_blank or is_static:  # a single frame is always static
        (dense,), _ = decode_views(plan, [_DenseView(_SIZE, None, "box")])
        dense_cells = _average_cells(dense[:, 0], _CELL // 2)
        is_blank, is_static = _classify_frames(np.concatenate([fine_cells, dense_cells]))
        fine_cells = fine_cells if len(fine_cells) > 1 else dense_cells[2::4]
    motion = float(np.abs(np.diff(fine_cells.astype(np.int16), axis=0)).mean()) / 255
    fingerprint = _compute_fingerprint(cells)
    return (
        arrays,
        faults,
        FrameStatistics(structure, motion, is_blank, is_static, fingerprint, thumbnail),
    )


def _compute_fingerprint(cells: np.ndarray) -> str:
    grey = np.resize(cells.mean(-1), (FINGERPRINT_FRAMES, *cells.shape[1:3]))
    red, green, blue = np.moveaxis(cells.mean(0), -1, 0)
    planes = np.stack([*grey, 127.5 + (red - green) / 2, 127.5 + (blue - green) / 2])
    return base64.b64encode(planes.round().astype(np.uint8).tobytes()).decode()


def _average_cells(frames: np.ndarray, side: int) -> np.ndarray:
    column = Image.fromarray(np.concatenate(frames)).reduce(side)
    return np.asarray(column).reshape(len(frames), -1, column.width, 3)


def _classify_frames(cells: np.ndarray) -> tuple[bool, bool]:
    """Whether each frame is one flat colour, and otherwise whether all frames are the same."""
    is_blank = bool(np.ptp(cells, axis=(1, 2)).max() <= _MAX_BLANK_RANGE)
    return is_blank, not is_blank and bool(np.ptp(cells, axis=0).max() <= _MAX_STATIC_RANGE)


def compute_structure(cells: np.ndarray) -> np.ndarray:
    """Score (frames, rows, columns, 3) from 0 to 1, by contrast and by neighbour correlation."""
    centred = cells - cells.mean((1, 2), keepdims=True)
    horizontal = (centred[:, :, 1:] * centred[:, :, :-1]).mean((1, 2, 3))
    vertical = (centred[:, 1:] * centred[:, :-1]).mean((1, 2, 3))
    variance = np.square(centred).mean((1, 2, 3))
    coherence = (horizontal + vertical) / 2 / np.maximum(variance, 1e-9)
    return np.interp(variance**0.5, _CONTRAST, (0, 1)) * np.interp(coherence, _COHERENCE, (0, 1))


def _encode_thumbnail(image: Image.Image, plan: FramePlan) -> str:
    """Restore the video's aspect ratio, without exceeding its size."""
    width, height = plan.upright_size
    scale = min(_SIZE[0] / width, _SIZE[1] / height, 1)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    encoded = io.BytesIO()
    image.resize(size, Image.Resampling.BOX).save(encoded, "WEBP", quality=50, method=1)
    return base64.b64encode(encoded.getvalue()).decode()
