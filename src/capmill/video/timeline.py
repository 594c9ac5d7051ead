"""The display time of each frame of a video, and the data needed to seek to it exactly."""

import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import av
import numpy as np

from capmill.storage.files import get_file_version
from capmill.video import h264
from capmill.video.container import (
    DIRECTORY_FRAME_RATE,
    VideoDecodeError,
    decode_packets,
    get_codec_name,
    list_frame_files,
    open_media,
    read_image,
    read_packets,
    select_video_stream,
)
from capmill.video.layout import Layout, LayoutProbe

# In these, one packet is one frame and carries its display time. Anything else is decoded to
# learn its frames: AVI's timestamps are out of order, and MPEG streams have gaps and jumps.
_TIMESTAMPED_CONTAINERS = {"mov", "matroska"}
_TIMESTAMPED_CODECS = {"h264", "hevc", "vp9", "av1", "prores"}
_SIZE_BYTES = {"vp9": slice(10), "av1": slice(16), "prores": slice(16, 20)}  # of a keyframe
_MAX_GAP_SECONDS = 10.0  # a longer timestamp step in an MPEG stream is a splice
_MIN_SEEK_FRAMES = 500  # a shorter video is decoded from its start just as quickly
NO_TIMESTAMP = -(2**63)
MIN_OFFSET = 0.1  # seconds; a smaller offset between streams is codec delay, and is ignored


class SeekPoint(NamedTuple):
    """A keyframe at which decoding can start, with the data to verify a seek to it."""

    frame: int
    microseconds: int
    checksum: int
    pts: int
    dts: int
    position: int  # of its packet in the file
    size: int


@dataclass(frozen=True)
class Timeline:
    layout: Layout
    times: np.ndarray  # seconds from the first frame, in display order
    duration: float
    faults: Sequence[str] = ()
    # Where timestamps identify the frames:
    stamps: np.ndarray | None = None
    keyframes: np.ndarray = field(default_factory=partial(np.empty, 0))  # their timestamps
    plain_h264: bool = False
    # Where frames are known only by counting them:
    entries: np.ndarray | None = None  # a row for each SeekPoint; None if the video is short
    checksums: np.ndarray = field(default_factory=partial(np.empty, 0))
    spliced: bool = False
    # In a directory of images:
    files: Sequence[str] = ()
    offset: float = 0.0  # seconds from the start of the file to the first frame

    def find_seek_points(self, frames: Sequence[int]) -> list[list[int]]:
        """The last entry at or before each of these frames, each once and in order."""
        if self.entries is None:
            return []
        rows = np.unique(np.searchsorted(self.entries[:, 0], frames, side="right") - 1)
        return self.entries[rows[rows >= 0]].tolist()


def read_timeline(path: str) -> Timeline:
    return read_packet_timeline(path) or _build_decoded_timeline(path, get_file_version(path))


def read_packet_timeline(path: str) -> Timeline | None:
    """The timeline, or None if it requires decoding the video."""
    read = _read_directory_timeline if os.path.isdir(path) else _build_packet_timeline
    return read(path, get_file_version(path))


def read_time_range(path: str) -> tuple[float, float]:
    """The start of the first frame and the end of the last, in seconds on the file's clock."""
    timeline = read_timeline(path)
    return timeline.offset, timeline.offset + timeline.duration


def _compute_offset(stream: Any, first_pts: int) -> float:
    """Seconds from the container's start time, which players show as 0, to `first_pts`."""
    container = stream.container
    # AVI stores no timestamps, so its first pts reflects only the decoder's reordering delay.
    if first_pts == NO_TIMESTAMP or container.start_time is None or container.format.name == "avi":
        return 0.0
    offset = float(first_pts * (stream.time_base or 0)) - container.start_time / av.time_base
    return offset if offset >= MIN_OFFSET else 0.0


