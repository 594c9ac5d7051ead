"""Frame sampling for one shard: each clip's content hash and frame plan."""

from pathlib import Path

from capmill.features.index import ClipShard
from capmill.features.sampling import sample_clips
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.machine import Machine
from capmill.video.workers import WorkerPool


class FramesSpec(Spec):
    clips: Input[Path]  # a `Shard`
    points: int


def plan_job(plan: Plan, dataset: str, points: str, shard: str) -> JobDefinition:
    data = plan.summarise_dataset(dataset)
    if int(shard) >= len(data.shards):
        raise CapmillError(f"'{dataset}' has {len(data.shards)} shards, counted from 0.")
    clips, files = data.shards[int(shard)]
    cost = costs.estimate_probing_cost(data.clips / len(data.shards))
    return JobDefinition(FramesSpec(clips=clips, points=int(points)), cost, watched=files)


def run_job(spec: FramesSpec, threads: int) -> None:
    with WorkerPool(threads, Machine.from_environment().video_seconds) as workers:
        sample_clips(ClipShard.read(spec.clips).clips, spec.points, workers).write(spec.out)
