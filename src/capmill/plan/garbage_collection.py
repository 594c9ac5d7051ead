"""Cached files that are unreachable from the config. Only files that capmill wrote are listed.

Any error in resolving the config is raised, so that nothing is deleted.
"""

import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from capmill.collections.removed_videos import has_visible_entries
from capmill.datasets.listing import list_corpus
from capmill.datasets.matching import list_video_files
from capmill.features.index import Manifest
from capmill.models.card import CARD_FILE, ModelCard
from capmill.plan.experiments.resolver import get_builtin_resolver
from capmill.plan.experiments.streams import InapplicableExperimentError
from capmill.plan.graph import Job, Plan
from capmill.plan.shipped import STATE
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.stages.features import FeaturesSpec
from capmill.stages.imported import ImportedSpec
from capmill.stages.train import TrainSpec
from capmill.stages.weights import WeightsSpec
from capmill.storage.features import (
    DESCRIPTION_FILE,
    ENTRY_SUFFIX,
    FEATURES_VERSION,
    IMPORTED_DIRECTORY,
    StreamStore,
)
from capmill.storage.files import (
    PARTIAL_SUFFIX,
    Json,
    compute_content_digest,
    read_record,
    to_canonical_json,
)

_KEY = re.compile(r"[0-9a-f]{32}")
_MANIFESTS = ("_weights/*.json", "*/_frames/*/*.json", "*/_features/*/*.json", "*/_imported/*.json")


@dataclass
class _Reachable:
    files: set[str] = field(default_factory=set)  # the jobs' outputs and inputs
    specs: set[str] = field(default_factory=set)  # their digests
    # For each stream that an experiment reads: its store's description, and its videos,
    # which are None if some are absent, so that their keys are unknown.
    streams: list[tuple[Json, set[str] | None]] = field(default_factory=list)
    imported: set[str] | None = field(default_factory=set)  # None if unknown
    training_keys: set[str] = field(default_factory=set)
    unfinished: set[str] = field(default_factory=set)  # the settings of training with no output


def find_unreachable_files(plan: Plan, with_cache: bool) -> dict[str, list[Path]]:
    """The files, by a descriptive label. They never include models or results."""
    reachable, machine = _collect_reachable(plan), plan.config.machine
    files_by_label: dict[str, list[Path]] = {}
    for path in sorted(path for pattern in _MANIFESTS for path in Path("results").glob(pattern)):
        if str(path) not in reachable.files and _read_own_record(path):
            files_by_label.setdefault(f"manifests in {path.parent}", []).append(path)
    files_by_label["old plans"] = [
        path
        for kind in ("specs", "shards", "snapshots")
        for path in STATE.glob(f"{kind}/*.json")
        if str(path) not in reachable.files
        and path.stem not in reachable.specs
        and _get_age_days(path) > 30
    ]
    roots = [Path("results")]
    if with_cache:
        roots += [machine.features_directory, machine.training_directory]
        for description in sorted(machine.features_directory.glob(f"*/{DESCRIPTION_FILE}")):
            files_by_label[f"features in {description.parent}"] = _find_unreachable_features(
                description, reachable
            )
        for spec in sorted(machine.training_directory.glob("*/spec.json")):
            files_by_label[f"training in {spec.parent}"] = _find_unreachable_training(
                spec, reachable
            )
    partials = [
        p for root in roots for p in root.rglob(f".*{PARTIAL_SUFFIX}") if _get_age_days(p) > 1
    ]
    files_by_label["unfinished writes"] = [
        f for p in partials for f in (p, *p.rglob("*")) if f.is_file()
    ]
    return {label: files for label, files in files_by_label.items() if files}


