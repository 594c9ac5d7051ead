"""Joining a dataset's annotations with its files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from capmill.datasets.annotations import AnnotationSet, read_annotations
from capmill.datasets.benchmarks import list_trimmed_names, load_benchmarks
from capmill.datasets.corpus import SPLITS, Clip, ColumnMapping, Corpus
from capmill.datasets.layouts.base import VideoAnnotation, infer_splits_from_directories
from capmill.datasets.matching import Matcher, strip_extension
from capmill.datasets.problems import Problem, make_problems
from capmill.datasets.spans import format_clip_id
from capmill.settings.dataset import Annotations
from capmill.text.words import split_words

_YOUTUBE_ID = r"[A-Za-z0-9_-]{11}"
_YOUTUBE_LINK = re.compile(
    rf"(?:youtu\.be/|youtube\.com/(?:\w+/|watch\?(?:.*&)?v=))({_YOUTUBE_ID})"
)
_LABEL_STUDIO_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)")
_TRIMMED_NAME = re.compile(r"(.+)_(\d{1,6})_(\d{1,6})")


def list_corpus(settings: Annotations, files: Sequence[tuple[str, str]]) -> Corpus:
    """Builds the corpus from the annotations and the names of `files`, without opening a video."""
    annotations, matcher = read_annotations(settings), Matcher(files)
    corpus = Corpus([], annotations.benchmark, False, annotations.problems, annotations.readings)
    _strip_upload_prefixes(annotations, matcher)
    _use_trimmed_files(annotations, matcher)
    by_file: dict[str, list[str]] = defaultdict(list)
    ambiguous = []
    for name in sorted(annotations.videos):
        paths = _find_video(name, annotations.aliases.get(name), matcher)
        if len(paths) > 1:
            ambiguous.append(f"{name} ({' and '.join(paths)})")
        by_file[paths[0] if len(paths) == 1 else f"\0{strip_extension(name)}"].append(name)
    leaks, uncaptioned, conflicts = [], [], []
    for path, names in by_file.items():
        video, annotation = names[0], VideoAnnotation()
        for name in names:  # ids of one video, with and without its extension or directory
            annotation.merge_from(annotations.videos[name])
        longest = strip_extension(max(names, key=len))
        if not all(f"/{longest}".endswith(f"/{strip_extension(name)}") for name in names):
            conflicts.append(" and ".join(names))
        for clip, splits in _build_clips(video, annotation):
            clip.path = None if path[0] == "\0" else path
            clip.alias = annotations.aliases.get(video)
            if len(splits) > 1:
                leaks.append(f"{clip.id} ({', '.join(sorted(splits))})")
            if clip.captions:
                corpus.clips.append(clip)
            elif clip.span or not annotation.segments:
                uncaptioned.append(clip.id)
    _assign_sources(corpus.clips)
    _resolve_splits(corpus, settings)
    unlisted = [name for name, path in files if path not in by_file and not os.path.isdir(path)]
    corpus.problems += [
        *make_problems("error", "two-files", ambiguous, "Ids that match more than one file", "Write the path under `videos:` with its extension, or remove a copy."),
        *make_problems("error", "two-ids", conflicts, "Different ids that match the same file", "Point `videos:` at the directory that their paths are relative to."),
        *make_problems("error", "leak", leaks, "Videos listed in two splits", "Keep each in one."),
        *make_problems("warning", "no-captions", uncaptioned, "Videos listed without a caption are left out"),
        *make_problems("warning", "no-captions", [] if ambiguous else unlisted, "Video files without captions are ignored"),
        *_check_other_extensions(corpus.clips, settings),
    ]  # fmt: skip
    return corpus


def _find_video(name: str, alias: str | None, matcher: Matcher) -> list[str]:
    if alias is None and re.fullmatch(f"v_{_YOUTUBE_ID}", name):
        alias = name[2:]  # ActivityNet's prefix, which a download from YouTube lacks
    paths = matcher.find(name) or matcher.find(alias or name)
    if len(paths) > 1:  # the id may start above the directories that `videos:` lists
        return Matcher((path, path) for path in paths).find(name) or paths
    return paths


def _strip_upload_prefixes(annotations: AnnotationSet, matcher: Matcher) -> None:
    """Restores the file names that Label Studio prefixed, unless the prefixed file exists."""
    originals = {
        name: upload[1]
        for name in annotations.videos
        if (upload := _LABEL_STUDIO_UPLOAD.fullmatch(name)) and not matcher.find(name)
    }
    name_counts = Counter([*originals.values(), *annotations.videos])
    for name, original in originals.items():
        if name_counts[original] == 1:
            annotations.videos[original] = annotations.videos.pop(name)
            annotations.aliases[original] = name
        else:  # uploads with one name may be different videos, so their captions are not merged
            annotations.aliases[name] = original


def _use_trimmed_files(annotations: AnnotationSet, matcher: Matcher) -> None:
    """Replaces a segment of a missing video with its trimmed file, such as talk_5_15.avi."""
    for name, annotation in list(annotations.videos.items()):
        if annotation.segments and not matcher.find(name):
            for span in list(annotation.segments):
                for trimmed in list_trimmed_names(name, span):
                    if matcher.find(trimmed) or trimmed in load_benchmarks()["msvd"].splits:
                        default = VideoAnnotation(splits=set(annotation.splits))
                        segment = annotation.segments.pop(span)
                        annotations.videos.setdefault(trimmed, default).merge_from(segment)
                        break
            if not annotation.segments and not annotation.captions:
                del annotations.videos[name]


def _build_clips(video: str, annotation: VideoAnnotation) -> Iterator[tuple[Clip, set[str]]]:
    """Yields each clip with its annotated splits. Segments inherit their video's attributes."""
    for span, segment in annotation.list_segments():
        captions = [text for text in segment.captions if text[0].isalnum() or split_words(text)]
        splits = segment.splits | annotation.splits
        split = next((split for split in SPLITS if split in splits), None)
        clip = Clip(format_clip_id(video, span), split, captions, video=video)
        clip.group = segment.group or annotation.group
        clip.source = segment.source or annotation.source
        clip.category = segment.category or annotation.category
        clip.start, clip.end = span or (None, None)
        yield clip, splits