def _find_sound_fixes(stream: Any, offset: float) -> set[str]:
    """Audio aligned to the first frame differs from audio aligned to the first video packet."""
    is_shifted = offset - _compute_offset(stream, stream.start_time or 0) >= MIN_OFFSET
    return {"sound offset"} if is_shifted and stream.container.streams.audio else set()


def compute_frame_checksum(frame: av.VideoFrame) -> int:
    """Of every fourth row of the first plane: enough to tell a frame from its neighbours."""
    plane: Any = frame.planes[0]
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
    return zlib.crc32(rows[::4, : plane.width].tobytes())


@lru_cache(maxsize=4)  # requests alternate between a few recordings
def _read_directory_timeline(path: str, version: str) -> Timeline:
    files = list_frame_files(path)
    times = np.arange(len(files) + 1) / DIRECTORY_FRAME_RATE
    return Timeline(Layout(read_image(files[0]).size), times[:-1], float(times[-1]), files=files)


@lru_cache(maxsize=4)
def _build_packet_timeline(path: str, version: str) -> Timeline | None:
    faults: list[str] = []
    with open_media(path) as container:
        stream = select_video_stream(container)
        format_name, codec = container.format.name.split(",")[0], get_codec_name(stream)
        if format_name not in _TIMESTAMPED_CONTAINERS or codec not in _TIMESTAMPED_CODECS:
            return None
        is_plain, probe = h264.has_plain_header(stream), LayoutProbe(path)
        timestamps, keyframes, headers = array("q"), array("q"), set()
        last = NO_TIMESTAMP, 0  # the timestamp and length of the last frame shown
        for packet in read_packets(container, stream, faults):
            if packet.pts is None or not (keyframes or packet.is_keyframe):
                return None
            is_plain = is_plain and h264.is_plain_packet(packet)
            if packet.is_keyframe:
                # Size and colours change only with a header, so few keyframes need decoding.
                header = _read_keyframe_header(packet, codec)
                if keyframes and (header is None or header not in headers):
                    is_plain = is_plain and not packet.has_sidedata("new_extradata")
                    for frame in decode_packets(stream, [packet], []):
                        probe.inspect_frame(frame, stream)
                    stream.codec_context.flush_buffers()
                headers.add(header)
                keyframes.append(packet.pts)
            if not packet.is_discard:
                timestamps.append(packet.pts)
                last = max(last, (packet.pts, packet.duration or 0))
        stamps = np.sort(timestamps)
        if not timestamps or not np.diff(stamps).all():
            return None
        time_base = float(stream.time_base or 0)
        times = (stamps - stamps[0]) * time_base
        duration = float(times[-1] + (last[1] * time_base or _get_frame_duration(stream)))
        if stamps[0] * time_base + duration < 0.9 * _get_header_end_time(stream) - 0.5:
            faults.append("the file ends early")
        offset = _compute_offset(stream, int(stamps[0]))
        probe.layout.fixes |= _find_sound_fixes(stream, offset)
    faults, key_pts, is_plain = sorted(set(faults)), np.sort(keyframes), is_plain and not faults
    return Timeline(probe.layout, times, duration, faults, stamps, key_pts, is_plain, offset=offset)


def _read_keyframe_header(packet: Any, codec: str) -> bytes | None:
    """The bytes in which a keyframe states its size, or None where only decoding can tell."""
    if packet.has_sidedata("new_extradata"):
        return None
    if codec in _SIZE_BYTES:
        return bytes(memoryview(packet)[_SIZE_BYTES[codec]])
    return h264.read_sequence_headers(packet, codec)


