"""Recognising MSR-VTT and MSVD in any copy, and giving them their captioning splits."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath

from capmill.datasets.corpus import SPLITS
from capmill.datasets.layouts.base import Listing, VideoAnnotation
from capmill.datasets.layouts.columns import normalise_column_name
from capmill.datasets.problems import Problem, make_problems
from capmill.datasets.spans import Span

_MIN_MSRVTT_CLIPS = 400  # with fewer clips, ids such as video12 may be a user's own


@dataclass(frozen=True)
class Benchmark:
    title: str
    splits: dict[str, str]  # clip to split, in the standard order
    captions: range  # caption count of a complete copy; MSVD's copies differ slightly


def _assign_splits(clips: list[str], format_sizes: tuple[int, int, int]) -> dict[str, str]:
    names = [split for split, size in zip(SPLITS, format_sizes, strict=True) for _ in range(size)]
    return dict(zip(clips, names, strict=True))


@cache
def load_benchmarks() -> dict[str, Benchmark]:
    msrvtt = _assign_splits([f"video{number}" for number in range(10_000)], (6513, 497, 2990))
    msvd = files(__package__).joinpath("msvd_clips.txt").read_text("ascii").split()
    return {
        "msrvtt": Benchmark("MSR-VTT", msrvtt, range(200_000, 200_001)),
        "msvd": Benchmark("MSVD", _assign_splits(msvd, (1200, 100, 670)), range(80_000, 86_000)),
    }


def describe_missing_path(path: str, key: str) -> str:
    """The remedy for a nonexistent `path` under the dataset setting `key`."""
    parts = Path(path).parts
    if len(parts) > 1 and parts[0] == "data" and parts[1] in load_benchmarks():
        return f"Run `capmill download {parts[1]}`, or point `{key}:` in config.yaml at your copy."
    return f"Correct `{key}:` in config.yaml; a relative path starts at {Path.cwd()}."


def add_canonical_names(names: Collection[str], renames: dict[str, str]) -> dict[str, str]:
    """Extends `renames` to benchmark ids that a copy has renumbered or written as paths."""
    msvd, msrvtt = load_benchmarks()["msvd"].splits, load_benchmarks()["msrvtt"].splits
    stems = {name: PurePosixPath(renames.get(name, name)).stem for name in names}
    present = set(stems.values())
    for prefix, first in (("vid", 1), ("video", 0)):
        numbered = {f"{prefix}{number}": clip for number, clip in enumerate(msvd, first)}
        # Numbered ids are generic, so all 1,970 must be present.
        if present == numbered.keys() and len(stems) == len(present):
            return {name: numbered[stem] for name, stem in stems.items()}
    is_msrvtt = present == msrvtt.keys()
    stripped = {name: stem for name, stem in stems.items() if is_msrvtt or stem in msvd}
    return {old: new for old, new in (renames | stripped).items() if old != new}


def list_trimmed_names(video: str, span: Span) -> list[str]:
    """The file names that MSVD and VATEX use for `span` trimmed from `video`."""
    start, end = map(int, span)
    is_integral = (start, end) == span
    return [f"{video}_{start}_{end}", f"{video}_{start:06}_{end:06}"] if is_integral else []


def drop_source_times(listing: Listing) -> None:
    """Drops times that locate a trimmed file in its source video, as they are not segments."""
    segmented = {name: video for name, video in listing.videos.items() if video.segments}
    if not segmented or any(len(video.segments) > 1 for video in segmented.values()):
        return
    stems = {name: PurePosixPath(name).stem for name in segmented}
    columns = listing.mapping.columns
    is_msrvtt = (
        [normalise_column_name(name) for name in columns.get("start", [])] == ["starttime"]
        and all(stem in load_benchmarks()["msrvtt"].splits for stem in stems.values())
        and (len(segmented) >= _MIN_MSRVTT_CLIPS or "source" in columns)
    )
    spans = ((stems[name], span) for name in segmented for span in segmented[name].segments)
    is_trimmed = all(stem in list_trimmed_names(stem.rsplit("_", 2)[0], s) for stem, s in spans)
    if is_msrvtt or is_trimmed:
        for video in segmented.values():
            video.drop_times()
        for role in ("start", "end", "duration", "span"):
            listing.mapping.ignored += columns.pop(role, [])


def _is_retrieval(split: str, clips: Collection[str]) -> bool:
    standard = load_benchmarks()["msrvtt"].splits
    if not all(clip in standard for clip in clips):
        return False
    if split == "test":
        return len(clips) == 1000 and all(standard[clip] == "test" for clip in clips)
    return split == "train" and len(clips) in (7010, 9000)


def _find_retrieval_splits(videos: dict[str, VideoAnnotation]) -> list[str]:
    members = {s: [name for name, video in videos.items() if s in video.splits] for s in SPLITS}
    return [split for split, clips in members.items() if _is_retrieval(split, clips)]


def exclude_retrieval_files(listings: dict[Path, Listing]) -> list[Problem]:
    """Removes MSR-VTT's retrieval lists from `listings` if the others form a complete copy."""
    excluded = [
        path
        for path, listing in listings.items()
        if any(_is_retrieval(split, listing.videos) for split in SPLITS)
        and all(len(video.captions) <= 1 for video in listing.videos.values())
    ]
    other_ids = {
        name for path in listings if path not in excluded for name in listings[path].videos
    }
    if not other_ids >= load_benchmarks()["msrvtt"].splits.keys():
        return []
    for path in excluded:
        del listings[path]
    message = "is an MSR-VTT retrieval split. It is ignored, and the captioning split is used."
    return [Problem("warning", "retrieval-split", f"{path} {message}") for path in excluded]


