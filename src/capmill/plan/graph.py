"""The job graph. A stage plans a job from its wildcards, and requires the jobs that it reads."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from capmill.plan.costs import Cost
from capmill.plan.dataset_summary import DatasetSummary, summarise_dataset
from capmill.plan.experiments.resolver import Resolver
from capmill.plan.fingerprint import compute_fingerprint
from capmill.plan.shipped import STATE, project_files
from capmill.plan.spec import Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.config import Config
from capmill.storage.files import compute_digest

SpecType = TypeVar("SpecType", bound=Spec)

# A rule's name, and the first string literal under its `output`.
_RULE = re.compile(r'^(?:use rule \w+ as|rule) (\w+).*?^ +output:.*?"(.+?)"', re.M | re.S)

# An input of the root jobs. When .snakemake is deleted, with Snakemake's provenance records, this
# file is recreated, so every job runs again and finds its work in the cache.
STAMP = STATE / "stamp"


@cache
def read_output_patterns() -> dict[str, str]:
    """By rule name: the pattern of its first output, which identifies its jobs."""
    paths = sorted((project_files() / "workflow/rules").glob("*.smk"))
    return dict(rule for path in paths for rule in _RULE.findall(path.read_text("utf-8")))


@dataclass(frozen=True)
class Stage:
    """A rule, and the module of the same name in capmill.stages."""

    name: str

    @property
    def module(self) -> ModuleType:
        return import_module(f"capmill.stages.{self.name}")

    @property
    def output(self) -> str:
        return read_output_patterns()[self.name]

    def get_log_pattern(self, suffix: str = "log") -> str:
        stem = self.output.removeprefix("results/")
        return f"results/_logs/{self.name}/{stem.rpartition('.')[0] or stem}.{suffix}"

    def run(self, spec: Spec, threads: int = 1) -> None:
        takes_threads = "threads" in signature(self.module.run_job).parameters
        self.module.run_job(spec, *([threads] if takes_threads else []))


@dataclass(frozen=True)
class JobDefinition:
    spec: Spec
    cost: Cost = field(default_factory=Cost)
    code: Iterable[str] = ()  # modules that the stage loads by name
    watched: Any = None  # a digest of files outside the workflow that the job reads


@dataclass(frozen=True, eq=False)
class Job:
    stage: Stage
    wildcards: dict[str, str]
    spec: Spec
    cost: Cost
    dependencies: list["Job"]

    @property
    def output(self) -> str:
        return str(self.spec.out)

    @cached_property
    def spec_file(self) -> str:
        """Named by its digest, so Snakemake sees any change, and a queued job sees none."""
        path = STATE / "specs" / f"{self.spec.digest}.json"
        if not path.exists():
            self.spec.write(path)
        return str(path)

    def list_upstream(self, visited: dict[str, "Job"] | None = None) -> list["Job"]:
        """Adds this job and its transitive dependencies to `visited`, and returns all of its jobs."""
        visited, pending = {} if visited is None else visited, [self]
        while pending:
            if (job := pending.pop()).output not in visited:
                visited[job.output] = job
                pending += job.dependencies
        return list(visited.values())


class Plan:
    """The jobs planned so far, by their outputs."""

    def __init__(self, config: Config) -> None:
        self.config, self.resolver = config, Resolver(config)
        self.catalogue = self.resolver.catalogue
        self.jobs: dict[str, Job] = {}
        self._summaries: dict[str, DatasetSummary] = {}

    def summarise_dataset(self, dataset: str) -> DatasetSummary:
        if dataset not in self._summaries:
            self._summaries[dataset] = summarise_dataset(
                self.catalogue.get_dataset(dataset).get_annotations()
            )
        return self._summaries[dataset]

    def require(self, stage_name: str, /, **wildcards: object) -> Path:
        """Plans the job unless it is planned already, and returns its output."""
        stage, values = Stage(stage_name), {name: str(value) for name, value in wildcards.items()}
        if (output := stage.output.format(**values)) not in self.jobs:
            if not hasattr(stage.module, "plan_job"):
                raise CapmillError(
                    f"{output} is built for an experiment: ask for its features.json."
                )
            self.add(stage_name, stage.module.plan_job(self, **values), **values)
        return Path(output)

    def add(self, stage_name: str, definition: JobDefinition, /, **wildcards: object) -> Path:
        stage, values = Stage(stage_name), {name: str(value) for name, value in wildcards.items()}
        output, spec = Path(stage.output.format(**values)), definition.spec
        inputs = [path for paths in spec.list_paths("input").values() for path in paths]
        dependencies = [self.jobs[path] for path in inputs if path in self.jobs]
        # Snakemake skips a job whose input is missing but whose output exists. The dependencies'
        # digests propagate a change even if the first job that it invalidated was killed.
        digest = compute_digest(
            [
                str(output),
                spec.model_dump_json(exclude={*spec.list_paths("gate")}),
                definition.watched,
                compute_fingerprint(f"capmill.stages.{stage_name}.run_job", *definition.code),
                [job.spec.digest for job in dependencies],
            ]
        )
        spec = spec.model_copy(update={"out": output, "digest": digest})
        self.jobs.setdefault(str(output), Job(stage, values, spec, definition.cost, dependencies))
        return output

    def get_spec(self, output: Path, spec_type: type[SpecType]) -> SpecType:
        spec = self.jobs[str(output)].spec
        assert isinstance(spec, spec_type)
        return spec


def verify_not_empty(path: Path) -> None:
    if not path.stat().st_size:
        raise CapmillError(f"{path} is empty.")
