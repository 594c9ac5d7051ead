"""Encoding a span of a video as an upright H.264 MP4 file, exact to the frame."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image, ImageOps

from capmill.settings.collection import EncodingSettings
from capmill.storage.files import write_atomically
from capmill.video.colour import get_fallback_matrix
from capmill.video.container import translate_ffmpeg_errors
from capmill.video.frames import read_decoded_frames, read_frames
from capmill.video.plan import FramePlan
from capmill.video.segments import plan_row
from capmill.video.sound import read_sound
from capmill.video.timeline import read_timeline

Size = tuple[int, int]
_TIME_BASE = Fraction(1, 120_000)  # exact for the usual frame rates, 30000/1001 included
_SOUND_RATE, _CHANNEL_COUNT = 48_000, 2
_BAR_SAMPLE_COUNT, _MAX_BAR_LEVEL = 5, 24
_BT709 = 1  # ITU-T H.273's number for the matrix


def encode_clip(
    path: str, span: tuple[float, float], target: Path, settings: EncodingSettings
) -> None:
    """`span` is in seconds on the file's clock, and `target` appears only when it is complete."""
    plan = replace(plan_row(path, _BAR_SAMPLE_COUNT, *span), decord=False)
    indices, boundaries = _select_frames(plan, settings.fps)
    times = np.rint((boundaries - boundaries[0]) / float(_TIME_BASE)).astype(int).tolist()
    durations = dict(zip(times, np.diff(times).tolist(), strict=False))
    frames = _read_output_frames(plan, indices, settings)
    first = next(frames)
    with (
        translate_ffmpeg_errors(path),
        write_atomically(target) as partial,
        av.open(f"file:{partial.absolute()}", "w", "mp4", {"movflags": "faststart"}) as output,
    ):
        video = _add_video_stream(output, first, settings.fps or plan.rate, settings.crf)
        sound_packets = (
            _encode_sound(output, plan, boundaries[0], boundaries[-1]) if plan.has_sound else []
        )
        output.mux(sound_packets)
        for frame, time in zip(chain([first], frames, [None]), times, strict=True):
            if frame:
                frame.pts, frame.time_base = time, _TIME_BASE
                frame.pict_type = av.video.frame.PictureType.NONE  # the encoder chooses
            for packet in video.encode(frame):
                packet.duration = durations[packet.pts]
                output.mux(packet)


def _select_frames(plan: FramePlan, fps: float | None) -> tuple[list[int], np.ndarray]:
    """The source index of each output frame, and the output frames' boundaries on its clock."""
    timeline = read_timeline(plan.path)
    edges = np.append(timeline.times[plan.first : plan.last + 2], timeline.duration)
    boundaries = edges[: plan.last - plan.first + 2] + timeline.offset
    # A frame of a slide show may begin long before the span, or end long after it.
    tolerance = 0.1
    if boundaries[0] < plan.start - tolerance:
        boundaries[0] = plan.start
    if boundaries[-1] > plan.end + tolerance:
        boundaries[-1] = plan.end
    if fps is None:
        return list(range(plan.first, plan.last + 1)), boundaries
    count = max(1, round((boundaries[-1] - boundaries[0]) * fps))
    resampled = boundaries[0] + np.arange(count + 1) / fps
    offsets = np.searchsorted(boundaries[:-1], resampled[:-1] + 1e-4, side="right") - 1
    return (plan.first + offsets).tolist(), resampled


def _read_output_frames(
    plan: FramePlan, indices: Sequence[int], settings: EncodingSettings
) -> Iterator[av.VideoFrame]:
    box = _find_picture_box(plan) if settings.crop_bars else None
    source_size = (box[2] - box[0], box[3] - box[1]) if box else plan.upright_size
    size, reformat = _compute_output_size(source_size, settings.size), VideoReformatter().reformat
    options: dict[str, Any] = {
        "interpolation": "BICUBIC",
        "dst_color_range": ColorRange.MPEG,
        "threads": 1,
    }
    needs_rgb = plan.rotation or plan.fixes or os.path.isdir(plan.path)
    if not (needs_rgb or box or isinstance(settings.size, tuple)):
        for frame in read_decoded_frames(plan, indices, []):
            if get_fallback_matrix(frame) or frame.format.is_rgb or frame.format.has_palette:
                break  # before the first frame is yielded, since a stream has one format
            yield reformat(frame, *size, "yuv420p", **options)
        else:
            return
    for image in read_frames(plan, indices, []):
        if image.size != plan.upright_size:  # the shape changed within the video
            image = ImageOps.pad(image, plan.upright_size)
        image = ImageOps.fit(image.crop(box), size, Image.Resampling.BICUBIC)
        frame = reformat(
            av.VideoFrame.from_image(image),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            **options,
        )
        frame.colorspace = _BT709
        yield frame


def _compute_output_size(source: Size, stated: int | Size | None) -> Size:
    """Both sides are even, as 4:2:0 chroma needs."""
    if isinstance(stated, tuple):
        return stated
    scale = min(stated / min(source), 1) if stated else 1
    width, height = (max(2, int(side * scale + 0.5) // 2 * 2) for side in source)
    return width, height


def _find_picture_box(plan: FramePlan) -> tuple[int, int, int, int] | None:
    """The box within the black bars on opposite sides, or None if there are no bars."""
    images = (
        ImageOps.pad(image, plan.upright_size) for image in read_frames(plan, plan.frames, [])
    )
    is_lit = np.max([np.asarray(image.convert("L")) for image in images], 0) > _MAX_BAR_LEVEL
    margins = []
    for has_picture in (is_lit.mean(0) > 0.02, is_lit.mean(1) > 0.02):
        # Bars come in pairs, which distinguishes them from a dark side of the picture.
        margins.append(int(min(has_picture.argmax(), has_picture[::-1].argmax())))
    (x, y), (width, height) = margins, plan.upright_size
    return (x, y, width - x, height - y) if x or y else None


def _add_video_stream(output: Any, first: av.VideoFrame, rate: float, crf: int) -> Any:
    options = {"preset": "veryfast", "crf": str(crf)}
    stream = output.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
    encoder = stream.codec_context
    encoder.width, encoder.height, encoder.pix_fmt = first.width, first.height, "yuv420p"
    encoder.time_base = stream.time_base = _TIME_BASE
    encoder.thread_count = 1  # clips are encoded in parallel instead
    encoder.colorspace, encoder.color_range = first.colorspace, ColorRange.MPEG
    encoder.color_primaries, encoder.color_trc = first.color_primaries, first.color_trc
    return stream


def _encode_sound(output: Any, plan: FramePlan, start: float, end: float) -> list[av.Packet]:
    samples = read_sound(plan, start, end, [], _SOUND_RATE, _CHANNEL_COUNT)
    if not len(samples):
        return []
    stream = output.add_stream("aac", _SOUND_RATE, {"aac_coder": "fast"}, layout="stereo")
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "stereo")
    frame.rate, frame.pts = _SOUND_RATE, 0
    return stream.encode(frame) + stream.encode(None)
