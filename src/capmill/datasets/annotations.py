"""Finding a dataset's annotation files, and reading them all into one listing."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from capmill.datasets import benchmarks
from capmill.datasets.corpus import ColumnMapping
from capmill.datasets.layouts.base import (
    Listing,
    UnknownLayoutError,
    VideoAnnotation,
    find_split_in_name,
    infer_splits_from_directories,
    is_split_directory,
)
from capmill.datasets.layouts.json_files import read_json
from capmill.datasets.layouts.lines import read_lines
from capmill.datasets.layouts.parallel_lists import find_parallel_lists
from capmill.datasets.layouts.parquet import read_parquet
from capmill.datasets.layouts.sidecars import SUBTITLES, read_sidecars
from capmill.datasets.layouts.spreadsheet import read_spreadsheet
from capmill.datasets.layouts.table import read_delimited
from capmill.datasets.matching import Matcher, find_files, walk_videos
from capmill.datasets.problems import Problem, make_problems
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.settings.dataset import Annotations, PredictionAnnotations

LAYOUTS: dict[str, Callable[[Path, Annotations], Listing]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_spreadsheet),
    ".parquet": read_parquet,
    ".txt": read_lines,
}
_OTHER_TEXTS = re.compile("readme|licen[cs]e|notes|captions|metadata|annotations|labels", re.I)
_LANGUAGE_TAG = re.compile(r"(.+)\.([a-z]{2,3}(?:[-_][A-Za-z0-9]{2,4})?)")


@dataclass
class AnnotationSet:
    videos: dict[str, VideoAnnotation]
    aliases: dict[str, str]  # an alternative name for each video's file
    readings: list[ColumnMapping]
    benchmark: str | None = None  # set where the split is a benchmark's standard one
    problems: list[Problem] = field(default_factory=list)


@dataclass
class _AnnotationFiles:
    """The files that one path in `settings.captions` resolves to."""

    path: Path
    tables: list[Path]  # files that contain video ids
    sidecars: dict[Path, tuple[str, str]]  # files named after a video, to (video id, language)


def list_annotation_files(settings: Annotations) -> list[Path]:
    groups = _find_annotation_files(settings)
    return list(dict.fromkeys(f for group in groups for f in (*group.tables, *group.sidecars)))


def _find_annotation_files(settings: Annotations) -> Iterator[_AnnotationFiles]:
    for source in settings.captions:
        path = Path(os.path.expanduser(source))
        if not path.exists():
            remedy = benchmarks.describe_missing_path(source, "captions")
            raise CapmillError(f"The captions are not at {source}. {remedy}")
        if path.is_dir():
            sidecars = _find_sidecars(path, settings)
            # Tools that write a .txt for each video write its metadata to a .json of the same name.
            metadata = {sidecar.with_suffix(".json") for sidecar in sidecars}
            tables = [f for f in _list_tables(path) if f not in sidecars and f not in metadata]
        else:
            tables = [path] if path.suffix.lower() in LAYOUTS else []
            tables = list(find_parallel_lists(path) or tables)
            is_subtitles = path.suffix.lower() in SUBTITLES
            sidecars = {path: _parse_sidecar_name(path.stem, Matcher([]))} if is_subtitles else {}
        if not tables and not sidecars:
            formats = " ".join([*LAYOUTS, *SUBTITLES])
            raise CapmillError(f"{source} holds no captions: capmill reads {formats} files.")
        yield _AnnotationFiles(path, tables, sidecars)


def _list_tables(directory: Path) -> Iterator[Path]:
    """The annotation files in `directory` and in its subdirectories that are named after splits."""
    paths = sorted(directory.iterdir())
    paths += [path for f in paths if is_split_directory(f) for path in sorted(f.iterdir())]
    visible = (path for path in paths if path.name[0] not in ".~")
    return (path for path in visible if path.suffix.lower() in LAYOUTS and path.is_file())


def _find_sidecars(directory: Path, settings: Annotations) -> dict[Path, tuple[str, str]]:
    texts = list(find_files(str(directory), {".txt", *SUBTITLES}))
    if not texts:
        return {}
    directories = dict.fromkeys([str(directory), *map(os.path.expanduser, settings.videos)])
    videos = Matcher(pair for entry in directories for pair in walk_videos(entry))
    sidecars = {}
    for name, path in texts:
        video, language = _parse_sidecar_name(name[:-4], videos)
        if name.lower().endswith(SUBTITLES) or videos.find(video):
            sidecars[Path(path)] = (video, language)
    # If most .txt files match a video, the others are sidecars of missing videos.
    plain = {Path(path): name[:-4] for name, path in texts if name.lower().endswith(".txt")}
    others = filter(_may_be_sidecar, (path for path in plain if path not in sidecars))
    unmatched = {path: (plain[path], "") for path in others}
    return sidecars | unmatched if len(unmatched) <= len(plain.keys() & sidecars) else sidecars


def _may_be_sidecar(path: Path) -> bool:
    return not _OTHER_TEXTS.search(path.stem) and not find_split_in_name(path)


def _parse_sidecar_name(name: str, videos: Matcher) -> tuple[str, str]:
    tagged = None if videos.find(name) else _LANGUAGE_TAG.fullmatch(name)
    return (tagged[1], tagged[2]) if tagged else (name, "")


def read_listings(settings: Annotations) -> tuple[dict[Path, Listing], list[Problem]]:
    listings: dict[Path, Listing] = {}
    problems: list[Problem] = []
    for files in _find_annotation_files(settings):
        for path in files.tables:
            try:
                listings[path] = LAYOUTS[path.suffix.lower()](path, settings)
            except UnknownLayoutError:
                if path == files.path or path.suffix.lower() != ".txt":
                    raise
                message = f"{path} holds no captions, and is ignored."
                problems.append(Problem("warning", "not-captions", message))
        if any(path in listings and listings[path].has_captions for path in files.tables):
            summary = "Files named after videos are ignored, as their directory has a caption table"
            ignored = [str(path) for path in files.sidecars]
            problems += make_problems("warning", "not-captions", ignored, summary)
        elif files.sidecars:
            # The key is inside the directory, so that the directory's name can set the split.
            key = files.path / "*" if files.path.is_dir() else files.path
            listings[key] = read_sidecars(files.sidecars, settings, str(files.path))
    if not any(listing.has_captions for listing in listings.values()):
        raise _make_no_captions_error(listings, settings)
    for listing in listings.values():
        if not (settings.columns.start or settings.columns.span):
            benchmarks.drop_source_times(listing)
        problems += listing.problems + listing.report_nulls()
    return listings, problems


def _make_no_captions_error(listings: dict[Path, Listing], settings: Annotations) -> CapmillError:
    language = f" in the language {', '.join(settings.language)}" if settings.language else ""
    message = f"There are no captions{language} in {', '.join(settings.captions)}."
    mappings = [listing.mapping for listing in listings.values()]
    ignored = [name for m in mappings if "caption" not in m.columns for name in m.ignored]
    if ignored:
        option = "under `columns:`"
        if isinstance(settings, PredictionAnnotations):
            option = f"with {settings.column_option}"
        names = format_truncated_list(ignored)
        message += f" If one of the columns {names} holds them, name it {option}."
    nulls = [problem.message for entry in listings.values() for problem in entry.report_nulls()]
    return CapmillError(" ".join([message, *nulls]))


def read_annotations(settings: Annotations) -> AnnotationSet:
    listings, problems = read_listings(settings)
    _disambiguate_ids(listings)
    if settings.reads_splits:
        _infer_splits_from_paths(listings)
    if settings.split == "auto":
        problems += benchmarks.exclude_retrieval_files(listings)
    renames = {old: new for entry in listings.values() for old, new in entry.renames.items()}
    names = {name for listing in listings.values() for name in listing.videos}
    renames = benchmarks.add_canonical_names(names, renames)
    videos: dict[str, VideoAnnotation] = {}
    for listing in listings.values():
        for name, annotation in listing.videos.items():
            videos.setdefault(renames.get(name, name), VideoAnnotation()).merge_from(annotation)
    aliases = {new: old for old, new in renames.items()}
    benchmark = None
    if settings.reads_splits:
        benchmark, split_problems = benchmarks.apply_standard_split(videos, settings.split)
        problems += split_problems
    mappings = [listing.mapping for listing in listings.values()]
    return AnnotationSet(videos, aliases, mappings, benchmark, problems)


def _infer_splits_from_paths(listings: dict[Path, Listing]) -> None:
    by_directory = infer_splits_from_directories([str(path) for path in listings])
    for path, listing in listings.items():
        # The name of a single table, such as test.csv, does not imply a split.
        is_lone_table = listing.is_table and len(listings) == 1
        is_name_ignored = is_lone_table or path.suffix.lower() in SUBTITLES
        by_name = None if is_name_ignored else find_split_in_name(path)
        split = by_name or by_directory.get(str(path))
        if split and not any(annotation.splits for annotation in listing.list_segments()):
            listing.mapping.columns["split"] = [f"the {'file' if by_name else 'directory'}'s name"]
            for annotation in listing.list_segments():
                if annotation.captions or not annotation.segments:
                    annotation.splits.add(split)


def _disambiguate_ids(listings: dict[Path, Listing]) -> None:
    """Prefixes ids with their directory if, say, train/ and test/ each have their own 001.mp4."""
    directories: dict[str, set[Path]] = defaultdict(set)
    if len(parents := {path.parent for path in listings}) < 2:
        return
    for path, listing in listings.items():
        for name in listing.videos:
            directories[name].add(path.parent)
    for path, listing in listings.items():
        shared = [name for name in listing.videos if len(directories[name]) > 1]
        if shared and not any(path.parent in other.parents for other in parents):
            for name in filter(Matcher(walk_videos(str(path.parent))).find, shared):
                listing.videos[f"{path.parent.name}/{name}"] = listing.videos.pop(name)
