"""Opening video files and frame directories, with decoding that tolerates corrupt packets."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import av
from av.container import InputContainer
from PIL import Image, ImageOps

from capmill.runtime.errors import CapmillError

VIDEO_EXTENSIONS = frozenset(
    """.264 .265 .3g2 .3gp .3gpp .asf .avi .dav .divx .dv .dvr-ms .f4v .flv .gif .h264 .h265 .hevc
    .ivf .m1v .m2t .m2ts .m2v .m4v .mj2 .mjpeg .mjpg .mkv .mod .mov .mp4 .mpe .mpeg .mpg .mpv .mts
    .mxf .nut .ogm .ogv .qt .rm .rmvb .tod .ts .vob .vro .webm .wmv .wtv .y4m""".split()
)
DIRECTORY_FRAME_RATE = 25  # frames per second, as ffmpeg assumes
_NUMBERED_IMAGE = re.compile(r"(?=.*\d).*\.(bmp|jpe?g|png|ppm|tiff?|webp)", re.IGNORECASE)
MAX_PIXELS = 8192 * 8192
# These are errors of the environment, not of the file's content.
_TRANSIENT_ERRNOS = {errno.EACCES, errno.ENOMEM, errno.EMFILE, errno.ESTALE, errno.ETIMEDOUT}
_TRANSIENT_ERRNOS |= {errno.ENOSPC, errno.EDQUOT}  # while encoding
# Previews, snapshots and deleted files that an operating system or a NAS maintains, in lower case.
_SYSTEM_DIRECTORIES = frozenset(
    {"@eadir", "@recycle", "@recently-snapshot", "@sharesnap", "@tmp", "#recycle", "#snapshot"}
    | {"~snapshot", "$recycle.bin", "recycler", "system volume information", "lost+found"}
    | {"__macosx", "network trash folder"}
)


class VideoDecodeError(CapmillError):
    """The file's content cannot be decoded as video."""


class DecodeHeartbeat:
    """A count of this process's reads, which distinguishes slow decoding from a hang."""

    steps = 0


@contextmanager
def translate_ffmpeg_errors(path: str) -> Iterator[None]:
    """Raises FFmpeg's errors as VideoDecodeError, or as OSError if they are transient."""
    try:
        yield
    except av.FFmpegError as error:
        if error.errno in _TRANSIENT_ERRNOS:
            raise OSError(error.errno, error.strerror, path) from None
        raise VideoDecodeError(f"cannot be read as video ({error.strerror})") from None


def open_container(path: str) -> InputContainer:
    # The prefix keeps a colon in the name from being read as a protocol, and the
    # whitelist keeps a playlist from reaching the network.
    return av.open(f"file:{os.path.abspath(path)}", options={"protocol_whitelist": "file"})


@contextmanager
def open_media(path: str) -> Iterator[InputContainer]:
    with translate_ffmpeg_errors(path), open_container(path) as container:
        yield container


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def select_video_stream(container: InputContainer) -> av.VideoStream:
    """The track that ffmpeg plays: a default one before any other, and then the largest."""
    streams = list_video_streams(container)
    if not streams or container.format.name == "tty":
        raise VideoDecodeError("has no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise VideoDecodeError("uses a video codec that FFmpeg cannot decode")
    stream = max(streams, key=lambda stream: (_is_default(stream), _count_pixels(stream)))
    decoder = stream.codec_context
    if _count_pixels(stream) > MAX_PIXELS:
        raise VideoDecodeError(f"is {decoder.width}x{decoder.height}; the limit is 8192x8192")
    if not decoder.is_open:
        decoder.thread_count = 1  # videos are decoded in parallel instead
    return stream


def _count_pixels(stream: av.VideoStream) -> int:
    return stream.codec_context.width * stream.codec_context.height


def get_codec_name(stream: av.VideoStream) -> str:
    """The format's name, such as av1, whichever library decodes it."""
    return stream.codec_context.codec.canonical_name


def select_audio_stream(container: InputContainer) -> av.AudioStream | None:
    """The first default track, or else the first track."""
    return max(container.streams.audio, key=_is_default, default=None)


def _is_default(stream: av.stream.Stream) -> bool:
    return bool(stream.disposition & av.stream.Disposition.default)


def seek_near_byte(container: InputContainer, position: int) -> None:
    """Seeks to 4 KiB before `position`, so that the demuxer has resynchronised when it arrives."""
    container.seek(max(0, position - 4096), unsupported_byte_offset=True)


def read_packets(container: InputContainer, streams: Any, faults: list[str]) -> Iterator[Any]:
    """The packets that hold data, up to the end of the file or of what can be parsed."""
    try:
        for packet in container.demux(streams):
            DecodeHeartbeat.steps += 1
            if packet.is_corrupt:
                faults.append("a packet is cut short")
            if packet.size:
                yield packet
    except av.InvalidDataError:
        faults.append("the end of the file cannot be parsed")


def decode_packets(decoder: Any, packets: Iterable[Any], faults: list[str]) -> Iterator[Any]:
    """Frames in display order. Like ffmpeg, this goes on after a packet that does not decode."""
    for packet in chain(packets, [None]):
        try:
            yield from decoder.decode(packet)
        except MemoryError:
            raise
        except av.FFmpegError:
            faults.append("some frames do not decode")


def decode_first_frame(container: InputContainer, stream: av.VideoStream) -> av.VideoFrame:
    for frame in decode_packets(stream, read_packets(container, stream, []), []):
        return frame
    raise VideoDecodeError("has no frame that decodes")


def check_readable(path: str) -> None:
    if os.path.isdir(path):
        read_image(list_frame_files(path)[0])
    else:
        with open_media(path) as container:
            decode_first_frame(container, select_video_stream(container))


def is_searched_directory(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_DIRECTORIES


def is_frame_directory(path: str | os.PathLike[str]) -> bool:
    """Whether `path` holds numbered images, and no video or searched subdirectory."""
    if not os.path.isdir(path):
        return False
    has_frames = False
    with os.scandir(path) as entries:
        for entry in entries:
            if not is_searched_directory(entry.name):  # hidden files are skipped too
                continue
            if entry.is_dir() or os.path.splitext(entry.name)[1].lower() in VIDEO_EXTENSIONS:
                return False
            has_frames = has_frames or bool(_NUMBERED_IMAGE.fullmatch(entry.name))
    return has_frames


def list_frame_files(directory: str) -> list[str]:
    """The numbered images, with 2.jpg before 10.jpg."""
    names = [name for name in os.listdir(directory) if not name.startswith(".")]
    names = sorted(filter(_NUMBERED_IMAGE.fullmatch, names))
    series = {re.sub(r"\d+", "#", os.path.splitext(name)[0]).lower(): name for name in names}
    if not series:
        raise VideoDecodeError("is a directory with no numbered pictures")
    if len(series) > 1:
        one, other, *_ = series.values()
        raise VideoDecodeError(f"holds more than one series of pictures, such as {one} and {other}")
    names.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
    return [os.path.join(directory, name) for name in names]


def read_image(path: str) -> Image.Image:
    """One file of a frame directory, upright and in RGB."""
    name = os.path.basename(path)
    DecodeHeartbeat.steps += 1
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise VideoDecodeError(f"holds {name}, which is over the limit of 8192x8192")
            if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
                return image.point(lambda value: value / 257).convert("RGB")
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        if getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
            raise
        raise VideoDecodeError(f"holds {name}, which cannot be read as a picture") from None
