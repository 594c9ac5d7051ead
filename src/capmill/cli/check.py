"""capmill check"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from capmill.datasets.corpus import Corpus
from capmill.datasets.matching import describe_missing_videos
from capmill.datasets.problems import Problem
from capmill.datasets.splits import build_corpus
from capmill.datasets.validation import check_videos
from capmill.features.imported import read_imported_features
from capmill.plan.dataset_summary import draw_demo_if_missing
from capmill.plan.experiments.catalogue import Catalogue
from capmill.runtime.errors import (
    CapmillError,
    escape_control_characters,
    format_truncated_list,
    make_unknown_name_error,
)
from capmill.settings.config import load_project_config
from capmill.settings.machine import count_usable_cores
from capmill.video.workers import WorkerPool

_MAX_DESCRIBED_FILES = 12


def run(dataset: str, as_json: bool, configfile: Path | None) -> int:
    corpus, problems = _check_dataset(Catalogue(load_project_config(configfile)), dataset)
    is_usable = not any(problem.severity == "error" for problem in problems)
    if as_json:
        examples = [{"clip": clip, "caption": text} for clip, text in _select_examples(corpus)]
        report = {
            "splits": corpus.count_splits(),
            "read": [asdict(mapping) for mapping in corpus.readings],
            "examples": examples,
            "problems": [asdict(problem) for problem in problems],
        }
        print(json.dumps(report, indent=1))
    else:
        problems.sort(key=lambda problem: problem.severity)
        messages = [f"{problem.severity}: {problem.message}" for problem in problems]
        hint = " --json names every video." if problems else ""
        result = f"{dataset} {'can' if is_usable else 'cannot'} be used.{hint}"
        for line in [*_describe_corpus(corpus), *messages, result]:
            print(escape_control_characters(line))
    return int(not is_usable)


def _select_examples(corpus: Corpus) -> list[tuple[str, str]]:
    """The first, the middle and the last caption."""
    captions = [(clip.id, text) for clip in corpus.clips for text in clip.captions]
    indices = sorted({0, len(captions) // 2, len(captions) - 1}) if captions else []
    return [captions[index] for index in indices]


def _describe_corpus(corpus: Corpus) -> Iterator[str]:
    for mapping in corpus.readings[:_MAX_DESCRIBED_FILES]:
        roles = (f"{role} from {', '.join(names)}" for role, names in mapping.columns.items())
        yield f"Read {mapping.file}: {'; '.join(roles)}."
        if mapping.ignored:
            yield f"  Ignored: {format_truncated_list(mapping.ignored, 20)}."
    if len(corpus.readings) > _MAX_DESCRIBED_FILES:
        yield f"--json describes {len(corpus.readings) - _MAX_DESCRIBED_FILES:,} more files."
    if examples := _select_examples(corpus):
        yield "Captions, as they were read:"
        yield from (f"  {clip}: {text}" for clip, text in examples)
    has_segments = any(clip.span for clip in corpus.clips)
    for split, counts in corpus.count_splits().items():
        clips = f" {counts['clips']:9,} clips" if has_segments else ""
        yield f"{split:5} {counts['videos']:9,} videos{clips} {counts['captions']:11,} captions"


def _check_dataset(catalogue: Catalogue, dataset: str) -> tuple[Corpus, list[Problem]]:
    settings, problems = catalogue.get_dataset(dataset).get_annotations(), []
    draw_demo_if_missing(settings)
    # The annotations are checked even if a video directory does not exist.
    if missing := [path for path in settings.videos if not Path(path).expanduser().is_dir()]:
        problems.append(Problem("error", "missing", describe_missing_videos(missing[0])))
        settings = settings.model_copy(update={"videos": ()})
    corpus, timeout = Corpus([]), catalogue.config.machine.video_seconds
    try:
        with WorkerPool(min(count_usable_cores(), 8), timeout) as workers:
            corpus = build_corpus(settings, workers)
            imported = {} if missing else _list_imported_files(catalogue, dataset)
            unusable = {
                clip.id: f"its {stream} features are {entry}"
                for stream, files in imported.items()
                for clip, entry in read_imported_features(files, corpus.clips)
                if isinstance(entry, str)
            }
            problems += check_videos(corpus, settings, workers, unusable)
        if not (missing or imported or settings.videos):
            message = (
                "The dataset has neither `videos` nor a feature set with imported `files`, so it "
                "serves only to score `predictions`."
            )
            problems.append(Problem("warning", "no-videos", message))
    except CapmillError as error:
        problems.append(Problem("error", "unreadable-input", str(error)))
    return corpus, problems


def _list_imported_files(catalogue: Catalogue, dataset: str) -> dict[str, tuple[str, ...]]:
    name = catalogue.get_dataset(dataset).features
    if name not in catalogue.config.feature_sets:
        raise make_unknown_name_error("feature set", name, catalogue.config.feature_sets)
    streams = catalogue.config.feature_sets[name].streams
    return {name: stream.files for name, stream in streams.items() if stream.files}