def _get_age_days(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / 86_400


def _read_own_record(path: Path) -> Json:
    """Empty for a file that capmill did not write."""
    try:
        return read_record(path)
    except CapmillError:
        return {}


def _serialize_settings(spec: Json) -> str:
    """Omits the fields that an upgrade or a touched file changes, and that alter no weights."""
    ignored = ("digest", "code", "release_code", "allow_copies")
    return to_canonical_json({key: value for key, value in spec.items() if key not in ignored})


def _find_unreachable_training(spec: Path, reachable: _Reachable) -> list[Path]:
    work_directory = spec.parent
    is_reached = (
        work_directory.name in reachable.training_keys
        or _serialize_settings(_read_own_record(spec)) in reachable.unfinished
    )
    if is_reached or not _KEY.fullmatch(work_directory.name):
        return []
    files = [
        *work_directory.glob("model/**/*"),
        spec,
        work_directory / "lock",
        work_directory / "checkpoint.pt",
    ]
    return [file for file in files if file.is_file()]


def _find_unreachable_features(description: Path, reachable: _Reachable) -> list[Path]:
    store, described = StreamStore(description.parent), read_record(description)
    required: set[str] = set()
    if store.directory.name == IMPORTED_DIRECTORY:
        if reachable.imported is None:
            return []
        required = reachable.imported
    for stream, contents in reachable.streams:
        if stream.items() <= described.items():
            if contents is None:
                return []
            required = required | contents

    def is_unreachable(key: str) -> bool:
        if not _KEY.fullmatch(key) or key in required:
            return False
        origin = (
            store.read_metadata(key) if required else None
        )  # a segment's key is not its video's content
        return origin is None or origin.content not in required

    entries = list(store.directory.glob(f"?/*{ENTRY_SUFFIX}"))
    files = [path for path in entries if is_unreachable(path.name.removesuffix(ENTRY_SUFFIX))]
    return files + [description] * (len(files) == len(entries))


def _collect_reachable(plan: Plan) -> _Reachable:
    reachable, training = _Reachable(), plan.config.machine.training_directory
    trained = {
        (s.get("dataset"), s.get("experiment"))
        for s in map(_read_own_record, training.glob("*/spec.json"))
    }
    for dataset, settings in plan.config.datasets.items():
        paths = Path("results", dataset), Path(settings.captions[0]).expanduser()
        if settings == get_builtin_resolver().config.datasets.get(dataset) and not any(
            map(Path.exists, paths)
        ):
            continue  # a benchmark that was never downloaded
        jobs: dict[str, Job] = {}
        for name in plan.catalogue.entries:
            try:
                plan.jobs[
                    str(plan.require("result", dataset=dataset, experiment=name))
                ].list_upstream(jobs)
            except InapplicableExperimentError:
                # Such as one that reads sound, on a dataset without videos. If it ever ran here,
                # the config is mistyped.
                if Path("results", dataset, name).exists() or (dataset, name) in trained:
                    raise
        contents = _hash_videos(plan, dataset)
        for job in jobs.values():
            _mark_reachable(
                reachable, plan, job, contents if job.wildcards.get("dataset") == dataset else set()
            )
    for name in plan.config.collections:  # for its model
        for job in plan.jobs[str(plan.require("collect", collection=name))].list_upstream():
            _mark_reachable(reachable, plan, job, set())
    return reachable


def _hash_videos(plan: Plan, dataset: str) -> set[str] | None:
    """The content digests of a dataset's videos, or None if any may be on an unplugged disk."""
    settings = plan.catalogue.get_dataset(dataset).get_annotations()
    paths = plan.summarise_dataset(dataset).paths
    if settings.videos and not (
        all(has_visible_entries(os.path.expanduser(directory)) for directory in settings.videos)
        and all(
            clip.path for clip in list_corpus(settings, list_video_files(settings.videos)).clips
        )
    ):
        log.warning(f"Some videos of '{dataset}' are absent, so all of its features are kept.")
        return None
    return {compute_content_digest(path) for path in paths}


def _mark_reachable(reachable: _Reachable, plan: Plan, job: Job, contents: set[str] | None) -> None:
    spec = job.spec
    reachable.specs.add(spec.digest)
    reachable.files.update([job.output], *spec.list_paths("input").values())
    if isinstance(spec, FeaturesSpec) and job.wildcards["shard"] == "0":
        for weights_spec in (plan.jobs[str(path)].spec for path in spec.weights.values()):
            assert isinstance(weights_spec, WeightsSpec)
            weights = weights_spec.weights
            stream = {
                "backbone": weights.backbone,
                "points": spec.points,
                "version": FEATURES_VERSION,
            }
            if weights.path:
                stream["sha256"] = compute_content_digest(weights.path)
            if _KEY.match(weights.revision or ""):
                stream["revision"] = weights.revision
            if weights.code:
                stream["code"] = weights.code
            reachable.streams.append((stream, contents))
    elif isinstance(spec, ImportedSpec) and reachable.imported is not None:
        try:
            reachable.imported |= {
                clip.content for clip in Manifest.read(spec.out).footage.values()
            }
        except (CapmillError, FileNotFoundError):
            reachable.imported = None
    elif isinstance(spec, TrainSpec):
        if not spec.out.exists():
            reachable.unfinished.add(_serialize_settings(spec.model_dump(mode="json")))
        for card in (spec.out / CARD_FILE, spec.out.with_name("model") / CARD_FILE):
            if card.exists() and (key := _read_training_key(card)):
                reachable.training_keys.add(key)


def _read_training_key(card: Path) -> str | None:
    try:
        training = ModelCard.read(card).training
    except CapmillError:
        return None
    return training.key if training else None
