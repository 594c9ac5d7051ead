"""Dataset validation, shared by `capmill check` and the workflow."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import inf

from capmill.datasets.corpus import SPLIT_NAMES, SPLITS, Clip, Corpus
from capmill.datasets.problems import Problem, Severity, make_problems
from capmill.settings.dataset import AllowMissing, Annotations
from capmill.storage.files import compute_content_digest
from capmill.video.container import VideoDecodeError, check_readable
from capmill.video.timeline import read_time_range
from capmill.video.workers import WorkerError, WorkerPool, map_capturing_errors, raise_worker_errors

TimeRange = tuple[float, float]  # of a video's frames, in seconds on the file's clock

MISSING = "missing"
MAX_ABSENT_FRACTION = 0.05  # of the training clips, or of all clips before a seeded split
_MAX_OVERRUN_RATIO = 2  # of a segment's end to its video's end
_LEAK_REMEDY = "Keep each in one split, or set `split: seeded`."


def check_listing(corpus: Corpus, settings: Annotations) -> list[Problem]:
    """The problems that can be detected without opening a video."""
    absent = check_absent_clips(corpus, find_absent_clips(corpus, settings), settings.allow_missing)
    return [*corpus.problems, *absent, *_check_groups(corpus, settings)]


def check_videos(
    corpus: Corpus, settings: Annotations, workers: WorkerPool, unusable: Mapping[str, str]
) -> list[Problem]:
    """All problems. Opens each video, and compares the content of files of equal size.

    `unusable` gives the reason for each clip that is already known to be unusable.
    """
    unreadable, time_ranges = probe_clips(corpus.clips, workers)
    absent = {**unusable, **unreadable, **find_absent_clips(corpus, settings)}
    readable = [clip for clip in corpus.clips if clip.path and clip.id not in absent]
    return [
        *corpus.problems,
        *check_absent_clips(corpus, absent, settings.allow_missing),
        *_check_time_units(corpus, settings, time_ranges),
        *_check_groups(corpus, settings),
        *_check_copies(readable, settings, is_benchmark=corpus.benchmark is not None),
    ]


def find_absent_clips(corpus: Corpus, settings: Annotations) -> dict[str, str]:
    """The reason, by clip id, for each clip that has no file or has an invalid span."""
    absent = {}
    for clip in corpus.clips:
        if settings.videos and not clip.path:
            absent[clip.id] = MISSING
        elif span := clip.span:
            if span.end == span.start:
                absent[clip.id] = "is an empty segment"
            elif span.end < span.start:
                absent[clip.id] = "is reversed: it ends before it starts"
            elif span.end <= 0:
                absent[clip.id] = "ends before its video starts"
    return absent


def probe_clips(
    clips: Sequence[Clip], workers: WorkerPool
) -> tuple[dict[str, str], dict[str, TimeRange]]:
    """The reason for each unreadable clip, and the time range of each segment's video, by clip id.

    Each file is opened once, however many segments it has.
    """
    segmented_paths = {clip.path for clip in clips if clip.span}

    def probe_video(path: str) -> TimeRange | None:
        workers.call(check_readable, path)
        return workers.call(read_time_range, path) if path in segmented_paths else None

    paths = dict.fromkeys(clip.path for clip in clips if clip.path)
    outcomes = dict(map_capturing_errors(probe_video, paths, workers.count))
    raise_worker_errors({p: e for p, e in outcomes.items() if isinstance(e, WorkerError)})
    unreadable, time_ranges = {}, {}
    for clip in clips:
        outcome = outcomes.get(clip.path or "")
        if isinstance(outcome, VideoDecodeError | WorkerError):
            unreadable[clip.id] = str(outcome)
        elif clip.span and outcome:
            start, end = time_ranges[clip.id] = outcome
            if clip.span.start >= end:
                unreadable[clip.id] = f"starts past the end of its video, which lasts {end:.2f} s"
            elif clip.span.end <= start:
                unreadable[clip.id] = f"ends before its video's first frame, at {start:.2f} s"
    return unreadable, time_ranges


def _check_time_units(
    corpus: Corpus, settings: Annotations, time_ranges: Mapping[str, TimeRange]
) -> list[Problem]:
    """Reports segments that end so far past their video that their unit may not be seconds."""
    ends = {clip_id: end for clip_id, (_, end) in time_ranges.items()}
    overruns = [
        f"{clip.id} (the video lasts {ends[clip.id]:.2f} s)"
        for clip in corpus.clips
        if clip.id in ends and (clip.end or 0) > _MAX_OVERRUN_RATIO * ends[clip.id] + 1
    ]
    is_systematic = len(overruns) > len(time_ranges) / 2
    is_confirmed = bool(settings.columns.end or settings.columns.span)
    return make_problems(
        "error" if is_systematic and not is_confirmed else "warning",
        "time-unit",
        overruns,
        "Segments that end far past the end of their video",
        "If the times are milliseconds, name their columns `start_ms` and `end_ms`. If they are "
        "seconds, naming the column under `columns: {end: NAME}` or `columns: {span: NAME}` "
        "confirms that, and the segments are clipped.",
    )


def check_absent_clips(
    corpus: Corpus, absent: Mapping[str, str], allow_missing: AllowMissing
) -> list[Problem]:
    """`absent` gives the reason for each clip that cannot be used."""
    remaining = Counter(clip.split for clip in corpus.clips if clip.id not in absent)
    if not remaining:
        reasons = [f"{name} ({reason})" for name, reason in absent.items()]
        remedy = "Check `videos:`, and that the ids are the files' names."
        return make_problems("error", "missing", reasons, "None of the videos can be used", remedy)
    problems: list[Problem] = []
    has_videos = any(clip.path for clip in corpus.clips)
    for split, title in [*SPLIT_NAMES.items(), (None, "listed")]:
        clips = [clip for clip in corpus.clips if clip.split == split and clip.id in absent]
        fraction = len(clips) / max(len(clips) + remaining[split], 1) if has_videos else 0
        severity, remedy = _classify_absence(split, fraction, allow_missing)
        missing = {clip.video: None for clip in clips if absent[clip.id] == MISSING}
        unusable = [clip for clip in clips if absent[clip.id] != MISSING]
        videos = [f"{clip.id} ({absent[clip.id]})" for clip in unusable if not clip.span]
        segments = [f"{clip.id} ({absent[clip.id]})" for clip in unusable if clip.span]
        report = partial(make_problems, severity, remedy=remedy)
        problems += report("missing", missing, f"Missing {title} videos")
        problems += report("unreadable", videos, f"Unreadable {title} videos")
        problems += report("segment", segments, f"Unusable {title} segments")
    return problems + _check_empty_splits(corpus, remaining)


def _classify_absence(
    split: str | None, fraction: float, allow_missing: AllowMissing
) -> tuple[Severity, str]:
    """The severity and remedy if `fraction` of `split` is absent. None is an undrawn split."""
    if allow_missing is True or (allow_missing == "train" and split == "train"):
        return "warning", "They are left out."
    if split in ("val", "test"):
        return "error", "Fix them, or set `allow_missing: true` to score the rest."
    if fraction <= MAX_ABSENT_FRACTION:
        return "warning", "They are left out."
    return "error", (
        f"In all, {fraction:.1%} cannot be used, and the limit is {MAX_ABSENT_FRACTION:.0%}. "
        f"Fix them, or set `allow_missing: {split or 'true'}` to continue with the rest."
    )


def _check_empty_splits(corpus: Corpus, remaining: Counter[str | None]) -> list[Problem]:
    if remaining[None]:
        return []
    splits = {clip.split for clip in corpus.clips}
    # A dataset without training clips needs only a test split.
    required = SPLITS if corpus.seeded or "train" in splits else splits | {"test"}
    remedy = (
        "A seeded split needs three or more videos that share no group, source or content. Set "
        "`split: test` to test on them all."
        if corpus.seeded
        else "Add videos to it, or set `split: seeded` to split three or more videos automatically."
    )
    return [
        Problem("error", "empty-split", f"The {title} split has no usable video. {remedy}")
        for split, title in SPLIT_NAMES.items()
        if split in required and not remaining[split]
    ]


def _group_across_splits(clips: Iterable[Clip], key: Callable[[Clip], object]) -> list[list[Clip]]:
    """The sets of clips that share a key and are not all in one split."""
    same_key = defaultdict(list)
    for clip in clips:
        if clip.split and (value := key(clip)) is not None:
            same_key[value].append(clip)
    return [members for members in same_key.values() if len({clip.split for clip in members}) > 1]


def _has_train_and_test(clips: Iterable[Clip]) -> bool:
    return {"train", "test"} <= {clip.split for clip in clips}


def _report_shared_recordings(names: Sequence[str], settings: Annotations) -> list[Problem]:
    summary = "Recordings with segments in both training and test"
    if settings.allow_copies:
        return make_problems("warning", "shared-recording", names, summary)
    remedy = f"{_LEAK_REMEDY} If the split is intended, set `allow_copies: true` for the dataset."
    return make_problems("error", "shared-recording", names, summary, remedy)


def _check_groups(corpus: Corpus, settings: Annotations) -> list[Problem]:
    """A group across splits is an error, as the user defined it. A source is only a warning."""
    if corpus.seeded or corpus.benchmark:
        return []

    def list_leaks(key: Callable[[Clip], str | None]) -> list[str]:
        return [
            f"{key(members[0])} ({', '.join(sorted({str(clip.split) for clip in members}))})"
            for members in _group_across_splits(corpus.clips, key)
        ]

    recordings = _group_across_splits(corpus.clips, lambda clip: clip.video)
    leaked = [members[0].video for members in recordings if _has_train_and_test(members)]
    reported = set(leaked)
    groups = list_leaks(lambda clip: clip.group)
    sources = list_leaks(lambda c: c.source or (None if c.video in reported else c.video))
    summary = "Source videos with cuts in two splits"
    return [
        *_report_shared_recordings(leaked, settings),
        *make_problems("error", "leak", groups, "Groups in two splits", _LEAK_REMEDY),
        *make_problems("warning", "shared-source", sources, summary, _LEAK_REMEDY),
    ]


def _get_file_size(path: str) -> int:
    if os.path.isdir(path):
        return sum(entry.stat().st_size for entry in os.scandir(path))
    return os.path.getsize(path)


def _check_copies(clips: list[Clip], settings: Annotations, is_benchmark: bool) -> list[Problem]:
    """Identical files whose clips are in different splits, and overlapping clips of one file."""
    shared_recordings = []
    sizes = {path: _get_file_size(path) for path in {str(clip.path) for clip in clips}}
    leaks: dict[bool, list[str]] = {True: [], False: []}
    for same_key in _group_across_splits(clips, lambda clip: sizes[str(clip.path)]):
        paths = {clip.path for clip in same_key}
        digests = {path: len(paths) == 1 or compute_content_digest(str(path)) for path in paths}
        for copies in _group_across_splits(same_key, lambda clip: digests[clip.path]):  # noqa: B023
            overlaps = list(_find_overlaps(copies))
            videos = sorted({clip.video for clip in copies})
            is_leak = any(map(_has_train_and_test, overlaps))
            is_reported = is_benchmark or len(videos) == 1 or is_leak
            if _has_train_and_test(copies) and not is_reported:
                shared_recordings.append(" = ".join(videos))
            for one, other in overlaps:
                is_error = {one.split, other.split} == {"train", "test"} and not is_benchmark
                leaks[is_error].append(f"{one.id} ({one.split}) = {other.id} ({other.split})")
    return [
        *_report_shared_recordings(shared_recordings, settings),
        *make_problems("error", "leak", leaks[True], "The same video is in training and test", "Keep each in one split."),
        *make_problems("warning", "leak", leaks[False], "The same video is in two splits"),
    ]  # fmt: skip


def _find_overlaps(clips: list[Clip]) -> Iterable[tuple[Clip, Clip]]:
    """Pairs each clip with an earlier, overlapping clip of each other split."""
    latest: dict[str | None, tuple[float, Clip]] = {}  # the last end in each split, and its clip
    for clip in sorted(clips, key=lambda clip: clip.span or (0, inf)):
        start, end = clip.span or (0, inf)
        for split, (earlier_end, earlier) in latest.items():
            if split != clip.split and earlier_end > start:
                yield earlier, clip
        if clip.split not in latest or end > latest[clip.split][0]:
            latest[clip.split] = end, clip
