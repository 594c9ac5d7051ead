"""pyAudioAnalysis's short-term features, pooled over the second that starts at each point."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from io import BytesIO
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from capmill.storage.files import get_file_version
from capmill.video.container import (
    VideoDecodeError,
    decode_packets,
    open_container,
    read_packets,
    seek_near_byte,
    select_audio_stream,
    select_video_stream,
    translate_ffmpeg_errors,
)
from capmill.video.plan import MAX_FULL_AUDIO_SECONDS, FramePlan, plan_spans
from capmill.video.timeline import SeekPoint, read_time_range

RATE, WINDOW, HOP = 16_000, 800, 400
FEATURE_COUNT = 34
_MAX_SKEW_SECONDS = 10  # between audio and video packets that are adjacent in the file
_MAX_SILENCE_RANGE = 4  # peak to peak in int16: codec noise in digital silence


@dataclass(frozen=True)
class SoundView:
    rate: int = RATE
    window: int = WINDOW
    hop: int = HOP


def compute_sound_features(plan: FramePlan, faults: list[str]) -> np.ndarray:
    """(points, 69): 34 means, 34 standard deviations and a sound flag. All 0 for silence."""
    times = np.array(plan.times)
    if not plan.has_sound:
        return np.zeros((len(times), 2 * FEATURE_COUNT + 1), np.float32)
    if plan.end - plan.start <= MAX_FULL_AUDIO_SECONDS:
        return _pool_features(read_sound(plan, plan.start, plan.end, faults), times - plan.start)
    seconds = (read_sound(plan, time, time + 1, faults) for time in times)
    return np.concatenate([_pool_features(samples, np.zeros(1)) for samples in seconds])


@cache
def _import_feature_extraction() -> Callable[..., tuple[np.ndarray, list[str]]]:
    """pyAudioAnalysis rebuilds a constant table for each window, which takes half of its time."""
    from pyAudioAnalysis import ShortTermFeatures

    ShortTermFeatures.chroma_features_init = cache(ShortTermFeatures.chroma_features_init)
    return ShortTermFeatures.feature_extraction


def _pool_features(samples: np.ndarray, times: np.ndarray) -> np.ndarray:
    pooled = np.zeros((len(times), 2 * FEATURE_COUNT + 1), np.float32)
    if _is_silent(samples):
        return pooled
    # One call for all points, because each call normalises loudness.
    features, _ = _import_feature_extraction()(samples, RATE, WINDOW, HOP, deltas=False)
    for row, time in zip(pooled, times, strict=True):
        first = round(time * RATE / HOP)
        second = features[:, first : first + (RATE - WINDOW) // HOP + 1]
        # Silence is far outside the features' usual range, so it counts as no sound.
        if not _is_silent(samples[first * HOP : first * HOP + RATE]):
            row[:] = np.concatenate([second.mean(1), second.std(1), [1]])
    return pooled


def _is_silent(samples: np.ndarray) -> bool:
    return len(samples) < WINDOW or int(samples.max()) - int(samples.min()) <= _MAX_SILENCE_RANGE


def read_sound_block(
    path: str, start: float, seconds: float
) -> tuple[np.ndarray, float, float | None]:
    """The samples of `seconds` from `start`, their true start, and their end unless it is the video's."""
    (plan,) = plan_spans(path, 1, [(start, start + seconds)])
    if isinstance(plan, VideoDecodeError):
        raise plan
    if not plan.has_sound:
        return np.empty(0, np.int16), start, None
    is_last = plan.end > read_time_range(path)[1] - 1e-3
    return read_sound(plan, plan.start, plan.end, []), plan.start, None if is_last else plan.end


def read_sound(
    plan: FramePlan,
    start: float,
    end: float,
    faults: list[str],
    rate: int = RATE,
    channel_count: int = 1,
) -> np.ndarray:
    """Interleaved int16, from `start` on the file's clock to `end` or the end of the sound."""
    start, end, downmix = start - plan.offset, end - plan.offset, _Downmix(rate, channel_count)
    with translate_ffmpeg_errors(plan.path):
        if start > 2 and not plan.whole:
            container = _open_cached_container(plan.path, get_file_version(plan.path))
            return _read_samples(container, plan, start, end, faults, downmix).ravel()
        with open_container(plan.path) as container:
            return _read_samples(container, plan, start, end, faults, downmix).ravel()


@lru_cache(maxsize=2)  # opening reads the whole index, which is too much for each segment
def _open_cached_container(path: str, version: str) -> InputContainer:
    return open_container(path)


