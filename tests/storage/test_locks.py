"""Holders are real processes. One on "another host" has that host's name, and no `flock`."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from capmill.cli.main import main
from capmill.storage import locks
from capmill.storage.locks import find_live_run, hold_lock

LEASE_SECONDS = 2.0
HOLDER = """
import errno, fcntl, pathlib, socket, sys
target, host, lease = sys.argv[1:]
if host:
    socket.gethostname = lambda: host
def flock(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock = flock
from capmill.storage import locks
locks.LEASE_SECONDS = float(lease)
with locks.mark_as_running() if target == "run" else locks.hold_lock(pathlib.Path(target)):
    print(flush=True)
    input()
"""


@pytest.fixture
def start_holder(here, monkeypatch):
    with ExitStack() as stack:

        def start(target, host="", lease=LEASE_SECONDS):
            monkeypatch.setattr(locks, "LEASE_SECONDS", lease)
            command = [sys.executable, "-c", HOLDER, target, host, str(lease)]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            stack.callback(holder.kill)
            assert holder.stdout.readline()
            return holder

        yield start


@pytest.fixture
def resume(here, monkeypatch):
    """Whether `capmill resume` removes Snakemake's lock and starts the workflow."""
    started, lock = [], Path(".snakemake/locks/0.output.lock")
    monkeypatch.setattr(os, "execv", lambda *command: started.append(command))
    lock.parent.mkdir(parents=True)
    lock.touch()

    def run():
        failed = main(["resume", "--cores", "1"])
        assert bool(failed) == lock.exists() == (not started)
        return not failed

    return run


def test_a_retry_takes_the_lock_of_a_job_that_was_killed_on_another_node(start_holder):
    start_holder("lock", "node7").kill()
    with hold_lock(Path("lock")):
        assert "node7" not in Path("lock").read_text()
    assert not Path("lock").exists()


def test_a_live_holder_keeps_its_lock_for_longer_than_the_lease(start_holder, monkeypatch):
    holder, sleep, waited = start_holder("lock", "node7"), locks.time.sleep, []

    def wait(seconds):
        sleep(seconds)
        waited.append(seconds)
        if sum(waited) > 1.5 * LEASE_SECONDS:
            holder.stdin.close()

    monkeypatch.setattr(locks.time, "sleep", wait)
    with hold_lock(Path("lock")):
        assert holder.stdin.closed


@pytest.mark.parametrize("is_reaped", [True, False])
def test_resume_refuses_a_live_run_and_needs_no_wait_after_a_kill(
    start_holder, resume, capsys, is_reaped
):
    run = start_holder("run", lease=3600.0)
    assert not resume() and f"process {run.pid} on" in capsys.readouterr().err
    run.send_signal(signal.SIGSTOP)
    assert not resume()
    run.kill()
    os.waitid(os.P_PID, run.pid, os.WEXITED | (0 if is_reaped else os.WNOWAIT))
    assert resume() and "Waiting" not in capsys.readouterr().err


def test_resume_and_clean_detect_a_run_on_another_host(start_holder, resume, capsys):
    Path("config.yaml").write_text("{}")
    run = start_holder("run", "login2")
    assert not resume() and main(["clean", "--delete"]) == 1
    assert capsys.readouterr().err.count(f"as process {run.pid} on login2.") == 2
    run.kill()
    run.wait()
    assert main(["clean", "--delete"]) == 0  # although Snakemake's lock is still there
    assert resume()


def test_a_finished_run_leaves_no_lock_file(start_holder):
    run = start_holder("run")
    assert find_live_run()
    run.communicate(b"\n")
    assert not list(Path().rglob("*.lock"))
