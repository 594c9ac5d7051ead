"""`python -m capmill.stages STAGE SPEC_FILE THREADS` runs one job."""

import sys
from typing import get_type_hints

from capmill.features.repair import run_with_repair
from capmill.plan.graph import Stage
from capmill.runtime.program import run_program
from capmill.settings.machine import count_usable_cores


def run_stage(name: str, spec_file: str, threads: str) -> None:
    stage = Stage(name)
    spec = get_type_hints(stage.module.run_job)["spec"].read(spec_file)
    # `--cores` may exceed the machine's core count.
    run_with_repair(lambda: stage.run(spec, min(int(threads), count_usable_cores())))


sys.exit(run_program(lambda: run_stage(*sys.argv[1:])))