def _read_samples(
    container: InputContainer,
    plan: FramePlan,
    start: float,
    end: float,
    faults: list[str],
    downmix: "_Downmix",
) -> np.ndarray:
    """(samples, channels)"""
    rate = downmix.rate
    if (stream := select_audio_stream(container)) is None:
        return np.empty(0, np.int16)
    if stream.codec_context is None:
        raise VideoDecodeError("uses an audio codec that FFmpeg cannot decode")
    origin = _seek_before(container, plan, start)
    length, stop = round((end - start) * rate), origin + end - start + 0.1
    # Across a timestamp discontinuity, only the sample count gives the end.
    counts_samples = plan.spliced and not (plan.whole and start == 0)
    if plan.whole:
        packets = read_packets(container, stream, faults)
    else:
        packets = _read_packets_in_span(container, origin, stop, faults)
    chunks, offset, sample_count = [], None, 0
    for frame in decode_packets(_create_decoder(stream), packets, faults):
        time = origin if frame.pts is None else float(frame.pts * (stream.time_base or 0))
        if offset is None:
            if counts_samples and abs(time - origin) > _MAX_SKEW_SECONDS:
                continue  # from before the discontinuity
            offset = round((time - origin) * rate)
        if (time > stop and not counts_samples) or offset + sample_count > length + rate:
            break
        chunks.append(downmix(frame))
        sample_count += len(chunks[-1])
    chunks.append(downmix.flush_samples())
    offset = offset or 0
    offset *= abs(offset) >= WINDOW * rate / RATE  # a smaller one is the codec's delay
    padding = np.zeros((min(max(offset, 0), length), downmix.channel_count), np.int16)
    return np.concatenate([padding, np.concatenate(chunks)[max(-offset, 0) :]])[:length]


def _seek_before(container: InputContainer, plan: FramePlan, start: float) -> float:
    """Seeks to before `start`, in seconds from the first frame, and returns its timestamp."""
    video = select_video_stream(container)
    time_base = float(video.time_base or 0)
    origin = start + float((video.start_time or 0) * (video.time_base or 0))
    if plan.offset:  # the first frame that decodes may be later than the first packet
        origin = start + plan.offset + (container.start_time or 0) / av.time_base
    if start <= 2:
        return origin
    points = [SeekPoint(*point) for point in plan.entries] if plan.spliced else []
    if earlier := [point for point in points if point.microseconds <= start * 1e6 + 1]:
        seek_near_byte(container, earlier[-1].position)
        return earlier[-1].pts * time_base + start - earlier[-1].microseconds / 1e6
    container.seek(int((origin - 1) * av.time_base))
    return origin


def _read_packets_in_span(
    container: InputContainer, start: float, end: float, faults: list[str]
) -> Iterator[Any]:
    """Yields audio packets, and stops after `max_gap` consecutive video packets."""
    video, audio = select_video_stream(container), select_audio_stream(container)
    max_gap = (end - start + _MAX_SKEW_SECONDS) * float(video.guessed_rate or 60)
    gap = 0
    for packet in read_packets(container, [video, audio], faults):
        if packet.stream is not video:
            gap = 0
            yield packet
        elif packet.dts is None or packet.dts * packet.time_base >= start:
            gap += 1
            if gap > max_gap:
                return


def _create_decoder(stream: av.AudioStream) -> Any:
    """A new decoder, because seeking does not reset a decoder's noise generator."""
    with av.open(BytesIO(), "w", format="null") as container:
        return container.add_stream_from_template(stream, opaque=True).codec_context


class _Downmix:
    """Resamples frames to one rate and channel count. Their format may change midstream, as in broadcasts."""

    def __init__(self, rate: int, channel_count: int) -> None:
        self.rate, self.channel_count = rate, channel_count
        self.audio_format: tuple[str, str, int] | None = None
        self.resampler = self._create_resampler()
        self.interleaver: av.AudioResampler | None = None

    def __call__(self, frame: av.AudioFrame) -> np.ndarray:
        audio_format = frame.format.name, frame.layout.name, frame.rate
        if self.audio_format != audio_format:
            self.audio_format, self.interleaver = audio_format, None
            self.resampler = self._create_resampler()
            try:
                return self._concatenate_frames(self.resampler.resample(frame))
            except av.FFmpegError:  # FFmpeg downmixes only known channel layouts
                self.resampler = self._create_resampler()
                self.interleaver = av.AudioResampler("flt")
        if self.interleaver:
            (packed,) = self.interleaver.resample(frame)
            mean = packed.to_ndarray().reshape(1, packed.samples, -1).mean(2)
            frame = av.AudioFrame.from_ndarray(mean, "flt", "mono")
            frame.rate = packed.rate
        return self._concatenate_frames(self.resampler.resample(frame))

    def flush_samples(self) -> np.ndarray:
        return self._concatenate_frames(self.resampler.resample(None))

    def _create_resampler(self) -> av.AudioResampler:
        return av.AudioResampler("s16", "mono" if self.channel_count == 1 else "stereo", self.rate)

    def _concatenate_frames(self, frames: list[av.AudioFrame]) -> np.ndarray:
        samples = [np.empty(0, np.int16), *(frame.to_ndarray()[0] for frame in frames)]
        return np.concatenate(samples).reshape(-1, self.channel_count)
