"""Annotations to a corpus."""

from pathlib import Path

from capmill.datasets.splits import build_corpus
from capmill.plan import costs
from capmill.plan.graph import STAMP, JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.progress import log
from capmill.settings.dataset import Annotations
from capmill.settings.machine import Machine
from capmill.video.workers import WorkerPool


class CorpusSpec(Spec):
    stamp: Input[Path]
    dataset: Annotations


def plan_job(plan: Plan, dataset: str) -> JobDefinition:
    data = plan.summarise_dataset(dataset)
    spec = CorpusSpec(stamp=STAMP, dataset=plan.catalogue.get_dataset(dataset).get_annotations())
    cost = costs.estimate_text_cost(data) + costs.estimate_probing_cost(data.clips)
    return JobDefinition(spec, cost, watched=data.corpus_inputs)


def run_job(spec: CorpusSpec, threads: int) -> None:
    with WorkerPool(threads, Machine.from_environment().video_seconds) as workers:
        corpus = build_corpus(spec.dataset, workers)
    counts = corpus.count_splits().items()
    log.info(
        "; ".join(
            f"{split}: {n['clips']:,} clips, {n['captions']:,} captions" for split, n in counts
        )
    )
    corpus.write(spec.out)
