"""Time and memory for each stage and each row, from Snakemake's benchmark files."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from capmill.evaluation.results import WorkflowStep
from capmill.features.index import Manifest
from capmill.models.card import read_card

# The stages of each phase, in the order in which they run.
PHASES = {
    "Data": ("weights", "corpus", "check", "vocabulary"),
    "Features": ("frames", "features", "imported", "gather"),
    "Training": ("train",),
    "Captions": ("model", "search", "predictions"),
    "Scores": ("score", "references", "meaning"),
}
_PHASE_BY_STAGE = {stage: phase for phase, stages in PHASES.items() for stage in stages}


@dataclass
class Timing:
    jobs: int = 0
    unrecorded: int = 0  # jobs whose benchmark file is missing
    seconds: float = 0
    megabytes: float | None = None  # the peak of any one job
    cached_clips: int = 0
    cached_runs: int = 0
    saved_seconds: float = 0  # the original training time of the cached runs

    @property
    def is_cached(self) -> bool:
        return bool(self.cached_clips or self.cached_runs)

    def add(self, other: "Timing") -> None:
        self.jobs += other.jobs
        self.unrecorded += other.unrecorded
        self.seconds += other.seconds
        self.megabytes = max(filter(None, [self.megabytes, other.megabytes]), default=None)
        self.cached_clips += other.cached_clips
        self.cached_runs += other.cached_runs
        self.saved_seconds += other.saved_seconds


@dataclass
class RowTiming:
    phases: dict[str, Timing] = field(default_factory=lambda: {p: Timing() for p in PHASES})
    total: Timing = field(default_factory=Timing)


@dataclass(frozen=True)
class Timings:
    stages: dict[tuple[str, str], Timing]  # by stage and subject
    rows: dict[str, RowTiming]  # work that several rows share counts for each of them


def collect_timings(steps: Sequence[WorkflowStep]) -> Timings:
    timings, order = Timings(defaultdict(Timing), defaultdict(RowTiming)), list(_PHASE_BY_STAGE)
    for step in sorted(steps, key=lambda step: order.index(step.stage)):
        timing = _measure_step(step)
        timings.stages[step.stage, step.subject].add(timing)
        for name in step.rows:
            timings.rows[name].phases[_PHASE_BY_STAGE[step.stage]].add(timing)
            timings.rows[name].total.add(timing)
    return timings


def read_job_timing(benchmark: Path) -> Timing:
    lines = benchmark.read_text().splitlines() if benchmark.exists() else []
    if line := next(csv.DictReader(lines, delimiter="\t"), None):
        peak = None if line["max_rss"] in ("NA", "-") else float(line["max_rss"])
        return Timing(jobs=1, seconds=float(line["s"]), megabytes=peak)
    return Timing(jobs=1, unrecorded=1)


def _measure_step(step: WorkflowStep) -> Timing:
    timing = Timing()
    for path in step.benchmarks:
        timing.add(read_job_timing(path))
    if step.stage == "features":
        for manifest in map(Manifest.read, step.outputs):
            if any(source.is_stored for source in manifest.streams.values()):
                timing.cached_clips += len(manifest.entries) - len(manifest.computed)
    elif step.stage == "train" and not timing.unrecorded:
        training = read_card(step.outputs[0], verify=False).training
        epoch_seconds = sum(epoch.seconds for epoch in training.history) if training else 0
        if epoch_seconds > timing.seconds:  # so this job cannot have run all of the epochs itself
            timing.cached_runs, timing.saved_seconds = 1, epoch_seconds
    return timing
