"""Larger inputs, made of real clips."""

import shutil
import struct
from collections.abc import Sequence
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av

RATE = 25


def join_videos(clips: Sequence[str], path: Path, size: tuple[int, int], most_frames: int) -> None:
    """Up to `most_frames` frames from each clip, in H.264."""
    with av.open(path, "w") as recording:
        stream = recording.add_stream("libx264", RATE, {"preset": "veryfast"})
        encoder = stream.codec_context
        (encoder.width, encoder.height), encoder.pix_fmt = size, "yuv420p"
        count = 0
        for clip in clips:
            with av.open(clip) as source:
                for frame in islice(source.decode(video=0), most_frames):
                    frame = frame.reformat(*size, "yuv420p")
                    frame.pts, frame.time_base, count = count, Fraction(1, RATE), count + 1
                    frame.pict_type = av.video.frame.PictureType.NONE  # the encoder chooses
                    recording.mux(stream.encode(frame))
        recording.mux(stream.encode(None))


def make_copies(clips: Sequence[str], directory: Path, count: int) -> None:
    """Of MP4 files. Each ends in a box of its own that decoders skip, so no cache knows two."""
    directory.mkdir()
    for number, clip in enumerate(islice(cycle(clips), count)):
        with Path(shutil.copyfile(clip, directory / f"{number:05}.mp4")).open("ab") as file:
            file.write(struct.pack(">I4sI", 12, b"free", number))


def repeat_video(source_path: Path, path: Path, seconds: float) -> None:
    """Loop the packets of a file from `join_videos` for `seconds`, without encoding them again."""
    with av.open(path, "w") as recording, av.open(source_path) as source:
        original = source.streams.video[0]
        stream, limit = recording.add_stream_from_template(original), seconds / original.time_base
        for offset in range(0, int(limit), original.duration):
            source.seek(0)
            for packet in source.demux(original):
                if packet.dts is not None and packet.dts + offset < limit:
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    packet.stream = stream
                    recording.mux(packet)