def apply_standard_split(
    videos: dict[str, VideoAnnotation], mode: str
) -> tuple[str | None, list[Problem]]:
    """Assigns a benchmark's standard split in place. Returns its name for a complete copy."""
    problems: list[Problem] = []
    if any(video.segments for video in videos.values()):
        return None, problems
    if _find_retrieval_splits(videos) or _is_retrieval("test", videos):
        captioned = {name for name, video in videos.items() if video.captions}
        is_complete = mode == "stated" or captioned >= load_benchmarks()["msrvtt"].splits.keys()
        message = (
            "The files state one of MSR-VTT's retrieval splits (9k, 7k or 1k-A). The captioning "
            "split is 6,513 / 497 / 2,990, and any copy with all 10,000 clips gets it unless "
            "`split: stated` is set."
        )
        problems.append(Problem("warning" if is_complete else "error", "retrieval-split", message))
    for name, benchmark in load_benchmarks().items():
        standard = benchmark.splits
        shared = videos.keys() & standard.keys()
        # Microsoft's MSVD corpus also lists some clips that were never released.
        max_count = len(standard) * (1.1 if name == "msvd" else 1)
        is_complete = len(shared) == len(standard) and len(videos) <= max_count
        has_no_splits = not any(video.splits for video in videos.values())
        is_msvd_subset = name == "msvd" and has_no_splits and len(shared) > 0.9 * len(videos) > 90
        if mode == "auto" and (is_complete or is_msvd_subset):
            extra = [clip for clip in videos if clip not in standard]
            summary = f"Clips outside {benchmark.title} are left out"
            problems += make_problems("warning", "not-in-benchmark", extra, summary)
            moved = [c for c in videos if c in shared and videos[c].splits - {standard[c]}]
            summary = f"Clips moved to their split in {benchmark.title}"
            problems += make_problems("warning", "standard-split", moved, summary)
            for clip in extra:
                del videos[clip]
            for clip in shared:
                videos[clip].splits = {standard[clip]}
        if shared and all(c in shared and videos[c].splits == {standard[c]} for c in videos):
            problems += _check_size(videos, benchmark, has_generic_ids=name == "msrvtt")
            if is_complete:
                return name, problems
    return None, problems


def _check_size(
    videos: dict[str, VideoAnnotation], benchmark: Benchmark, has_generic_ids: bool
) -> list[Problem]:
    captions = sum(len(video.captions) for video in videos.values())
    if len(videos) == len(benchmark.splits) and captions in benchmark.captions:
        return []
    if has_generic_ids and len(videos) < _MIN_MSRVTT_CLIPS:
        return []

    def format_sizes(splits: Collection[str]) -> str:
        return " / ".join(f"{Counter(splits)[split]:,}" for split in SPLITS)

    actual = format_sizes([benchmark.splits[clip] for clip in videos])
    expected = format_sizes(benchmark.splits.values())
    message = (
        f"This looks like {benchmark.title}, but has {actual} clips and {captions:,} captions, "
        f"where the benchmark has {expected} and about {benchmark.captions.start:,}. Scores will "
        "not compare with published ones."
    )
    return [Problem("warning", "wrong-size", message)]
