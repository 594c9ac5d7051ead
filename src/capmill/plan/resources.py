"""Each job's resource requests, on this machine or on a cluster."""

from dataclasses import dataclass

from capmill.plan import costs
from capmill.plan.costs import Cost
from capmill.runtime.gpu_locks import MAX_JOBS_PER_GPU
from capmill.settings.machine import Machine, count_usable_cores

_MAX_BATCHES = 8  # concurrent on a CPU, as in inference/pipeline.py


@dataclass(frozen=True)
class Resources:
    machine: Machine
    cores: int  # as `--cores` states them
    is_local: bool

    @property
    def heavy_job_count(self) -> int:
        """Concurrent local jobs: one for each GPU, or else for each 8 usable cores."""
        gpus = 0 if self.machine.device == "cpu" else costs.count_local_gpus()
        return gpus or max(1, min(self.cores, count_usable_cores()) // 8)

    @property
    def threads(self) -> int:
        return max(1, self.cores // self.heavy_job_count) if self.is_local else self.machine.threads

    @property
    def share(self) -> int:
        """Of the total of 1000 in profiles/default. Scoring requests one too, for Java's memory."""
        return 1000 // self.heavy_job_count if self.is_local else 1

    def count_sharing_jobs(self, cost: Cost) -> int:
        """How many such jobs run at once in the place of one heavy job."""
        has_gpu = self.is_local and self.machine.device != "cpu" and costs.count_local_gpus()
        return MAX_JOBS_PER_GPU if has_gpu and cost.shares_gpu else 1

    def compute_memory_mb(self, cost: Cost, attempt: int) -> int:
        """It grows by half with each attempt."""
        batch_count = 0 if self.machine.device == "cuda" else min(self.threads, _MAX_BATCHES)
        return int((cost.memory_mb + batch_count * cost.batch_memory_mb) * 1.5 ** (attempt - 1))

    def compute_minutes(self, cost: Cost, attempt: int) -> int:
        """Three times the estimate for slow cores, doubled with each attempt."""
        on_cpu = self.machine.device == "cpu"
        speed = costs.CORE_SPEED / 2 * self.machine.threads if on_cpu else costs.GPU_SPEED
        return int(15 + 3 * cost.estimate_seconds(speed) / 60) * 2 ** (attempt - 1)
