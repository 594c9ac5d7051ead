"""Detailed captions: a clip is divided into *parts*, and their captions are joined in order.

A small model that is asked for a paragraph describes the scenery, invents a story and repeats
itself. Asked about two seconds at a time, it says what happens in them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from capmill.datasets.corpus import Clip
from capmill.inference.decoding.decoder import Decoder, RankedCandidates
from capmill.inference.loader import ClipLoader, LoadedClip
from capmill.inference.pipeline import Prediction, choose_batch_size, predict_groups
from capmill.inference.video_clips import VideoClip
from capmill.models.outputs import Candidate
from capmill.models.vlm.sentences import format_sentence, split_sentences
from capmill.runtime.prefetch import group_batches
from capmill.settings.inference import TYPICAL_PART_COUNT
from capmill.text.words import compute_word_overlap, get_content_words
from capmill.video.container import VideoDecodeError
from capmill.video.frame_statistics import decode_with_statistics
from capmill.video.segments import plan_clip, plan_clips
from capmill.video.shots import find_shots
from capmill.video.workers import WorkerError

MAX_PARTS = 12
_PART_SECONDS = 2.0
_MIN_SECONDS_AFTER_CUT = 0.2  # a shorter remainder of a shot at a clip's edge is no part
_STATISTICS_POINTS = 4
_MIN_RELATIVE_CONFIDENCE = 0.4  # of a part, against the clip's most confident one
_MAX_OVERLAP = 0.75  # between the content words of two sentences


@dataclass(slots=True)
class Part(Clip):
    whole: LoadedClip[VideoClip] | None = None


def divide_span(start: float, end: float, cuts: Sequence[float]) -> list[tuple[float, float]]:
    """Return the spans of the parts. None crosses one of the times in `cuts`."""
    inner = [t for t in cuts if start + _MIN_SECONDS_AFTER_CUT < t < end - _MIN_SECONDS_AFTER_CUT]
    shots = list(zip([start, *inner], [*inner, end], strict=True))
    if len(shots) > MAX_PARTS:
        return [shots[int((n + 0.5) * len(shots) / MAX_PARTS)] for n in range(MAX_PARTS)]
    counts = dict.fromkeys(shots, 1)
    for _ in range(min(math.ceil((end - start) / _PART_SECONDS), MAX_PARTS) - len(shots)):
        counts[max(counts, key=lambda shot: (shot[1] - shot[0]) / counts[shot])] += 1
    return [
        (first + (last - first) * n / count, first + (last - first) * (n + 1) / count)
        for (first, last), count in counts.items()
        for n in range(count)
    ]


def predict_paragraphs(
    decoder: Decoder,
    loader: ClipLoader,
    clips: Iterable[LoadedClip[VideoClip]],
    start_index: int,
    are_shots: bool,
) -> Iterator[list[Prediction[VideoClip]]]:
    """Like `predict_batches`. A batch holds whole clips, so a resumed run forms the same ones."""

    @lru_cache(1)  # a video's clips are consecutive
    def find_cuts(path: str) -> list[float]:
        call, threads = loader.workers.call_with_retry, loader.extractor.threads
        return [] if are_shots else [shot.start for shot in call(find_shots, path, threads)]

    batch_size = max(choose_batch_size(decoder, loader) // TYPICAL_PART_COUNT, 1)
    groups = (
        [part for clip in batch for part in _split_clip(clip, loader, find_cuts)]
        for batch in group_batches(clips, batch_size, start_index)
    )
    for predictions in predict_groups(decoder, loader, groups):
        by_clip = groupby(predictions, lambda part: id(part.loaded.clip.whole))
        yield [_merge_predictions(list(parts)) for _, parts in by_clip]


def _split_clip(
    whole: LoadedClip[VideoClip], loader: ClipLoader, find_cuts: Callable[[str], list[float]]
) -> list[LoadedClip[Part]]:
    """Add the statistics to `whole`. A clip with an error becomes one part with that error."""
    clip, call, part_plans = whole.clip, loader.workers.call_with_retry, []
    try:
        if not whole.error:
            whole.plans = call(plan_clip, clip.path, [_STATISTICS_POINTS], (clip.start, clip.end))
            (plan,) = whole.plans
            _, faults, whole.statistics = call(
                decode_with_statistics, plan, [], loader.with_thumbnails
            )
            whole.faults.update(faults)
            spans = divide_span(plan.start, plan.end, find_cuts(plan.path))
            part_plans = call(plan_clips, plan.path, loader.point_counts, spans)
    except (VideoDecodeError, WorkerError) as error:
        whole.error = error
    part = Part(clip.id, None, [], clip.path, category=clip.category, whole=whole)
    return [
        LoadedClip(part, plans, whole.error, transcript=whole.transcript)
        for plans in part_plans or [()]
    ]


def _merge_predictions(parts: Sequence[Prediction[Part]]) -> Prediction[VideoClip]:
    whole = parts[0].loaded.clip.whole
    assert whole
    whole.faults.update(*(part.loaded.faults for part in parts))
    if failed := next((part for part in parts if part.error), None):
        whole.error = failed.loaded.error
        return Prediction(whole, failed.ranking)
    rankings = [part.ranking for part in parts if part.ranking]  # a blank part has none
    return Prediction(whole, compose_paragraph(rankings) if rankings else None)


def compose_paragraph(parts: Sequence[RankedCandidates]) -> RankedCandidates:
    """Omit doubtful parts, and sentences that restate an earlier one."""
    confidences = [part.confidence for part in parts if part.confidence is not None]
    limit = _MIN_RELATIVE_CONFIDENCE * max(confidences, default=0)
    kept = [part for part in parts if part.confidence is None or part.confidence >= limit]
    sentences: dict[frozenset[str], str] = {}
    for sentence in (text.strip() for part in kept for text in split_sentences(part.best.text)):
        words = get_content_words(sentence)
        if not any(
            words <= other or compute_word_overlap(words, other) > _MAX_OVERLAP
            for other in sentences
        ):
            sentences[words] = format_sentence(sentence)
    confidences = [value for value in confidences if value >= limit]
    return RankedCandidates(
        [Candidate(" ".join(sentences.values()), None)],
        sum(confidences) / len(confidences) if confidences else None,
        warnings=sorted({warning for part in kept for warning in part.warnings}),
    )
