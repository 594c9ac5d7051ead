"""The adapter between Snakemake's rules and the plan.

The submitting process plans from the config. A cluster job parses the Snakefile again when it
starts, and then reads only a snapshot of that plan, whatever has been edited since.
"""

import atexit
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capmill.features.index import Manifest
from capmill.features.pending_shards import PENDING_VARIABLE, PendingShards
from capmill.plan import costs, messages
from capmill.plan.environment import set_environment
from capmill.plan.graph import STAMP, Job, Plan, Stage
from capmill.plan.resources import Resources
from capmill.plan.shipped import STATE
from capmill.plan.snakemake_state import SnakemakeState
from capmill.runtime.errors import CapmillError, escape_control_characters
from capmill.runtime.program import ERROR_PREFIX
from capmill.settings.config import load_config
from capmill.settings.machine import Machine, count_usable_cores
from capmill.storage.locks import mark_as_running
from capmill.storage.records import FrozenModel, Record

SNAPSHOT = "CAPMILL_SNAPSHOT"

_exit_stack = ExitStack()
atexit.register(_exit_stack.close)


class _SubmittedJob(FrozenModel):
    """The values that a rule needs for one job."""

    spec_file: str
    inputs: dict[str, list[str]]
    cost: costs.Cost


class _Snapshot(Record):
    machine: Machine
    # Names that choose between rules with the same output pattern.
    tables: list[str]
    predictions: list[str]
    collections: list[str] = []
    jobs: dict[str, _SubmittedJob] = {}


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Snakemake prints a traceback for an input function's exception, but not for SystemExit."""
    try:
        yield
    except (CapmillError, OSError) as error:
        sys.exit(f"{ERROR_PREFIX}{escape_control_characters(str(error))}")


