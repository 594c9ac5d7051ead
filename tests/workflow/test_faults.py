import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import yaml
from projects import Project

from capmill.cli.main import main
from capmill.plan.shipped import project_files
from capmill.storage.locks import find_live_run

RUN = "results/tiny/rsfd/seed0"
WEIGHTS = f"{RUN}/trained/weights.safetensors"
GENERIC = ["--profile", "workflow/profiles/generic", "--seconds-between-status-checks", "1"]
# A stand-in for PBS. It runs a job as it is submitted, and keeps its exit status.
QSUB = """
echo "$@" >> submitted
id=$(wc -l < submitted)
{before}
bash "${{@: -1}}" >&2
echo $? > exit.$id
echo $id
"""
QSTAT = """
if [ $1 != -x ]; then echo "qstat: $2 Job has finished, use -x or -H" >&2; exit 35; fi
printf 'Job Id: %s\\n    job_state = F\\n    Exit_status = %s\\n' $3 $(cat exit.$3)
"""


def install_commands(project, **commands):
    (project.directory / "bin").mkdir()
    for name, script in commands.items():
        (project.directory / "bin" / name).write_text(f"#!/bin/bash\n{script}")
        (project.directory / "bin" / name).chmod(0o755)
    project.environment["PATH"] = f"{project.directory / 'bin'}:{os.environ['PATH']}"


@pytest.fixture
def empty(tmp_path):
    main(["init", str(tmp_path)])
    return Project(tmp_path)


@pytest.fixture
def untrained(finished, tmp_path):
    project = finished.copy(tmp_path / "p")
    subprocess.run(["rm", "-r", "cache/training", RUN], cwd=project.directory, check=True)
    project.set("machine.checkpoint_seconds", 0.001)
    return project


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_training_goes_on_after_a_kill(untrained, finished, signal_number):
    command = [sys.executable, "-m", "snakemake", "--cores", "1", f"{RUN}/trained"]
    restore_sigint = partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # background shells ignore it
    with subprocess.Popen(
        command, cwd=untrained.directory, start_new_session=True, preexec_fn=restore_sigint
    ) as run:
        while (
            not list(untrained.directory.glob("cache/training/*/checkpoint.pt"))
            and run.poll() is None
        ):
            time.sleep(0.005)
        assert f"process {run.pid} " in find_live_run(untrained.directory)
        os.killpg(run.pid, signal_number)
    assert "Resuming at epoch" in untrained.python("-m", "capmill", "resume", *command[3:])
    assert (untrained.directory / WEIGHTS).read_bytes() == (
        finished.directory / WEIGHTS
    ).read_bytes()


def test_a_write_that_fails_is_a_message_and_loses_nothing(untrained, finished):
    limited = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2); runpy.run_module('snakemake', run_name='__main__')"
    output = untrained.python("-c", limited, "--cores", "1", f"{RUN}/trained", fails=True)
    assert "capmill: error: [Errno 27] File too large" in output and not list(
        untrained.directory.rglob("*partial")
    )
    untrained.run(f"{RUN}/trained")
    assert (untrained.directory / WEIGHTS).read_bytes() == (
        finished.directory / WEIGHTS
    ).read_bytes()


def test_queued_jobs_ignore_edits_to_the_config(untrained, finished):
    """The generic profile, with a scheduler that wrecks config.yaml and then runs the job."""
    pytest.importorskip("snakemake_executor_plugin_cluster_generic")
    install_commands(
        untrained, qsub=QSUB.format(before='echo "broken: [" > config.yaml'), qstat=QSTAT
    )
    untrained.set("machine.threads", 1)
    output = untrained.python("-m", "snakemake", *GENERIC, f"{RUN}/trained")
    assert (untrained.directory / WEIGHTS).read_bytes() == (
        finished.directory / WEIGHTS
    ).read_bytes()
    assert "ngpus=1" in (untrained.directory / "submitted").read_text() and "Finished in" in output


def test_a_job_that_the_scheduler_kills_is_tried_again(empty):
    pytest.importorskip("snakemake_executor_plugin_cluster_generic")
    killed = "if [ $id = 1 ]; then echo 271 > exit.1; echo 1; exit; fi"
    install_commands(empty, qsub=QSUB.format(before=killed), qstat=QSTAT)
    (empty.directory / "Snakefile").write_text(
        "rule train:\n"
        "    output: 'out'\n"
        "    log: 'train.log'\n"
        "    resources: runtime=1, mem_mb=1\n"
        "    shell: 'echo Resuming > {log}; touch out'\n"
    )
    output = empty.python("-m", "snakemake", *GENERIC)
    assert re.search("train: Failed.*train: Trying again.*train: Resuming", output, re.S)
    assert (empty.directory / "out").exists()


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("    job_state = Q", "running"),
        ("    job_state = E\n    Exit_status = 0", "running"),
        ("    job_state = F\n    Exit_status = 0", "success"),
        ("    job_state = F\n    Exit_status = -29", "failed"),
        ("    job_state = F", "failed"),  # deleted from the queue
        ("qstat: Unknown Job Id 7.server", "success"),  # its outputs then decide
        ("qstat: cannot connect to server (errno=111)", "running"),
    ],
)
def test_the_status_command_reads_what_pbs_says(empty, answer, status):
    install_commands(empty, qstat=f"echo '{answer}'")
    command = ["sh", "workflow/profiles/generic/status.sh", "7.server"]
    output = subprocess.check_output(command, cwd=empty.directory, env=empty.environment, text=True)
    assert output == f"{status}\n"


@pytest.mark.parametrize("profile", ["slurm", "generic"])
def test_only_the_rules_that_use_a_gpu_ask_for_one(profile):
    workflow = project_files() / "workflow"
    text = "\n".join(path.read_text() for path in workflow.glob("rules/*.smk"))
    rules = re.findall(r"^(?:use rule (\w+) as|rule) (\w+).*:\n((?: .*\n)+)", text, re.M)
    settings = yaml.safe_load((workflow / f"profiles/{profile}/config.yaml").read_text())
    assert not settings["default-resources"].get("gpu")
    assert settings["set-resources"] == {
        rule: {"gpu": 1}
        for base, rule, body in rules
        if base == "train" or "GPU_ENVIRONMENT" in body
    }
