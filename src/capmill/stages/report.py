"""The report page, and its score table in three more forms."""

from pathlib import Path

from capmill.datasets.corpus import read_corpus
from capmill.evaluation.report.comparison import Comparison
from capmill.evaluation.report.gallery import build_gallery
from capmill.evaluation.report.tables import write_exports
from capmill.evaluation.report.timings import collect_timings
from capmill.evaluation.results import WorkflowStep
from capmill.plan import costs
from capmill.plan.graph import Job, JobDefinition, Plan, verify_not_empty
from capmill.plan.shipped import PACKAGE
from capmill.plan.spec import Input
from capmill.runtime.progress import log
from capmill.settings.machine import Machine
from capmill.stages.result import ResultSpec
from capmill.stages.table import TableSpec, build_table_spec, estimate_testing_cost
from capmill.storage.files import compute_content_digest, write_text
from capmill.video.workers import WorkerPool

_CACHED_STAGES = ("features", "train")
verify_output = verify_not_empty


class ReportSpec(TableSpec):
    corpus: Input[Path]
    vocabulary: Input[Path | None]
    words: Input[list[Path]]  # of each row's first seed
    cached: Input[list[Path]]  # the outputs of the steps that may find their work in the cache
    steps: list[WorkflowStep]


def plan_job(plan: Plan, dataset: str) -> JobDefinition:
    table_spec = build_table_spec(
        plan, dataset, plan.catalogue.get_dataset(dataset).report or plan.config.report
    )
    results = [plan.get_spec(path, ResultSpec) for path in table_spec.results]
    steps = _list_steps(
        plan, dataset, dict(zip((row.name for row in table_spec.rows), results, strict=True))
    )
    spec = ReportSpec(
        **dict(table_spec),
        corpus=plan.require("corpus", dataset=dataset),
        vocabulary=results[0].vocabulary,
        words=[result_spec.runs[0].words for result_spec in results],
        cached=[path for step in steps if step.stage in _CACHED_STAGES for path in step.outputs],
        steps=steps,
    )
    thumbnail_cost = costs.estimate_probing_cost(
        min(plan.summarise_dataset(dataset).clips, 3000) * 5
    )
    cost = estimate_testing_cost(plan, spec) + thumbnail_cost
    return JobDefinition(
        spec,
        cost,
        watched=[
            compute_content_digest(PACKAGE / name / "templates")
            for name in ("evaluation/report", "text")
        ],
    )


def _list_steps(plan: Plan, dataset: str, results: dict[str, ResultSpec]) -> list[WorkflowStep]:
    """The jobs behind each row's own runs, without those of its baseline."""
    shards: dict[str, dict[str, Job]] = {}
    rows: dict[str, dict[str, None]] = {}
    for name, result_spec in results.items():
        upstream_jobs: dict[str, Job] = {}
        for path in result_spec.scores + result_spec.meanings:
            plan.jobs[str(path)].list_upstream(upstream_jobs)
        for job in upstream_jobs.values():
            step = job.stage.output.format(**job.wildcards | {"shard": "*"})
            shards.setdefault(step, {})[job.output] = job
            rows.setdefault(step, {})[name] = None
    return [
        _build_step(dataset, list(jobs.values()), list(rows[step])) for step, jobs in shards.items()
    ]


def _build_step(dataset: str, jobs: list[Job], rows: list[str]) -> WorkflowStep:
    names = jobs[0].wildcards
    tag = names.get("streams") or names.get("weights") or ""
    subject = names.get("experiment") or tag.rpartition("-")[0]
    if names.get("dataset", dataset) != dataset:
        subject = f"{subject} on {names['dataset']}".strip()
    return WorkflowStep(
        stage=jobs[0].stage.name,
        subject=subject,
        outputs=[job.spec.out for job in jobs],
        benchmarks=[job.stage.get_log_pattern("tsv").format(**job.wildcards) for job in jobs],
        rows=rows,
    )


def run_job(spec: ReportSpec, threads: int) -> None:
    from capmill.evaluation.report.page import render_report
    from capmill.evaluation.report.plots import draw_plots
    from capmill.text.store import read_vocabulary

    comparison = Comparison(spec.rows, spec.results)
    vocabulary = read_vocabulary(spec.vocabulary)[0] if spec.vocabulary else None
    words = {row.name: path for row, path in zip(spec.rows, spec.words, strict=True)}
    clips = read_corpus(spec.corpus).get_split("test")
    with WorkerPool(threads, Machine.from_environment().video_seconds) as workers:
        cards = build_gallery(clips, comparison, words, vocabulary, workers)
    write_exports(comparison, spec.out)
    plots = draw_plots(comparison, vocabulary)
    write_text(
        spec.out, render_report(spec.dataset, comparison, plots, cards, collect_timings(spec.steps))
    )
    log.info(f"The report is {spec.out}")
