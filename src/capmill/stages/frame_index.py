"""All shards' frame plans in one file, to look at."""

from pathlib import Path

from capmill.features.index import FrameIndex
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.stages.gather import resolve_streams


class FrameIndexSpec(Spec):
    shards: Input[list[Path]]


def plan_job(plan: Plan, dataset: str, experiment: str) -> JobDefinition:
    (first, _), *_ = resolve_streams(plan, dataset, experiment).values()
    shards = range(len(plan.summarise_dataset(dataset).shards))
    paths = [
        plan.require("frames", dataset=dataset, points=first.points, shard=shard)
        for shard in shards
    ]
    return JobDefinition(FrameIndexSpec(shards=paths))


def run_job(spec: FrameIndexSpec) -> None:
    shards = [FrameIndex.read(path) for path in spec.shards]
    videos = {clip: sampled for shard in shards for clip, sampled in shard.videos.items()}
    unreadable = {clip: reason for shard in shards for clip, reason in shard.unreadable.items()}
    sorted_videos = {clip: videos[clip] for clip in sorted(videos)}
    FrameIndex(videos=sorted_videos, unreadable=unreadable).write(spec.out)
