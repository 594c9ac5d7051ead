"""File locks that assign one user's jobs to a machine's GPUs. Each card has up to four *slots*."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from capmill.runtime.progress import log

LOCK_DIRECTORY = Path("/tmp")  # not TMPDIR, which PBS makes private to each job
MAX_JOBS_PER_GPU = 4
_BYTES_PER_SLOT = 6e9


def list_slot_names(card: str, memory_bytes: int) -> list[str]:
    count = min(max(int(memory_bytes / _BYTES_PER_SLOT), 1), MAX_JOBS_PER_GPU)
    return [f"{card}-{slot}" for slot in range(count)]


@contextmanager
def acquire_any_lock(groups: Sequence[Sequence[str]], directory: Path) -> Iterator[int]:
    """Lock all names of the first free group, and yield its index. Process exit releases them."""
    is_waiting = False
    while True:
        for index, names in enumerate(groups):
            if locks := _try_locks([directory / f"capmill-{os.getuid()}-{n}.lock" for n in names]):
                with locks:
                    yield index
                return
        if not is_waiting:
            log.info("Waiting for a free GPU")
        is_waiting = True
        time.sleep(0.5)


def _try_locks(paths: Sequence[Path]) -> ExitStack | None:
    with ExitStack() as locks, suppress(Timeout):
        for path in paths:
            locks.enter_context(FileLock(path).acquire(blocking=False))
        return locks.pop_all()
    return None
