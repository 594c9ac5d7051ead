"""The seeded split, for datasets that define none.

A video's split depends on a hash of its group, source or content, never on its index in a list.
So adding videos reassigns no others, and copies of a file, clips of one source and segments of
one recording always share a split.
"""

from bisect import bisect

from capmill.datasets.corpus import Clip, Corpus
from capmill.datasets.listing import list_corpus
from capmill.datasets.matching import list_video_files
from capmill.datasets.problems import make_problems
from capmill.datasets.validation import check_absent_clips, find_absent_clips, probe_clips
from capmill.settings.dataset import Annotations
from capmill.storage.files import compute_digest, compute_sampled_digest
from capmill.video.workers import WorkerPool

_HELD_OUT_FRACTION = 0.1  # for validation, and for test


def build_corpus(settings: Annotations, workers: WorkerPool) -> Corpus:
    corpus = list_corpus(settings, list_video_files(settings.videos))
    if corpus.seeded:
        absent = probe_clips(corpus.clips, workers)[0] | find_absent_clips(corpus, settings)
        problems = check_absent_clips(corpus, absent, settings.allow_missing)
        errors = [problem for problem in problems if problem.severity == "error"]
        reasons = [f"{name} ({reason})" for name, reason in absent.items()]
        warnings = make_problems("warning", "left-out", reasons, "Videos left out of the split")
        corpus.problems += errors or warnings
        corpus.left_out = absent
        corpus.clips = [clip for clip in corpus.clips if clip.id not in absent]
        draw_split(corpus.clips, settings.split_seed, settings.group_by_source)
    return corpus


def draw_split(clips: list[Clip], seed: int, by_source: bool = True) -> None:
    parents: dict[str, str] = {}  # union-find over videos, groups and sources

    def find_root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    digests = {path: compute_sampled_digest(path) for path in {c.path for c in clips} if path}
    keys = [f"video {digests[clip.path] if clip.path else clip.video}" for clip in clips]
    for clip, key in zip(clips, keys, strict=True):
        for kind, name in (("group", clip.group), ("source", by_source and clip.source)):
            if name:
                first, second = sorted((find_root(f"{kind} {name}"), find_root(key)))
                parents[second] = first  # alphabetical root: group, then source, then video
    draws = {root: int(compute_digest([seed, root]), 16) / 16**32 for root in map(find_root, keys)}
    names, bounds = ("test", "val", "train"), (_HELD_OUT_FRACTION, 2 * _HELD_OUT_FRACTION)
    splits = {root: names[bisect(bounds, draw)] for root, draw in draws.items()}
    # With few videos a split may be empty. It then takes one set from the largest split.
    for empty in ("train", "test", "val"):
        assigned = list(splits.values())
        if empty not in assigned and len(assigned) >= 3:
            largest = max(assigned, key=assigned.count)
            splits[min((u for u in splits if splits[u] == largest), key=draws.__getitem__)] = empty
    for clip, key in zip(clips, keys, strict=True):
        clip.split = splits[find_root(key)]
