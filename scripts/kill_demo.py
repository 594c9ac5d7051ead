"""Kill the demo at 20 seeded moments, and compare each round's result with an unbroken run's.

A round starts from nothing. It is killed with SIGKILL at a random moment of each of its stages
in turn, and goes on with `capmill resume`.
"""

import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from demo_project import SNAKEMAKE, TARGET, make_project, read_outcome

KILLS = 20
STAGES = "corpus frames check features features gather train train search score".split()
ARGUMENTS = ["--cores", "2", TARGET]
RESUME = [sys.executable, "-m", "capmill", "resume", *ARGUMENTS]
CONFIG = {"machine": {"checkpoint_seconds": 1}}


def read_job_seconds(directory: Path, stage: str) -> float:
    with next(directory.glob(f"results/_logs/{stage}/**/*.tsv")).open() as file:
        return float(next(csv.DictReader(file, delimiter="\t"))["s"])


def list_started_stages(directory: Path, since: float) -> set[str]:
    logs = directory / "results/_logs"
    with suppress(FileNotFoundError):  # Snakemake deletes a log before its job starts again
        return {
            log.relative_to(logs).parts[0]
            for log in logs.rglob("*.log")
            if log.stat().st_mtime > since
        }
    return set()


def kill_during(directory: Path, stages: list[str], delay: float) -> bool:
    """Kill this long after one of the stages starts. False if the run finished first."""
    start_time, output = time.time(), subprocess.DEVNULL
    with subprocess.Popen(
        RESUME, cwd=directory, start_new_session=True, stdout=output, stderr=output
    ) as run:
        while run.poll() is None and not list_started_stages(directory, start_time) & set(stages):
            time.sleep(0.05)
        try:
            assert run.wait(delay) == 0, f"the run failed before {stages[0]}"
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            return True
    return False


def main(work_directory: Path) -> None:
    uninterrupted, rng, kills = (
        make_project(work_directory / "unbroken", CONFIG),
        random.Random(0),
        0,
    )
    subprocess.run([*SNAKEMAKE, *ARGUMENTS], cwd=uninterrupted, check=True, capture_output=True)
    while kills < KILLS:
        directory = make_project(work_directory / f"after-{kills}", CONFIG)
        for position, stage in enumerate(STAGES[: KILLS - kills]):
            delay = (
                rng.uniform(0.1, 0.7) * read_job_seconds(uninterrupted, stage) / STAGES.count(stage)
            )
            if kill_during(directory, STAGES[position:], delay):
                kills += 1
                print(f"kill {kills}: {delay:.2f} s into {stage} or later", flush=True)
        subprocess.run(RESUME, cwd=directory, check=True, capture_output=True)
        assert read_outcome(directory) == read_outcome(uninterrupted), (
            "the result differs from the unbroken run's"
        )
        print("the same scores, captions and weights", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
