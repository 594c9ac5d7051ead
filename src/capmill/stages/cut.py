"""Encode the clips of one shard that the collection's export keeps."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from capmill.collections.corrections_file import CorrectionsFile
from capmill.collections.export.clips import ClipSelector, ExportClip, encode_missing_clips
from capmill.collections.final_rows import Duplicates, FinalRows
from capmill.collections.shards import ShardRows
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.collection import ExportSettings
from capmill.stages.collect import CollectSpec
from capmill.storage.files import write_record

_SECONDS_PER_CLIP = 2


class CutSpec(Spec):
    table: Input[Path]  # its job also finds the duplicates
    shards: Input[list[Path]]
    collection: str
    videos: str
    has_shots: bool
    settings: ExportSettings

    @property
    def encoded_directory(self) -> Path:
        return Path("results", self.collection, "_clips")

    def select_clips(self, removed: Counter[str]) -> Sequence[ExportClip]:
        originals = Duplicates.read(Duplicates.get_path(self.collection)).originals
        corrections = CorrectionsFile(self.collection).read_corrections()
        selector = ClipSelector(self.settings, self.videos, self.has_shots, self.encoded_directory)
        return list(
            selector.select_clips(
                FinalRows(ShardRows(self.shards), originals, corrections), removed
            )
        )


def build_spec(plan: Plan, collection: str) -> CutSpec:
    """For all shards."""
    table = plan.require("collect", collection=collection)
    collect = plan.get_spec(table, CollectSpec)
    return CutSpec(
        table=table,
        shards=collect.shards,
        collection=collection,
        videos=collect.videos,
        has_shots=collect.options.shots,
        settings=plan.config.collections[collection].export,
    )


def plan_job(plan: Plan, collection: str, shard: str) -> JobDefinition:
    spec = build_spec(plan, collection)
    if not (shards := spec.shards[int(shard) : int(shard) + 1]):
        raise CapmillError(f"'{collection}' has {len(spec.shards)} shards, counted from 0.")
    clip_count = plan.jobs[str(shards[0])].cost.disk_bytes / costs.BYTES_PER_ROW
    cost = costs.Cost(
        seconds=_SECONDS_PER_CLIP * clip_count, memory_mb=4000, disk_bytes=2e6 * clip_count
    )
    return JobDefinition(spec.model_copy(update={"shards": shards}), cost)


def run_job(spec: CutSpec, threads: int) -> None:
    if not os.path.isdir(spec.videos):
        raise CapmillError(f"The directory {spec.videos} cannot be reached from this machine.")
    clips = spec.select_clips(Counter())
    errors = encode_missing_clips(clips, spec.settings.get_encoding(), threads)
    write_record(spec.out, {"encoded": len(clips) - len(errors), "errors": errors})
