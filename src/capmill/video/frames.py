"""Reading frames by index: with decord where it is exact, and with PyAV otherwise."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import chain
from typing import Any

import av
import numpy as np
from PIL import Image

from capmill.storage.files import get_file_version
from capmill.video.colour import convert_to_rgb
from capmill.video.container import (
    DecodeHeartbeat,
    VideoDecodeError,
    decode_packets,
    get_codec_name,
    open_container,
    read_image,
    read_packets,
    seek_near_byte,
    select_video_stream,
    translate_ffmpeg_errors,
)
from capmill.video.plan import FramePlan
from capmill.video.timeline import (
    SeekPoint,
    compute_frame_checksum,
    read_packet_timeline,
    read_timeline,
)

_BATCH_BYTES = 128 << 20
_BYTE_SEEK_FORMATS = {"mpeg", "mpegts", "h264", "hevc", "m4v", "mpegvideo", "mjpeg", "jpeg_pipe"}


def read_frames(
    plan: FramePlan, indices: Sequence[int], faults: list[str]
) -> Iterator[Image.Image]:
    """Yields the frames at the ascending `indices`, upright and at display size."""
    if os.path.isdir(plan.path):
        files = read_timeline(plan.path).files
        yield from (read_image(files[index]) for index in indices)
        return
    reshaped = {tuple(sizes[:2]): sizes[2:] for sizes in plan.reshaped}
    reader = _read_with_decord if can_use_decord(plan) else _read_with_pyav
    for image in reader(plan, indices, faults):
        width, height = reshaped.get(image.size, plan.size)
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        if plan.flipped:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        yield image.rotate(plan.rotation, expand=True) if plan.rotation else image


def can_use_decord(plan: FramePlan) -> bool:
    return plan.decord and find_spec("decord") is not None


def _read_with_decord(
    plan: FramePlan, indices: Sequence[int], faults: list[str]
) -> Iterator[Image.Image]:
    import decord

    batch_size = max(1, _BATCH_BYTES // (3 * plan.size[0] * plan.size[1]))
    for start in range(0, len(indices), batch_size):
        try:
            # One reader for each batch, because an idle reader keeps decoding ahead.
            reader = decord.VideoReader(os.path.abspath(plan.path), num_threads=1, fault_tol=0)
            batch = reader.get_batch(list(indices[start : start + batch_size])).asnumpy()
            del reader
        except (decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError):
            yield from _read_with_pyav(plan, indices[start:], faults)
            return
        DecodeHeartbeat.steps += 1
        yield from map(Image.fromarray, batch)


def _read_with_pyav(
    plan: FramePlan, indices: Sequence[int], faults: list[str]
) -> Iterator[Image.Image]:
    with translate_ffmpeg_errors(plan.path):
        yield from map(convert_to_rgb, read_decoded_frames(plan, indices, faults))


def read_decoded_frames(
    plan: FramePlan, indices: Sequence[int], faults: list[str]
) -> Iterator[av.VideoFrame]:
    """The frames of a video file as they are coded, without rotation or colour conversion."""
    substitute_count = 0
    with translate_ffmpeg_errors(plan.path):
        cursor = _open_cursor(plan.path, get_file_version(plan.path))
        cursor.faults.clear()
        try:
            for index in indices:
                frame, is_exact = cursor.read_frame(plan, index)
                substitute_count += not is_exact
                yield frame
        except Exception:
            _open_cursor.cache_clear()  # the cursor's position is undefined after an error
            raise
    faults += cursor.faults
    if substitute_count > len(indices) / 2:
        raise VideoDecodeError("is damaged: most of its frames do not decode")
    if substitute_count:
        faults.append("the nearest frames stand in for some that do not decode")


class _Cursor(ABC):
    """Decodes forward through a video, and seeks to a keyframe where that saves decoding.

    Each seek is verified. After a failed one, the file is only read sequentially.
    """

    def __init__(self, path: str) -> None:
        self.path, self.may_seek = path, True
        self.faults: list[str] = []
        self._rewind()

    def _rewind(self) -> None:
        self.container = open_container(self.path)
        self.stream = select_video_stream(self.container)
        self._decode(read_packets(self.container, self.stream, self.faults))
        self.last_index, self.needs_check = -1, False

    def _decode(self, packets: Iterator[Any]) -> None:
        self.frames = decode_packets(self.stream, packets, self.faults)
        self.current: Any = None
        self.position = -np.inf  # of the current frame, in the subclass's unit

    def read_frame(self, plan: FramePlan, index: int) -> tuple[Any, bool]:
        """The frame at `index` or the next decodable one, and whether it is the former."""
        target, is_backward = self._get_target_position(index), index < self.last_index
        keyframe = self._find_keyframe(plan, target) if self.may_seek else None
        if keyframe is not None and (is_backward or keyframe > self.position):
            self.needs_check = True
            if not self._seek_keyframe(plan, keyframe):
                return self._read_sequentially(plan, index)
        elif is_backward:
            self._rewind()
        self.last_index = index
        while self.position < target and (frame := next(self.frames, None)) is not None:
            self.current, self.position = frame, self._get_frame_position(frame)
        if self.needs_check and not self._has_reached(plan, target):
            return self._read_sequentially(plan, index)
        if self.current is None:
            raise VideoDecodeError("has no frame that decodes")
        return self.current, self.position == target

    def _read_sequentially(self, plan: FramePlan, index: int) -> tuple[Any, bool]:
        self.may_seek = False
        self._rewind()
        return self.read_frame(plan, index)

    def _has_reached(self, plan: FramePlan, target: int) -> bool:
        return self.position == target

    @abstractmethod
    def _get_target_position(self, index: int) -> int:
        """The position of the frame with this index."""

    @abstractmethod
    def _get_frame_position(self, frame: av.VideoFrame) -> float:
        """The position of the frame that follows the current one."""

    @abstractmethod
    def _find_keyframe(self, plan: FramePlan, target: int) -> int | None:
        """The position of the last keyframe up to the target; None for the start of the file."""

    @abstractmethod
    def _seek_keyframe(self, plan: FramePlan, keyframe: int) -> bool:
        """Seeks to `keyframe`, and returns whether that succeeded."""


class _TimestampCursor(_Cursor):
    """Positions are timestamps. Non-reference frames before the target are not decoded.

    That applies only to H.264: in HEVC, a higher temporal layer may refer to such a frame.
    """

    def __init__(self, path: str, stamps: np.ndarray, keyframes: np.ndarray) -> None:
        super().__init__(path)
        self.stamps, self.keyframes = stamps, keyframes

    def _decode(self, packets: Iterator[Any]) -> None:
        may_skip = self.may_seek and get_codec_name(self.stream) == "h264"
        super()._decode(self._skip_unreferenced_frames(packets) if may_skip else packets)

    def _skip_unreferenced_frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in packets:
            is_early = packet.pts < self.stamps[self.last_index]
            self.needs_check |= bool(is_early)
            self.stream.codec_context.skip_frame = "NONREF" if is_early else "DEFAULT"
            yield packet

    def _get_target_position(self, index: int) -> int:
        return int(self.stamps[index])

    def _get_frame_position(self, frame: av.VideoFrame) -> float:
        return self.position if frame.pts is None else frame.pts

    def _find_keyframe(self, plan: FramePlan, target: int) -> int | None:
        index = np.searchsorted(self.keyframes, target, side="right") - 1
        return int(self.keyframes[index]) if index > 0 else None

    def _seek_keyframe(self, plan: FramePlan, keyframe: int) -> bool:
        try:
            self.container.seek(keyframe, stream=self.stream)
        except av.FFmpegError:
            return False
        self._decode(read_packets(self.container, self.stream, self.faults))
        return True


class _IndexCursor(_Cursor):
    """Positions are frame indices. The plan lists the keyframes, so no worker rescans the file."""

    def _get_target_position(self, index: int) -> int:
        return index

    def _get_frame_position(self, frame: av.VideoFrame) -> float:
        return max(self.position + 1, 0)

    def _find_keyframe(self, plan: FramePlan, target: int) -> int | None:
        return max((index for index, *_ in plan.entries if 0 < index <= target), default=None)

    def _seek_keyframe(self, plan: FramePlan, keyframe: int) -> bool:
        point = next(SeekPoint(*point) for point in plan.entries if point[0] == keyframe)
        if self.current is None:
            next(self.frames, None)  # some headers come only with the first frame
        try:
            if self.container.format.name in _BYTE_SEEK_FORMATS:
                seek_near_byte(self.container, point.position)
            else:
                self.container.seek(point.dts, stream=self.stream)
        except av.FFmpegError:
            return False
        packets = read_packets(self.container, self.stream, self.faults)
        fault_count = len(self.faults)
        for packet in packets:
            if (packet.pos, packet.size) == (point.position, point.size):
                self._decode(chain([packet], packets))
                # In an open GOP, frames that refer to the previous GOP are output first.
                self.current = next((f for f in self.frames if f.key_frame), None)
                self.position = keyframe
                del self.faults[fault_count:]  # caused by the seek, not by corruption
                frame = self.current
                return frame is not None and compute_frame_checksum(frame) == point.checksum
            if (packet.pos or 0) > point.position:
                break
        return False

    def _has_reached(self, plan: FramePlan, target: int) -> bool:
        expected = dict(zip(plan.frames, plan.checksums, strict=False)).get(target)
        if self.position != target:
            return False
        return expected is None or expected == compute_frame_checksum(self.current)


@lru_cache(maxsize=2)  # so that consecutive segments of a recording share a decoder
def _open_cursor(path: str, version: str) -> _Cursor:
    timeline = read_packet_timeline(path)
    if timeline is None or timeline.stamps is None:
        return _IndexCursor(path)
    return _TimestampCursor(path, timeline.stamps, timeline.keyframes)