class FrameClock:
    """Computes display times from decoded frames, which `add` receives in display order."""

    def __init__(self, stream: Any) -> None:
        self.format, self.time_base = stream.container.format.name, float(stream.time_base or 0)
        self.stream, self.frame_duration = stream, _get_frame_duration(stream)
        self.offset = 0.0  # see Timeline; set by the first frame
        self.stamps, self.last_length = array("q"), 0
        self.spliced = self.holds_last_frame = False  # set by `get_boundaries`

    def add(self, frame: av.VideoFrame) -> None:
        self.stamps.append(NO_TIMESTAMP if frame.pts is None else frame.pts)
        self.last_length = frame.duration or 0
        if len(self.stamps) == 1:
            self.offset = _compute_offset(self.stream, self.stamps[0])

    def get_boundaries(self) -> np.ndarray:
        """When each frame starts, and then when the last one ends."""
        if not self.stamps:
            raise VideoDecodeError("has no frame that decodes")
        if NO_TIMESTAMP in self.stamps:
            steps = np.full(len(self.stamps) - 1, self.frame_duration)
        elif self.format in ("mpeg", "mpegts"):
            steps = np.diff(self.stamps) * self.time_base
            self.spliced = bool(((steps < -1) | (steps > _MAX_GAP_SECONDS)).any())
            steps[(steps <= 0) | (steps > _MAX_GAP_SECONDS)] = self.frame_duration
        else:
            steps = np.diff(np.sort(self.stamps)) * self.time_base
        times = np.concatenate([[0.0], np.cumsum(steps)])
        typical = (float(np.median(steps)) if len(steps) else 0) or self.frame_duration
        # Most formats state a frame's length only roughly, or fill in a default that is too short.
        last_duration = self.last_length * self.time_base
        is_short = self.format == "gif" and 0 < last_duration < 0.6 * typical
        self.holds_last_frame = last_duration > 1.6 * typical or is_short
        return np.append(times, times[-1] + (last_duration if self.holds_last_frame else typical))


@lru_cache(maxsize=4)
def _build_decoded_timeline(path: str, version: str) -> Timeline:
    faults: list[str] = []
    probe, checksums, rows = LayoutProbe(path), array("I"), array("q")
    with open_media(path) as container:
        stream = select_video_stream(container)
        stream.codec_context.copy_opaque = True
        clock = FrameClock(stream)
        packets = _label_packets(read_packets(container, stream, faults))
        for index, frame in enumerate(decode_packets(stream, packets, faults)):
            probe.inspect_frame(frame, stream)
            clock.add(frame)
            checksums.append(compute_frame_checksum(frame))
            if frame.key_frame and frame.opaque:
                rows.extend(SeekPoint(index, 0, checksums[-1], clock.stamps[-1], *frame.opaque))
        boundaries = clock.get_boundaries()
        probe.layout.fixes |= _find_sound_fixes(stream, clock.offset)
        header_end = stream.frames * clock.time_base
        if container.format.name == "avi" and boundaries[-2] < 0.9 * header_end - 0.5:
            faults.append("the file ends early")
    if clock.holds_last_frame and (len(checksums) > 1 or probe.layout.has_sound):
        probe.layout.fixes.add("last frame")
    entries = np.array(rows, np.int64).reshape(-1, len(SeekPoint._fields))
    entries[:, 1] = boundaries[entries[:, 0]] * 1e6
    is_seekable = clock.spliced or len(checksums) > _MIN_SEEK_FRAMES
    return Timeline(
        probe.layout,
        boundaries[:-1],
        float(boundaries[-1]),
        sorted(set(faults)),
        entries=np.asfortranarray(entries) if is_seekable else None,  # plans search column 0
        checksums=np.array(checksums),
        spliced=clock.spliced,
        offset=clock.offset,
    )


def _label_packets(packets: Iterable[Any]) -> Iterator[Any]:
    """Sets `opaque` on keyframe packets, which the decoder copies to their frames."""
    for packet in packets:
        if packet.is_keyframe and packet.pos is not None:
            packet.opaque = (packet.dts or packet.pts or 0, packet.pos, packet.size)
        yield packet


def _get_frame_duration(stream: Any) -> float:
    return 1 / float(stream.guessed_rate or stream.average_rate or 25)


def _get_header_end_time(stream: Any) -> float:
    """The time at which the header says that the video ends, or 0."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    try:
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "").split(":"))
    except ValueError:
        return 0.0
    return hours * 3600 + minutes * 60 + seconds
