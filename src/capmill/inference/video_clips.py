"""From video files to clips, and from their predictions to journal records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from capmill.collections.rows import (
    Alternative,
    Caption,
    CaptionOptions,
    JournalRecord,
    SpokenWord,
    join_words,
)
from capmill.collections.videos import VideoFile, get_video_version
from capmill.datasets.corpus import Clip
from capmill.datasets.spans import Span, format_clip_id, round_span
from capmill.inference.loader import ClipLoader, LoadedClip
from capmill.inference.pipeline import Prediction
from capmill.inference.record_details import add_statistics
from capmill.inference.speech import Transcriber
from capmill.runtime.progress import Progress
from capmill.video.container import VideoDecodeError
from capmill.video.segments import plan_shot_segments, plan_window_segments
from capmill.video.workers import WorkerError


@dataclass(slots=True)
class VideoClip(Clip):
    """The clip with this `index` among the `count` clips of a file."""

    version: str | None = None
    index: int = 0
    count: int = 1
    stable_span: Span | None = None
    words: Sequence[SpokenWord] = ()


def split_videos(
    videos: Sequence[VideoFile],
    options: CaptionOptions,
    loader: ClipLoader,
    progress: Progress,
    transcriber: Transcriber | None = None,
) -> Iterator[LoadedClip[VideoClip]]:
    clip_count = 0
    for video_count, video in enumerate(videos, 1):
        items = _split_video(video, options, loader)
        clip_count += len(items)
        progress.total = clip_count * len(videos) // video_count  # extrapolated
        for item in items:
            if transcriber and not item.error:
                _add_speech(item, video, transcriber)
            yield item


def _split_video(
    video: VideoFile, options: CaptionOptions, loader: ClipLoader
) -> list[LoadedClip[VideoClip]]:
    whole = VideoClip(video.name, None, [], video.path, category=options.category)
    whole.version, whole.index, whole.count = video.version, video.done_count, video.done_count + 1
    if video.version is None:
        return [LoadedClip(whole, error=FileNotFoundError(video.error_message))]
    if not options.is_segmented:
        return [LoadedClip(whole)]
    call, arguments = (
        loader.workers.call_with_retry,
        (video.path, loader.point_counts, video.done_seconds),
    )
    try:
        if options.shots:
            segments = call(
                plan_shot_segments, *arguments, options.get_min_shot(), loader.extractor.threads
            )
        else:
            segments = call(plan_window_segments, *arguments, options.every)
    except (VideoDecodeError, WorkerError) as error:
        return [LoadedClip(whole, error=error)]
    items, count = [], video.done_count + len(segments)
    for index, (plans, stable_span) in enumerate(segments, video.done_count):
        start, end = span = round_span(plans[0].start, plans[0].end)
        clip = replace(whole, id=format_clip_id(video.name, span), start=start, end=end)
        clip.index, clip.count = index, count
        clip.stable_span = stable_span and round_span(*stable_span)
        items.append(LoadedClip(clip, plans))
    return items


def _add_speech(item: LoadedClip[VideoClip], video: VideoFile, transcriber: Transcriber) -> None:
    try:
        item.clip.words = transcriber.get_words(
            video, item.clip.start or 0, item.clip.end or math.inf
        )
    except (VideoDecodeError, WorkerError) as error:
        item.faults.add(f"there is no transcript, because it {error}")
        item.error = error if isinstance(error, WorkerError) else None  # which is retried
    if transcriber.options.speech_context:
        item.transcript = join_words(item.clip.words)


def to_journal_record(prediction: Prediction[VideoClip], options: CaptionOptions) -> JournalRecord:
    loaded, ranking, clip = prediction.loaded, prediction.ranking, prediction.loaded.clip
    caption = Caption(clip.video, error=prediction.error)
    if loaded.plans:
        start, end = round_span(loaded.plans[0].start, loaded.plans[0].end)
        caption = replace(caption, start=start, end=end)
    record = JournalRecord(caption.with_clip_id(options), clip.version, clip.index, clip.count)
    if caption.error:
        # A file that changes or disappears while it is open can look like a corrupt one.
        is_unchanged = get_video_version(str(clip.path)) == clip.version
        is_corrupt = isinstance(loaded.error, VideoDecodeError) and is_unchanged
        return replace(record, retry=not is_corrupt)
    assert loaded.statistics
    caption = replace(record.caption, warnings=sorted(loaded.faults))
    if ranking:
        best, *others = (
            Alternative(candidate.text, _round_score(candidate.log_probability))
            for candidate in ranking.candidates[: max(options.alternatives, 0) + 1]
        )
        caption = replace(
            caption,
            **vars(best),
            alternatives=others,
            confidence=_round_score(ranking.confidence, loaded.statistics.structure),
            warnings=[*caption.warnings, *ranking.warnings],
        )
    record = replace(record, caption=caption, stable_span=clip.stable_span)
    record = record.with_words(list(clip.words), options.get_speech_key())
    return add_statistics(record, loaded.plans[0], loaded.statistics)


def _round_score(score: float | None, scale: float = 1.0) -> float | None:
    return None if score is None else round(score * scale, 4)
