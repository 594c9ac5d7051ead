"""The data behind the report's gallery, within a budget of bytes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from capmill.datasets.corpus import Clip
from capmill.evaluation.metrics.scoring import METRICS, compute_metrics
from capmill.evaluation.report.comparison import Comparison, ComparisonRow
from capmill.evaluation.report.strips import render_strip
from capmill.evaluation.results import RunScores
from capmill.models.outputs import Explanations, Group, Word
from capmill.storage.records import FrozenModel
from capmill.text.frequency import FREQUENCY_CLASSES, LFT, UMT
from capmill.text.vocabulary import Vocabulary
from capmill.text.words import join_words, split_words
from capmill.video.plan import FramePlan, plan_spans
from capmill.video.workers import WorkerPool, map_capturing_errors

FRAMES, MAX_CLIPS, MAX_REFERENCES = 8, 3000, 20
_MAX_PAGE_BYTES = 21_000_000  # for the gallery's text and images together
_MAX_TEXT_BYTES = 12_000_000
_MAX_GROUP_BYTES = 2_000_000  # of the text
_MAX_STRIP_BYTES = 16_000

# A phrase, its weight, and its weight on each frame shown, in percent.
ShownGroup = tuple[str, int, list[int]]


class GalleryCaption(FrozenModel):
    score: float  # in the gallery's metric
    words: list[str]  # each with the space after it, if its script has spaces
    percents: list[int | None] | None  # each word's probability
    groups: list[list[ShownGroup]] | None  # for each word


class GalleryCard(FrozenModel):
    id: str
    captions: list[GalleryCaption | None]  # for each model
    references: list[str]
    reference_count: int


class Gallery(FrozenModel):
    metric: str
    models: list[str]
    cards: list[GalleryCard]
    strips: dict[str, str]  # by clip: a data URL of its frames side by side
    frames: int = FRAMES
    rare: dict[str, str]  # the frequency class of each LFT and UMT, as the captions write it
    scored: int  # how many clips have a caption, shown or not


def build_gallery(
    clips: Sequence[Clip],
    comparison: Comparison,
    explanations: Mapping[str, Path],
    vocabulary: Vocabulary | None,
    workers: WorkerPool,
) -> Gallery:
    """Each clip's frames and references, and each featured row's caption from its first seed."""
    rows, metric = comparison.featured, comparison.main_metric
    row_words = [Explanations.read(explanations[row.name]).videos for row in rows]
    scores = [_read_clip_scores(row, metric) for row in rows]
    scored = [clip for clip in clips if any(clip.id in row_scores for row_scores in scores)]
    cards, size, size_with_groups = [], 0, 0
    for clip in scored[:MAX_CLIPS]:
        with_groups = size_with_groups < _MAX_GROUP_BYTES
        captions = [
            _build_caption(row[clip.id], score[clip.id], with_groups) if clip.id in score else None
            for row, score in zip(row_words, scores, strict=True)
        ]
        card = GalleryCard(
            id=clip.id,
            captions=captions,
            references=clip.captions[:MAX_REFERENCES],
            reference_count=len(clip.captions),
        )
        cards.append(card)
        size += (card_size := len(card.model_dump_json().encode()))
        size_with_groups += card_size * any(c and c.groups for c in card.captions)
        if size > _MAX_TEXT_BYTES:
            break
    strip_bytes = (_MAX_PAGE_BYTES - size) * 3 // 4 // len(cards)  # base64 adds a third
    max_bytes = min(max(strip_bytes, 500), _MAX_STRIP_BYTES)
    return Gallery(
        metric=metric,
        models=[row.title for row in rows],
        cards=cards,
        strips=dict(_render_strips(scored[: len(cards)], max_bytes, workers)),
        rare=_find_rare_words(cards, vocabulary) if vocabulary else {},
        scored=len(scored),
    )


def _read_clip_scores(row: ComparisonRow, metric: str) -> dict[str, float]:
    scores = RunScores.read(row.result.runs[0].scores)
    values = compute_metrics(np.array(scores.statistics))[:, METRICS.index(metric)]
    return dict(zip(scores.clips, values.round(1).tolist(), strict=True))


def _build_caption(words: Sequence[Word], score: float, with_groups: bool) -> GalleryCaption:
    texts = [word.word for word in words]
    percents = [None if w.probability is None else round(100 * w.probability) for w in words]
    spaced_words = [
        join_words([text, next_text]).removesuffix(next_text) if next_text else text
        for text, next_text in zip_longest(texts, texts[1:])
    ]
    has_groups = with_groups and any(word.groups for word in words)
    return GalleryCaption(
        score=score,
        words=spaced_words,
        percents=percents if any(percent is not None for percent in percents) else None,
        groups=[list(map(_build_group, w.groups or ())) for w in words] if has_groups else None,
    )


def _build_group(group: Group) -> ShownGroup:
    """Resample the attention weights from the model's frame count to FRAMES."""
    cumulative = np.cumsum([0, *group.frames])
    edges = np.interp(np.linspace(0, 1, FRAMES + 1), np.linspace(0, 1, len(cumulative)), cumulative)
    percents = np.rint(100 * np.diff(edges)).astype(int).tolist()
    return group.phrase, round(100 * group.weight), percents


def _find_rare_words(cards: Sequence[GalleryCard], vocabulary: Vocabulary) -> dict[str, str]:
    classes = dict(zip(vocabulary.words, vocabulary.classes, strict=True))
    texts = {w.strip() for card in cards for c in card.captions if c for w in c.words}
    pairs = ((text, classes.get("".join(split_words(text)))) for text in sorted(texts))
    return {text: FREQUENCY_CLASSES[index] for text, index in pairs if index in (LFT, UMT)}


def _render_strips(
    clips: Sequence[Clip], max_bytes: int, workers: WorkerPool
) -> Iterator[tuple[str, str]]:
    """The strip of each readable clip. A video is opened once to plan all its segments."""
    by_file = defaultdict(list)
    for clip in clips:
        if clip.path:
            by_file[clip.path].append(clip)

    def plan_video(path: str) -> list[object]:
        spans = [(clip.start, clip.end) for clip in by_file[path]]
        return list(workers.call(plan_spans, path, FRAMES, spans))

    plans = {
        clip.id: plan
        for path, results in map_capturing_errors(plan_video, by_file, workers.count)
        if isinstance(results, list)
        for clip, plan in zip(by_file[path], results, strict=True)
        if isinstance(plan, FramePlan)
    }
    images = map_capturing_errors(
        lambda clip: workers.call(render_strip, plans[clip], max_bytes), plans, workers.count
    )
    return ((clip, image) for clip, image in images if isinstance(image, str))
