"""Validate a dataset before any feature is extracted."""

from pathlib import Path

from capmill.datasets.corpus import read_corpus
from capmill.datasets.problems import raise_errors
from capmill.datasets.validation import check_videos
from capmill.evaluation.results import CheckReport
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.dataset import Annotations
from capmill.settings.machine import Machine
from capmill.video.workers import WorkerPool


class CheckSpec(Spec):
    corpus: Input[Path]
    dataset: Annotations


def plan_job(plan: Plan, dataset: str) -> JobDefinition:
    data = plan.summarise_dataset(dataset)
    if data.errors:
        raise CapmillError(
            "\n".join([*data.errors, f"`capmill check {dataset}` lists all that is wrong."])
        )
    spec = CheckSpec(
        corpus=plan.require("corpus", dataset=dataset),
        dataset=plan.catalogue.get_dataset(dataset).get_annotations(),
    )
    cost = costs.estimate_text_cost(data) + costs.estimate_probing_cost(data.clips)
    return JobDefinition(spec, cost, watched=[files for _, files in data.shards])


def run_job(spec: CheckSpec, threads: int) -> None:
    corpus = read_corpus(spec.corpus)
    with WorkerPool(threads, Machine.from_environment().video_seconds) as workers:
        problems = check_videos(corpus, spec.dataset, workers, {})
    for problem in problems:
        if problem.severity == "warning":
            log.warning(f"Warning: {problem.message}")
    raise_errors(problems)
    CheckReport(splits=corpus.count_splits(), problems=problems).write(spec.out)
