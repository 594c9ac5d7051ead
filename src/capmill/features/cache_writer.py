"""Filling the feature store with the streams that each clip lacks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from capmill.features.cache_lookup import FillReport
from capmill.features.extractor import BackboneInput, Extractor, Outcome
from capmill.features.index import SampledClip
from capmill.features.spec import FeatureSpec
from capmill.runtime.device import use_thread_count
from capmill.runtime.errors import CapmillError
from capmill.runtime.prefetch import group_batches, prefetch_map
from capmill.runtime.progress import Progress
from capmill.storage.features import EntryMetadata, StreamStore
from capmill.storage.files import Json, compute_content_digest, compute_digest, get_file_version
from capmill.video.container import VideoDecodeError
from capmill.video.views import decode_views
from capmill.video.workers import WorkerError, WorkerPool, raise_worker_errors


def describe_store(spec: FeatureSpec, extractor: Extractor) -> Json:
    """All that a store's values depend on: the weights, the precision and the preprocessing."""
    return spec.get_identity() | {"preprocessing": extractor.get_backbone(spec).preprocessing()}


def open_store(root: Path, spec: FeatureSpec, extractor: Extractor) -> StreamStore:
    assert spec.weights
    name = f"{spec.weights.slug}-{spec.output}"
    return StreamStore.find_or_create(root, name, describe_store(spec, extractor))


@dataclass
class _Task:
    clip: SampledClip
    missing: list[FeatureSpec]  # the streams that the store lacks
    faults: set[str]
    requested: list[FeatureSpec] = field(default_factory=list)  # those that its batch lacks


@lru_cache(maxsize=64)  # consecutive segments share a file
def _hash_file(path: str, version: str) -> str:
    return compute_content_digest(path)


def fill_store(
    root: Path,
    clips: Iterable[SampledClip],
    specs: Sequence[FeatureSpec],
    extractor: Extractor,
    workers: WorkerPool,
) -> FillReport:
    """Commit each clip's entries as soon as its batch is computed."""
    if not specs:
        return FillReport()
    get_store = cache(lambda spec: open_store(root, spec, extractor))

    def create_tasks(batch: list[SampledClip]) -> list[_Task]:
        """A partly stored batch is computed in full, so its rounding is that of an unbroken run."""
        tasks = []
        for clip in batch:
            stored = {spec: get_store(spec).read_metadata(clip.key) for spec in specs}
            faults = {fault for entry in stored.values() if entry for fault in entry.faults}
            tasks.append(_Task(clip, [spec for spec in specs if stored[spec] is None], faults))
        for task in tasks:
            task.requested = [spec for spec in specs if any(spec in t.missing for t in tasks)]
        return tasks

    def decode_task(task: _Task) -> list[BackboneInput]:
        def decode(views: list[Any]) -> list[np.ndarray]:
            arrays, faults = workers.call(decode_views, plan, views)
            if _hash_file(plan.path, get_file_version(plan.path)) != task.clip.content:
                raise CapmillError(f"{plan.path} changed while the workflow ran. Run it again.")
            task.faults.update(faults)
            return arrays

        plan = task.clip.plan
        return extractor.decode_inputs(plan, task.requested, decode) if task.requested else []

    def write_entries(result: tuple[_Task, Outcome]) -> tuple[_Task, Outcome]:
        task, outcome = result
        if task.missing and isinstance(outcome, dict):
            metadata = EntryMetadata(content=task.clip.content, faults=sorted(task.faults))
            for spec, values in outcome.items():
                if spec in task.missing or not get_store(spec).read_metadata(task.clip.key):
                    get_store(spec).write(task.clip.key, values, metadata)
        return result

    # The order depends on the streams, so that concurrent jobs which share one stream start at
    # different clips and find each other's entries.
    identities = [spec.get_identity() for spec in specs]
    ordered = sorted(
        {clip.key: clip for clip in clips}.values(),
        key=lambda clip: (compute_digest([clip.content, identities]), clip.plan.start),
    )
    batches = map(create_tasks, group_batches(ordered, extractor.batch_size))
    results = (result for b in extractor.extract_batches(decode_task, batches) for result in b)
    with use_thread_count(1):
        depth = 2 * extractor.batch_size
        return _collect_report(prefetch_map(write_entries, results, 1, depth), len(ordered))


def _collect_report(results: Iterator[tuple[_Task, Outcome]], clip_count: int) -> FillReport:
    report, worker_errors, progress = FillReport(), {}, Progress("features", "clips", clip_count)
    for task, outcome in results:
        clip = task.clip
        progress.advance()
        if isinstance(outcome, WorkerError):
            worker_errors[clip.plan.path] = outcome
        elif isinstance(outcome, VideoDecodeError):
            report.unreadable[clip.key] = str(outcome)
        else:
            report.computed.update([clip.key] if task.missing else [])
            report.add_faults(clip, task.faults)
    raise_worker_errors(worker_errors)
    report.log_summary(clip_count)
    return report
