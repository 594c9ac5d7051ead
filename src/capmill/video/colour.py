"""Converting decoded frames to standard dynamic range RGB, on which the backbones were trained.

The numbers that name matrices, transfers and primaries are ITU-T H.273's. The curves and
matrices are those of ITU-R BT.2100.
"""

from functools import cache

import av
import numpy as np
from av.video.reformatter import Colorspace
from PIL import Image, ImageFilter

_PQ, _HLG = 16, 18
_ICTCP = 14
_CONVERTED_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # libswscale supports no others
_WIDE_MATRICES = {10, 12, 13, _ICTCP}  # approximated by BT.2020's
_REFERENCE_WHITE = 203  # nits, from BT.2408
_KNEE = 0.75  # fraction of reference white above which highlights are compressed
_LUMA = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_TO_BT709 = {  # from other primaries than BT.2020's: BT.709's own, and Display P3
    1: np.eye(3),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]),
}
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_LMS_TO_ICTCP = {
    _PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    _HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG)


def get_fallback_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """A substitute for an unsupported colour matrix, as in the ffmpeg program, or None."""
    if frame.colorspace in _CONVERTED_MATRICES:
        return None
    return Colorspace.BT2020 if frame.colorspace in _WIDE_MATRICES else Colorspace.ITU601


def convert_to_rgb(frame: av.VideoFrame) -> Image.Image:
    matrix = get_fallback_matrix(frame)
    rgb = frame.to_ndarray(format="rgb24", src_colorspace=matrix, dst_colorspace=matrix, threads=1)
    image = Image.fromarray(rgb)
    if not is_hdr(frame):
        return image
    is_ictcp = frame.colorspace == _ICTCP
    return image.filter(_build_tone_table(frame.color_trc, frame.color_primaries, is_ictcp))


@cache
def _build_tone_table(transfer: int, primaries: int, is_ictcp: bool) -> ImageFilter.Color3DLUT:
    """A 3D lookup table that tone-maps HDR to BT.709."""
    steps = np.linspace(0, 1, 52)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1).reshape(-1, 3)
    linearise = _decode_pq if transfer == _PQ else _decode_hlg
    if is_ictcp:  # invert the fallback matrix
        luma = signal @ _LUMA
        coded = np.stack([luma, (signal[:, 2] - luma) / 1.8814, (signal[:, 0] - luma) / 1.4746], 1)
        lms = (coded @ np.linalg.inv(_LMS_TO_ICTCP[transfer]).T).clip(0, 1)
        light = (linearise(lms) @ np.linalg.inv(_RGB_TO_LMS).T).clip(0)
    else:
        light = linearise(signal)
    # HLG codes the scene's light, which a screen of 1,000 nits shows with a gamma of 1.2.
    # As in ffmpeg, that is applied to each channel and not to luminance.
    nits = 10_000 * light if transfer == _PQ else 1000 * light**1.2
    rgb = (nits / _REFERENCE_WHITE @ _TO_BT709.get(primaries, _BT2020_TO_BT709).T).clip(0)
    # All three channels are scaled equally, which preserves hue.
    peak = rgb.max(1, keepdims=True).clip(_KNEE)
    excess, headroom = peak - _KNEE, 1 - _KNEE
    rgb *= (_KNEE + headroom * excess / (excess + headroom)) / peak
    return ImageFilter.Color3DLUT(len(steps), (rgb ** (1 / 2.4)).astype(np.float32).ravel())


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)
