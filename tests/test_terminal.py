"""What a run and a plain command show. The display is fed Snakemake's events by hand."""

import logging
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from projects import Project
from snakemake_interface_logger_plugins.common import LogEvent

from capmill.runtime.program import run_program
from capmill.runtime.progress import (
    PROGRESS_LINE,
    STATUS_FILE_VARIABLE,
    Progress,
    ProgressStatus,
    format_rate,
)
from snakemake_logger_plugin_capmill.display import Display

WILDCARDS = {"dataset": "msvd", "experiment": "rsfd", "seed": "0"}
NAME = "msvd rsfd seed 0 train"


def send_event(display, event, message="", level=logging.INFO, **attributes):
    display.handle(
        logging.makeLogRecord({"event": event, "msg": message, "levelno": level} | attributes)
    )


def start_job(display, rule="train"):
    send_event(display, LogEvent.WORKFLOW_STARTED)
    send_event(display, LogEvent.RUN_INFO, stats={rule: 1, "total": 1})
    send_event(
        display, LogEvent.JOB_INFO, jobid=1, rule_name=rule, wildcards=WILDCARDS, log=["job.log"]
    )


@pytest.fixture
def display_job(here, capsys):
    """The lines between the plan and the last one, for a job whose log holds `text`."""

    def show(text, fails=False, rule="train", reason=None):
        display = Display()
        start_job(display, rule)
        send_event(display, None, "Select jobs to execute...")
        if text is not None:
            Path("job.log").write_text(text)
        for _ in range(2 if fails else 0):
            send_event(display, LogEvent.JOB_ERROR, jobid=1, rule_msg=reason, log=["job.log"])
        if not fails:
            send_event(display, LogEvent.JOB_FINISHED, job_id=1)
        display.close()
        plan, *lines, last = capsys.readouterr().err.splitlines()
        assert plan == f"Plan: 1 job: {rule}"
        assert last.startswith("1 of 1 job failed" if fails else "Finished in")
        return lines

    return show


def test_messages_are_labelled_and_progress_stays_in_the_log(display_job):
    log = (
        "Resuming at epoch 2, step 1\n"
        "training: epoch 2 of 6, loss 1.000, validation CIDEr 9.0; 1,200.5 captions/s, 3 min left\n"
        "\rLoading weights: 50%\rLoading weights: 100%\n"
        "Left out [red]a[/red] :smile: \x1b[2J"
    )
    assert display_job(log) == [
        f"{NAME}: Resuming at epoch 2, step 1",
        rf"{NAME}: Left out [red]a[/red] :smile: \x1b[2J",
    ]


def test_results_are_shown_in_full_and_other_messages_are_truncated(display_job):
    lines = [f"line {number}" for number in range(100)]
    assert display_job("\n".join(lines), rule="result") == lines
    assert display_job("\n".join(lines))[39:] == [
        f"{NAME}: line 39",
        f"{NAME}: The rest is in job.log",
    ]


@pytest.mark.parametrize(
    ("log", "reason", "cause"),
    [
        ("capmill: error: No clips.\nAdd some.\n", None, "capmill: error: No clips.\nAdd some."),
        (
            'Traceback (most recent call last):\n  File "a"\n    f()\n  File "b"\nKeyError: 1\n',
            None,
            '  File "b"\nKeyError: 1',
        ),
        ("", "SLURM status is: 'TIMEOUT'", "SLURM status is: 'TIMEOUT'"),
    ],
)
def test_a_failure_is_shown_once_with_its_cause_and_its_log(display_job, log, reason, cause):
    assert display_job(log, True, reason=reason) == [
        f"{NAME}: Failed. Its log is job.log",
        *cause.split("\n"),
    ]


def test_an_interrupted_job_is_not_reported_as_failed(here, capsys):
    display = Display()
    start_job(display)
    send_event(display, None, "Terminating processes on user request, this might take some time.")
    send_event(display, LogEvent.JOB_ERROR, jobid=1, rule_msg=None, log=["job.log"])
    display.close()
    output = capsys.readouterr().err
    assert "Stopped after 0 of 1 job." in output and "ailed" not in output


def test_an_earlier_runs_log_is_not_shown(display_job):
    Path("job.log").write_text("Left out long ago\n")
    os.utime("job.log", (1, 1))
    assert display_job(None) == []


def test_a_job_keeps_its_status_in_a_file_while_it_runs(here, monkeypatch, capsys):
    def run_job():
        progress = Progress("training", "captions", 8, done=2)
        assert ProgressStatus.read(here / "status") == ProgressStatus("2 of 8 captions", 0.25)
        progress.advance(2)
        progress.log_message("epoch 1 of 2")
        status = ProgressStatus.read(here / "status")
        assert status.share == 0.5 and status.text.endswith(" left; epoch 1 of 2")

    monkeypatch.setenv(STATUS_FILE_VARIABLE, "status")
    assert run_program(run_job) == 0 and not (here / "status").exists()
    assert PROGRESS_LINE.fullmatch(capsys.readouterr().err.strip())


@pytest.mark.parametrize(
    ("rate", "expected"),
    [(1200.54, "1,200.5"), (1, "1.0"), (0.5, "0.50"), (0.0123, "0.012"), (1 / 86400, "0.000012")],
)
def test_a_rate_has_at_least_two_significant_digits(rate, expected):
    assert format_rate(rate, "clips") == f"{expected} clips/s"


def test_a_slow_job_logs_a_nonzero_rate(monkeypatch, caplog):
    monkeypatch.setattr("time.monotonic", lambda: 0)
    progress = Progress("captioning", "clips", 3)
    monkeypatch.setattr("time.monotonic", lambda: 200)
    with caplog.at_level(logging.INFO, "capmill"):
        monkeypatch.setattr(logging.getLogger("capmill"), "handlers", [caplog.handler])
        progress.advance()
    assert caplog.messages[-1] == "captioning: 1 of 3; 0.0050 clips/s, 7 min left"
    assert PROGRESS_LINE.fullmatch(caplog.messages[-1])


def test_a_command_draws_its_bar_on_the_terminal_and_leaves_its_output_alone():
    script = (
        "from capmill.runtime import program, progress\n"
        "def run():\n"
        "    bar = progress.Progress('captioning', 'clips', 3)\n"
        "    bar.advance(); bar.log_message('[red]a.mp4'); print('a.mp4\\ta dog')\n"
        "program.run_program(run)"
    )
    screen, terminal = pty.openpty()
    output = subprocess.check_output(
        [sys.executable, "-c", script], stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    terminal_output = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as file:
        while part := file.read(4096):
            terminal_output += part
    assert output == b"a.mp4\ta dog\n" and b"a dog" not in terminal_output
    assert re.search(rb"captioning.* left; \[red\]a\.mp4", terminal_output)
    assert terminal_output.rfind(b"\x1b[?25h") > terminal_output.rfind(
        b"\x1b[?25l"
    )  # the cursor is back


def test_a_real_run_prints_a_summary_unless_the_logger_is_off(tmp_path):
    project, target = Project(tmp_path / "p").create(), "results/tiny/corpus.json"
    counts = "train: 12 clips, 36 captions"
    _, plan, message, last = project.run(target).splitlines()
    assert plan == "Plan: 1 job: corpus" and last.startswith("Finished in")
    assert message.startswith(f"tiny corpus: {counts}")
    assert counts in (project.directory / "results/_logs/corpus/tiny/corpus.log").read_text()
    output = project.run("--logger-capmill-off", "--force", target)
    assert "rule corpus:" in output and output.count(counts) == 1
