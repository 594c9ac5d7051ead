"""Backups of the finished models, captions and edited tables that a run's jobs replace."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from capmill.collections.output_set import back_up_files
from capmill.datasets.corpus import read_corpus
from capmill.evaluation.results import Result
from capmill.features.index import FeatureIndex
from capmill.inference.caption_cache import CACHE_FILE, CachedCaptions, compute_caption_key
from capmill.models.outputs import Explanations, read_coco_captions
from capmill.models.replaced import back_up_models, prune_backups
from capmill.plan.graph import Plan, Stage, read_output_patterns
from capmill.plan.numerics import RELEASE_VERSION
from capmill.plan.snakemake_state import SnakemakeState
from capmill.runtime.errors import CapmillError, escape_control_characters
from capmill.runtime.program import ERROR_PREFIX
from capmill.settings.config import Config
from capmill.storage.files import compute_digest

_TABLE_SUFFIXES = ".csv", ".md", ".tex"
_TOUCH_SECONDS = 2  # the coarsest resolution of a file system's times


class OutputKeeper:
    """`onstart` calls `back_up_outputs`; `onsuccess` and `onerror` call `report_backups`."""

    def __init__(self, state: SnakemakeState, plan: Plan | None) -> None:
        """`plan` is None in a cluster job."""
        self._state, self._plan = state, plan
        self._directories: list[Path] = []
        if plan:
            # Snakemake knows its targets only after the Snakefile has been read.
            list_outputs = cache(lambda: _plan_outputs(plan.config, state.list_targets()))
            plan.resolver.is_requested = lambda path: os.path.relpath(path) in list_outputs()

    def back_up_outputs(self) -> None:
        if self._plan is None:
            return
        pending = self._state.list_pending_outputs()
        jobs = list(filter(None, map(self._plan.jobs.get, pending)))
        self._directories = [j.spec.out for j in jobs if j.stage.name in ("train", "model")]
        fixed = {path.resolve() for path in self._plan.resolver.fixed_directories}
        for directory in self._directories:
            if directory.resolve() in fixed:
                sys.exit(
                    f"{ERROR_PREFIX}This run would replace {directory} while another experiment or "
                    f"collection reads it as a finished model. Run `snakemake {directory}` first, "
                    "or copy the directory and name the copy in the config."
                )
        back_up_models(self._directories)
        _back_up_edited_tables(self._state.list_pending_output_groups())
        # Every run's, because this run may rebuild a corpus that the others share.
        for run_directory in Path("results").glob("*/*/seed*"):
            with suppress(CapmillError, FileNotFoundError):
                if not (run_directory / CACHE_FILE).exists():
                    _cache_release_captions(run_directory)
        for job in jobs:
            cache_path = job.spec.out.with_name(CACHE_FILE)
            if job.stage.name == "search" and pending[job.output] and cache_path.exists():
                CachedCaptions().write(cache_path)  # a forced job captions again

    def report_backups(self) -> None:
        for backup in prune_backups(self._directories):
            print(
                f"An earlier model is kept in {escape_control_characters(str(backup))}.",
                file=sys.stderr,
            )


def _back_up_edited_tables(output_groups: Iterable[list[str]]) -> None:
    """Snakemake touches a job's outputs together, so a table that is newer than the rest was edited."""
    results, edited = Path("results"), []
    for outputs in output_groups:
        times = {path: os.path.getmtime(path) for path in outputs if os.path.isfile(path)}
        for path, time in times.items():
            earliest = min((other for name, other in times.items() if name != path), default=0)
            # A collection protects its own table.
            is_table = path.endswith(_TABLE_SUFFIXES) and not path.endswith("_captions.csv")
            if is_table and time > earliest + _TOUCH_SECONDS:
                edited.append(os.path.relpath(path, results))
    if edited:
        back_up_files(results, edited, results / "_edited")


def _cache_release_captions(run_directory: Path) -> None:
    """Release 0.2 cached no captions. Its result file shows which inputs they were made from."""
    _, dataset, experiment, _ = run_directory.parts
    result_path = Path(Stage("result").output.format(dataset=dataset, experiment=experiment))
    inputs = Path("results", dataset, "corpus.json"), run_directory.with_name("features.json")
    outputs = [run_directory / f"{name}.json" for name in ("validation", "captions", "words")]
    if any(path.stat().st_mtime > result_path.stat().st_mtime for path in (*inputs, *outputs)):
        return  # rebuilt or edited since the result was written
    result, index = Result.read(result_path), FeatureIndex.read(inputs[1])
    model_digest = {run.captions: run.model_digest for run in result.runs}.get(str(outputs[1]))
    if not model_digest or result.digests.get("features") != compute_digest(index.entries):
        return
    corpus, (validation, test) = read_corpus(inputs[0]), map(read_coco_captions, outputs[:2])
    splits = [
        [clip for clip in index.list_usable_clips(corpus, split) if clip.id in captions]
        for split, captions in (("val", validation), ("test", test))
    ]
    key = compute_caption_key(RELEASE_VERSION, model_digest, index, splits)
    explanations = Explanations.read(outputs[2])
    CachedCaptions(key=key, validation=validation, test=test, explanations=explanations).write(
        run_directory / CACHE_FILE
    )


def _plan_outputs(config: Config, targets: Iterable[str]) -> set[str]:
    """The outputs of the jobs that `targets` need, with format 1 models treated as final."""
    plan = Plan(config)
    outputs = set()
    for target in map(os.path.relpath, targets):
        for stage, output in read_output_patterns().items():
            # A job's other outputs differ from its first in their suffix.
            pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^_/]+)", os.path.splitext(output)[0])
            match = re.fullmatch(pattern, os.path.splitext(target)[0])
            # `predictions` has the output pattern of `search`, and needs no model.
            if match and "dataset" in match.groupdict() and stage != "predictions":
                with suppress(CapmillError):  # the target belongs to another stage
                    job = plan.jobs[str(plan.require(stage, **match.groupdict()))]
                    outputs |= {upstream.output for upstream in job.list_upstream()}
    return outputs