def _assign_sources(clips: list[Clip]) -> None:
    """Normalises each `clip.source`, from a URL or from an id of the form source_start_end."""
    sources = {}
    for clip in clips:
        match = _TRIMMED_NAME.fullmatch(strip_extension(clip.video).rpartition("/")[2])
        if match and int(match[2]) < int(match[3]):
            sources[clip.id] = match[1]
    # Camera file names match too, so a non-YouTube prefix counts only if every clip has one.
    is_convention = len(sources) == len(clips) and len(set(sources.values())) >= len(SPLITS)
    links = Counter(clip.source for clip in clips)
    for clip in clips:
        if clip.source and len(links) > 1:  # a URL shared by every row is the dataset's home page
            link = _YOUTUBE_LINK.search(clip.source)
            clip.source = link[1] if link else clip.source.partition("#")[0]
        else:
            name = sources.get(clip.id, "")
            clip.source = name if is_convention or re.fullmatch(_YOUTUBE_ID, name) else None


def _resolve_splits(corpus: Corpus, settings: Annotations) -> None:
    """Infers splits from the videos' directories if the annotations have none."""
    clips = corpus.clips
    if settings.split == "test":
        for clip in clips:
            clip.split = "test"
    elif settings.reads_splits and not any(clip.split for clip in clips):
        by_path = infer_splits_from_directories({clip.path for clip in clips if clip.path})
        by_id = infer_splits_from_directories({clip.video for clip in clips})
        for clip in clips:
            clip.split = by_path.get(clip.path or "") or by_id.get(clip.video)
        if by_path or by_id:
            corpus.readings.append(
                ColumnMapping("the videos", {"split": ["their directories' names"]})
            )
        if by_path:  # a missing video has no directory, and is reported as missing
            clips = [clip for clip in clips if clip.path]
    corpus.seeded = not any(clip.split for clip in clips)
    unassigned = [clip.id for clip in clips if not clip.split and not corpus.seeded]
    summary = "Videos with no split, where others have one"
    remedy = "State their split, or set `split: seeded`."
    corpus.problems += make_problems("error", "no-split", unassigned, summary, remedy)


def _check_other_extensions(clips: list[Clip], settings: Annotations) -> list[Problem]:
    roots = [os.path.expanduser(directory) for directory in settings.videos]
    missing = {c.video: None for c in clips if not c.path and strip_extension(c.video) == c.video}
    video_ids = [v for v in missing if any(os.path.isfile(os.path.join(r, v)) for r in roots)]
    summary = "Files that count as missing, because their extensions are not searched"
    remedy = "Give them a video extension, such as .mp4."
    return make_problems("warning", "ending", video_ids, summary, remedy)
