"""The display size and orientation of a video's frames."""

import math
from dataclasses import dataclass, field

import av
import numpy as np
from av.container import InputContainer

from capmill.video.colour import is_hdr
from capmill.video.container import (
    decode_first_frame,
    list_video_streams,
    open_media,
    select_audio_stream,
    select_video_stream,
)

Size = tuple[int, int]
_ASPECT_TOLERANCE = 0.03  # relative; 1920x1088 matches 854x480


@dataclass
class Layout:
    size: Size  # of the first frame, with square pixels. Frames of the same shape are scaled to it.
    # Coded size to display size, for frames of another aspect ratio, as after rotating a phone.
    reshaped: dict[Size, Size] = field(default_factory=dict)
    flipped: bool = False  # top to bottom, before rotation
    rotation: int = 0  # degrees anticlockwise
    has_sound: bool = False
    fixes: set[str] = field(default_factory=set)  # see FramePlan; rewording one changes keys


class LayoutProbe:
    """Determines the layout from the first frame, and updates it in `inspect_frame`."""

    def __init__(self, path: str) -> None:
        with open_media(path) as container:
            stream = select_video_stream(container)
            frame = decode_first_frame(container, stream)
            self._aspect = stream.sample_aspect_ratio
            self._coded_aspect = stream.codec_context.sample_aspect_ratio
            self._sizes = {(frame.width, frame.height)}
            self.layout = Layout(
                size=_compute_display_size(frame, self._aspect),
                flipped=_is_mirrored(frame),
                rotation=round(frame.rotation) % 360,
                has_sound=bool(container.streams.audio),
                fixes=_find_track_fixes(container),
            )
            if self.layout.flipped:
                self.layout.fixes.add("mirror")
            self.inspect_frame(frame, stream)

    def inspect_frame(self, frame: av.VideoFrame, stream: av.VideoStream) -> None:
        if is_hdr(frame):
            self.layout.fixes.add("tone mapping")
        if (coded := (frame.width, frame.height)) in self._sizes:
            return
        self._sizes.add(coded)
        # The container's sample aspect ratio applies until the codec's changes.
        aspect = stream.codec_context.sample_aspect_ratio
        aspect = self._aspect if aspect == self._coded_aspect else aspect
        size, (width, height) = _compute_display_size(frame, aspect), self.layout.size
        if not math.isclose(size[0] / size[1], width / height, rel_tol=_ASPECT_TOLERANCE):
            self.layout.reshaped[coded] = size
            self.layout.fixes.add("shape")


def _compute_display_size(frame: av.VideoFrame, aspect: av.AVRational) -> Size:
    return max(1, round(frame.width * (aspect or 1))), frame.height


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """A display matrix that mirrors is a flip from top to bottom, and then `frame.rotation`."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a * d < b * c


def _find_track_fixes(container: InputContainer) -> set[str]:
    fixes = set()
    if select_video_stream(container) is not list_video_streams(container)[0]:
        fixes.add("video track")
    if container.streams.audio and select_audio_stream(container) is not container.streams.audio[0]:
        fixes.add("audio track")
    return fixes
