import re

from snakemake.utils import min_version

from capmill.plan.messages import format_overview
from capmill.plan.replacing import OutputKeeper
from capmill.plan.session import Session
from capmill.plan.shipped import project_files
from capmill.plan.snakemake_state import SnakemakeState

min_version("9.27")

state = SnakemakeState(workflow)
session = Session(state, config)
output_keeper = OutputKeeper(state, session.plan)

shell.prefix(session.shell_prefix)

# Every rule runs the module of its own name on one spec, which holds its settings and its paths.
# Its output goes to its log and to descriptor 3, which the prefix opens. A changed command would
# run a job again, so this one is the same however the run is shown.
RUN_STAGE = (
    "CAPMILL_STATUS={log:q}.status python -m capmill.stages {params.spec:q} {threads}"
    " 2>&1 | tee {log:q} >&3"
)
RESOURCES = {"mem_mb": session.get_memory_mb, "runtime": session.get_minutes}
# No name holds "_", so that pattern matches nothing.
TABLES = "|".join(map(re.escape, session.snapshot.tables)) or "_"
PREDICTIONS = "|".join(map(re.escape, session.snapshot.predictions)) or "_"
ENVIRONMENTS = project_files() / "envs"
CPU_ENVIRONMENT = str(ENVIRONMENTS / "cpu.yaml")
GPU_ENVIRONMENT = str(ENVIRONMENTS / ("cpu.yaml" if session.machine.device == "cpu" else "gpu.yaml"))


envvars:
    "CAPMILL_SNAPSHOT",


wildcard_constraints:
    dataset="[^_/]+",
    experiment="[^_/]+",
    table=TABLES,
    streams="[^/]+",
    weights="[^/]+",
    points=r"\d+",
    shard=r"\d+",
    seed=r"\d+",


onstart:
    output_keeper.back_up_outputs()
    session.write_snapshot()


onsuccess:
    output_keeper.report_backups()


onerror:
    output_keeper.report_backups()
    session.report_errors()
