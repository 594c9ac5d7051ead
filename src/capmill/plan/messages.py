"""The workflow's own messages: the targets, a long run's estimate, and a failure's cause."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from capmill.plan import costs
from capmill.plan.graph import Job, Plan
from capmill.plan.shipped import project_files
from capmill.runtime.errors import escape_control_characters
from capmill.runtime.program import ERROR_PREFIX
from capmill.runtime.progress import format_duration, format_size

_LONG_RUN_SECONDS = 300  # seconds

_OVERVIEW = """
Ask for a target, as in: snakemake --cores 8 results/demo_rsfd.json

  results/DATASET_EXPERIMENT.json   train, caption the test videos, and score them
  results/DATASET_TABLE.json        the same for each row of a paper's tables, or of a sweep;
                                    .tex, .md and .csv hold the table itself
  results/DATASET_report.html       one page that compares {report}
  results/COLLECTION_captions.csv   caption a directory of videos; also .jsonl and .html
  results/COLLECTION_export         its clips, cut and filtered, as a training set

Single stages, under results/DATASET/:
  corpus.json   check.json   EXPERIMENT/vocabulary.zarr   EXPERIMENT/frames.json
  EXPERIMENT/features.json   EXPERIMENT/seed0/trained, model, captions.json and scores.json

Datasets:     {datasets}
Experiments:  {experiments}
Tables:       {tables}
Collections:  {collections}

The manual is in {manual}
"""


def format_overview(plan: Plan) -> str:
    config, sweeps = plan.config, plan.catalogue.sweeps
    text = _OVERVIEW.format(
        datasets=", ".join(config.datasets),
        experiments=", ".join(name for name in config.experiments if name not in sweeps),
        tables=", ".join(plan.catalogue.tables),
        report=", ".join(config.report),
        collections=", ".join(config.collections) or "none yet; config.yaml shows how to add one",
        manual=project_files() / "docs",
    )
    return escape_control_characters(text)


def print_estimate(target: Job, jobs: Iterable[Job], speeds: tuple[float, float]) -> None:
    """Prints the estimated time and disk usage, if the time exceeds _LONG_RUN_SECONDS."""
    total = sum((job.cost for job in jobs if not os.path.exists(job.output)), costs.Cost())
    if (local_seconds := total.estimate_seconds(*speeds)) > _LONG_RUN_SECONDS:
        print(
            f"{target.output}: up to about {format_duration(local_seconds)} on this machine, or "
            f"{format_duration(total.estimate_seconds(costs.GPU_SPEED))} on one GPU, and {format_size(total.disk_bytes)} "
            "of disk. Cached work is skipped, and Ctrl-C loses little.",
            file=sys.stderr,
        )


def print_job_errors(jobs: Iterable[Job], since: float) -> None:
    """Prints the error messages of the logs that were modified after `since`."""
    logs = (Path(job.stage.get_log_pattern().format(**job.wildcards)) for job in jobs)
    recent_logs = (log for log in logs if log.exists() and log.stat().st_mtime >= since)
    messages = {
        log.read_text(errors="replace").partition(ERROR_PREFIX)[2].strip() for log in recent_logs
    }
    for message in sorted(messages - {""}):
        print(f"\n{ERROR_PREFIX}{escape_control_characters(message)}", file=sys.stderr)