class Session:
    def __init__(self, state: SnakemakeState, overrides: Mapping[str, Any]) -> None:
        self._state, self._start_time = state, time.time()
        self.plan: Plan | None = None
        self._verified_jobs: dict[str, Job] = {}
        if state.is_main_process:
            with _exit_on_error():
                if not state.is_dry_run:
                    _exit_stack.enter_context(mark_as_running())
                self.plan = Plan(load_config(overrides))
            entries = self.plan.resolver.entries
            self.snapshot = _Snapshot(
                machine=self.plan.config.machine,
                tables=self.plan.catalogue.tables,
                predictions=[name for name in entries if entries[name].predictions],
                collections=list(self.plan.config.collections),
            )
            os.environ[SNAPSHOT] = str(STATE.absolute() / "snapshots" / f"{uuid.uuid4().hex}.json")
            os.environ[PENDING_VARIABLE] = f"{os.environ[SNAPSHOT]}-shards"
            if not STAMP.exists():
                STATE.mkdir(parents=True, exist_ok=True)
                STAMP.write_text(uuid.uuid4().hex)
        else:
            self.snapshot = _Snapshot.read(os.environ[SNAPSHOT])
        self.machine = self.snapshot.machine
        set_environment(self.machine, state.uses_conda)
        # capmill's logger plugin reads the jobs' logs itself.
        self._is_followed = any(getattr(h, "follows_logs", False) for h in state.log_handlers)

    @property
    def shell_prefix(self) -> str:
        commands = ["set -euo pipefail", "exec 3>/dev/null" if self._is_followed else "exec 3>&1"]
        if self._state.uses_conda:  # Snakemake clears PYTHONPATH for a job in an environment
            commands.append('export PYTHONPATH="$CAPMILL_PATH"')
        return "; ".join([*commands, ""])

    @property
    def resources(self) -> Resources:
        """Snakemake knows its executor only after the Snakefile has been read."""
        is_local = self.plan is not None and not self._state.is_remote()
        return Resources(
            self.machine, self._state.get_core_count() or count_usable_cores(), is_local
        )

    def create_rule(self, stage_name: str) -> "Rule":
        return Rule(self, Stage(stage_name))

    def get_threads(self, wildcards: Any, rulename: str) -> int:
        return max(1, self.resources.threads // self._count_sharing_jobs(rulename, wildcards))

    def get_share(self, wildcards: Any, rulename: str) -> int:
        return self.resources.share // self._count_sharing_jobs(rulename, wildcards)

    def _count_sharing_jobs(self, rulename: str, wildcards: Any) -> int:
        return self.resources.count_sharing_jobs(self.get_job(Stage(rulename), wildcards).cost)

    def get_memory_mb(self, wildcards: Any, attempt: int, rulename: str) -> int:
        return self.resources.compute_memory_mb(
            self.get_job(Stage(rulename), wildcards).cost, attempt
        )

    def get_minutes(self, wildcards: Any, attempt: int, rulename: str) -> int:
        return self.resources.compute_minutes(
            self.get_job(Stage(rulename), wildcards).cost, attempt
        )

    def get_job(self, stage: Stage, wildcards: Any) -> _SubmittedJob:
        values, jobs = dict(wildcards.items()), self.snapshot.jobs
        if (output := stage.output.format(**values)) not in jobs:
            assert self.plan, "a cluster job finds itself in the snapshot"
            with _exit_on_error():
                job = self.plan.jobs[str(self.plan.require(stage.name, **values))]
                self._verify_upstream(job)
                inputs = job.spec.list_paths("input") | job.spec.list_paths("gate")
                jobs[output] = _SubmittedJob(spec_file=job.spec_file, inputs=inputs, cost=job.cost)
        return jobs[output]

    def _verify_upstream(self, target: Job) -> None:
        """Forces damaged and missing outputs. Snakemake checks no content, and only requested paths."""
        verified_count = len(self._verified_jobs)
        if target.output in self._verified_jobs:
            return
        jobs = target.list_upstream(self._verified_jobs)[verified_count:]
        for job in jobs:
            try:
                if hasattr(job.stage.module, "verify_output"):
                    job.stage.module.verify_output(job.spec.out)
            except (CapmillError, FileNotFoundError):
                self._state.force_output(job.output)
        speeds = costs.estimate_local_speeds(self.machine.device, self.resources.cores)
        messages.print_estimate(target, jobs, speeds)

    def is_up_to_date(self, output: str) -> bool:
        """Whether this manifest was made from the currently planned spec."""
        try:
            return bool(
                self.plan and Manifest.read(output).made_from == self.plan.jobs[output].spec.digest
            )
        except (CapmillError, FileNotFoundError):
            return False

    def write_snapshot(self) -> None:
        if self._state.is_remote():
            self.snapshot.write(os.environ[SNAPSHOT])
        elif self.plan and self.resources.heavy_job_count == 1:
            jobs = filter(None, map(self.plan.jobs.get, self._state.list_pending_outputs()))
            spec_files = {job.output: job.spec_file for job in jobs if job.stage.name == "features"}
            path = Path(os.environ[PENDING_VARIABLE])
            PendingShards(start_time=self._start_time, spec_files=spec_files).write(path)
            _exit_stack.callback(path.unlink, missing_ok=True)

    def report_errors(self) -> None:
        if not self._is_followed:
            messages.print_job_errors(self._verified_jobs.values(), self._start_time)


@dataclass(frozen=True)
class Rule:
    """A rule's directives. Snakemake calls the functions with a job's wildcards."""

    session: Session
    stage: Stage

    @property
    def log(self) -> str:
        return self.stage.get_log_pattern()

    @property
    def benchmark(self) -> str:
        return self.stage.get_log_pattern("tsv")

    def get_input(self, name: str) -> Callable[[Any], list[str]]:
        return lambda wildcards: self.session.get_job(self.stage, wildcards).inputs[name]

    def get_gate(self, name: str, ancient: Callable[[str], str]) -> Callable[[Any], str]:
        """An input that the job must wait for, but whose changes need not run it again.

        That is what `ancient` is for. But while an ancient input is being rebuilt, Snakemake
        overlooks changes to the job's own params, so only a job that is up to date gets the flag.
        """

        def get_path(wildcards: Any) -> str:
            (path,) = self.get_input(name)(wildcards)
            is_done = self.session.is_up_to_date(self.stage.output.format(**wildcards))
            return ancient(path) if is_done else path

        return get_path

    def get_spec(self, wildcards: Any) -> list[str]:
        """The stage's name, and the file that holds this job's spec."""
        return [self.stage.name, self.session.get_job(self.stage, wildcards).spec_file]
