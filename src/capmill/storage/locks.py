"""Locks that work between hosts on any shared disk, and that expire when their holder is killed.

Each is a lease: a file whose mtime the holder updates every few seconds, which needs no `flock`. A
dead holder on this host is detected at once, and one on another host when its lease expires.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import SoftFileLease, Timeout

from capmill.runtime.progress import log

LEASE_SECONDS = 30.0
_POLL_SECONDS = 0.25
_RUNS_DIRECTORY = Path(".snakemake/capmill/runs")


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Block until no live process holds the lock at `path`, and hold it."""
    lease, is_waiting = _create_lease(path), False
    while not _try_acquire(lease):
        if not is_waiting and (holder := _describe_holder(lease)):
            log.info(f"Waiting for {holder}, which is or was doing the same work.")
            is_waiting = True
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lease.release()


def mark_as_running() -> AbstractContextManager[None]:
    """Within this context, `find_live_run` finds this process in the working directory."""
    return hold_lock(_RUNS_DIRECTORY.absolute() / f"{uuid.uuid4().hex}.lock")


def find_live_run(project: Path = Path()) -> str | None:
    """A workflow that is running in this project, as in `process 12 on login2`."""
    paths = (project / _RUNS_DIRECTORY).glob("*.lock")
    pending = {_create_lease(path): _get_mtime(path) for path in paths}
    is_waiting = False
    while pending:
        for lease, mtime in list(pending.items()):
            if _try_acquire(lease):
                lease.release()
                del pending[lease]
            elif holder := _describe_holder(lease):
                # On this host, a suspended run counts as live although it has no heartbeat.
                has_heartbeat = _get_mtime(Path(lease.lock_file)) not in (mtime, None)
                if _is_held_locally(lease) or has_heartbeat:
                    return holder
                if not is_waiting:
                    log.info(f"Waiting up to {LEASE_SECONDS:.0f} s for a sign of {holder}.")
                    is_waiting = True
        if pending:
            time.sleep(_POLL_SECONDS)
    return None


def _create_lease(path: Path) -> SoftFileLease:
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 10)


def _try_acquire(lease: SoftFileLease) -> bool:
    if _is_held_locally(lease) and _is_zombie(lease.pid):
        lease.force_break()
    for _ in range(2):  # the first attempt may only remove a dead holder's file
        with suppress(Timeout):
            lease.acquire(blocking=False)
            return True
    return False


def _get_mtime(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def _describe_holder(lease: SoftFileLease) -> str | None:
    owner = lease.owner
    return f"process {owner.pid} on {owner.hostname.partition('?')[0]}" if owner else None


def _is_held_locally(lease: SoftFileLease) -> bool:
    return (owner := lease.owner) is not None and owner.hostname == _get_hostname()


@cache
def _get_hostname() -> str:
    """The hostname as filelock writes it, which distinguishes containers of the same name."""
    with TemporaryDirectory() as directory, _create_lease(Path(directory, "lock")) as lease:
        assert lease.owner
        return lease.owner.hostname


def _is_zombie(pid: int | None) -> bool:
    """A killed process keeps its pid until a parent reaps it, and in some containers none does."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    return False
