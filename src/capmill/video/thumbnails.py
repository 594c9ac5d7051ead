"""Small, approximately decoded frames for shot detection.

The decoder skips deblocking and most non-reference frames, and no full-size frame becomes RGB.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from capmill.video.colour import get_fallback_matrix
from capmill.video.container import decode_packets, read_packets
from capmill.video.timeline import FrameClock

MAX_SKIP_SECONDS = 0.2  # one frame in each such interval is always decoded
_SCALED_SIZE = 64, 36


def make_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize(_SCALED_SIZE, Image.Resampling.BOX))


def downscale_thumbnails(frames: np.ndarray) -> np.ndarray:
    """Halve each side that cropping has left long, which reduces the fast scaler's aliasing."""
    count, height, width, _ = frames.shape
    x, y = (
        1 + (side > 0.6 * full) for side, full in zip((width, height), _SCALED_SIZE, strict=True)
    )
    column = np.concatenate(frames[:, : height // y * y, : width // x * x])
    return np.asarray(Image.fromarray(column).reduce((x, y))).reshape(count, height // y, -1, 3)


class ThumbnailReader:
    def __init__(self, stream: Any, threads: int, has_timestamps: bool) -> None:
        self.stream, self.clock = stream, FrameClock(stream)
        # In other formats, a frame is identified by the count of all preceding frames.
        self.may_skip = has_timestamps
        decoder = stream.codec_context
        # More frames in flight than cores, so that decoding goes on while the detector runs.
        decoder.thread_count, decoder.thread_type = min(3 * threads - 2, 16), "AUTO"
        decoder.options = {"skip_loop_filter": "all", "flags2": "+fast"}

    def read_thumbnails(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yields (approximate time, thumbnail) of each frame. `clock` records exact times."""
        scale, clock = VideoReformatter().reformat, self.clock
        for count, frame in enumerate(decode_packets(self.stream, self._read_packets(), [])):
            clock.add(frame)
            self.may_skip &= not frame.interlaced_frame  # a packet may hold one field only
            matrix = get_fallback_matrix(frame)
            thumbnail = scale(
                frame, *_SCALED_SIZE, "rgb24", matrix, matrix, "FAST_BILINEAR", threads=1
            )
            pts = frame.pts
            time = count * clock.frame_duration if pts is None else pts * clock.time_base
            yield time, thumbnail.to_ndarray()

    def _read_packets(self) -> Iterator[Any]:
        decoder, clock = self.stream.codec_context, self.clock
        for packet in read_packets(self.stream.container, self.stream, []):
            self.may_skip &= packet.pts is not None
            # The frame on screen at each multiple of MAX_SKIP_SECONDS is decoded.
            time_to_next = -((packet.pts or 0) * clock.time_base - 1e-3) % MAX_SKIP_SECONDS
            is_skippable = self.may_skip and time_to_next >= clock.frame_duration
            decoder.skip_frame = "NONREF" if is_skippable else "DEFAULT"
            yield packet
