"""Logging setup, error reporting and exit codes for capmill's commands and stages."""

import errno
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from capmill.runtime.errors import CapmillError, escape_control_characters
from capmill.runtime.progress import log, report_progress

ERROR_PREFIX = "capmill: error: "

# Idle OpenMP threads spin for milliseconds by default, on cores that other threads may need.
# This is about 50 microseconds. OpenMP reads the variable once, so it is set before torch loads.
SPIN_COUNT = 2000
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


class _StderrHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, because the progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


def run_program(program: Callable[[], int | None]) -> int:
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    # A file name may not be representable in the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with report_progress():
            return program() or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        return 141
    except CapmillError as error:
        message = str(error)
    except OSError as error:
        message = str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = (
                f"The disk is full ({error}). Free some space and run again; finished work is kept."
            )
    print(f"{ERROR_PREFIX}{escape_control_characters(message)}", file=sys.stderr)
    return 1


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """For loading a model: its imports create millions of objects, and scanning them takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
