"""Progress: a bar on a terminal, and elsewhere plain lines that read well in a log file.

A workflow's job has no terminal. It keeps its status in a file, from which the workflow draws it.
"""

import json
import logging
import math
import os
import re
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from capmill.runtime.errors import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import TaskID

log = logging.getLogger("capmill")

STATUS_FILE_VARIABLE = "CAPMILL_STATUS"  # the environment variable that names a job's status file
PROGRESS_LINE = re.compile(r".+: .+; [\d,.]+ [\w ]+/s, [\d.]+ (s|min|h) left")
_LOG_INTERVAL, _DRAW_INTERVAL = 30, 0.5  # seconds


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_rate(rate: float, unit: str) -> str:
    """Format a positive `rate` with at least two significant digits."""
    return f"{rate:,.{max(1, 1 - math.floor(math.log10(rate)))}f} {unit}/s"


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@dataclass(frozen=True)
class ProgressStatus:
    text: str = ""
    share: float | None = None  # the completed fraction, if it is known

    def write(self, path: Path) -> None:
        with suppress(OSError):  # a status update must not fail the job
            path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if there is no such file, or it is being written."""
        with suppress(OSError, ValueError):
            return cls(**json.loads(path.read_bytes()))
        return None


class ProgressBars:
    """Live bars on standard error, with printed lines above them. No text is read as markup."""

    def __init__(self, colour: bool = True) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        self.console = Console(
            stderr=True,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
            no_color=None if colour else True,
        )
        text_column = Column(no_wrap=True, ratio=1)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", style="cyan", markup=False),
            progress.BarColumn(20),
            progress.TextColumn("{task.fields[text]}", markup=False, table_column=text_column),
            console=self.console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            # Output to a pipe or a file must not be redirected to the terminal.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._tasks: dict[Hashable, TaskID] = {}

    @staticmethod
    def can_draw() -> bool:
        return sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")

    def show(self, key: Hashable, name: str, status: ProgressStatus) -> None:
        text = escape_control_characters(status.text)
        if key not in self._tasks:
            description = escape_control_characters(name)
            self._tasks[key] = self._bars.add_task(description, total=None, text=text)
            self._bars.start()
        total = None if status.share is None else 1
        self._bars.update(self._tasks[key], total=total, completed=status.share, text=text)

    def hide(self, key: Hashable) -> None:
        if key in self._tasks:
            if len(self._tasks) == 1:
                self._bars.stop()
            self._bars.remove_task(self._tasks.pop(key))

    def close(self) -> None:
        for key in list(self._tasks):
            self.hide(key)


class Progress:
    """Counts `total` units of work. Its bar is removed when all are done."""

    # These are set by `report_progress`, so that capmill as a library only logs.
    _on_terminal = False
    _status_file: Path | None = None
    _bars: ProgressBars | None = None

    def __init__(self, label: str, unit: str, total: int, done: int = 0) -> None:
        self.label, self.unit, self.total = label, unit, total
        self.done = self._initial_done = done
        self._start_time = self._log_time = self._draw_time = time.monotonic()
        self._message = ""
        self._draw()

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if now - self._draw_time > _DRAW_INTERVAL or self.done >= self.total:
            self._draw()
        if now - self._log_time > _LOG_INTERVAL and not self._on_terminal:
            self._log_line(f"{self.done:,} of {self.total:,}")

    def log_message(self, message: str) -> None:
        """Log `message`, and show it beside the bar until the next one."""
        self._message = message
        self._draw()
        if not self._on_terminal:
            self._log_line(message)

    def _compute_rate(self) -> float:
        elapsed = max(time.monotonic() - self._start_time, 1e-6)
        return max(self.done - self._initial_done, 1) / elapsed

    def _format_remaining_time(self) -> str:
        return f"{format_duration(max(self.total - self.done, 0) / self._compute_rate())} left"

    def _log_line(self, message: str) -> None:
        self._log_time = time.monotonic()
        rate = format_rate(self._compute_rate(), self.unit)
        log.info(f"{self.label}: {message}; {rate}, {self._format_remaining_time()}")

    def _draw(self) -> None:
        self._draw_time = time.monotonic()
        text = self._message or f"{self.done:,} of {self.total:,} {self.unit}"
        if self._initial_done < self.done < self.total:
            text = f"{self._format_remaining_time()}; {text}"
        status = ProgressStatus(text, self.done / max(self.total, 1))
        if self._status_file:
            status.write(self._status_file)
        elif self._on_terminal and self.done < self.total:
            Progress._bars = bars = Progress._bars or ProgressBars()
            bars.show(self, self.label, status)
        elif self._bars:
            self._bars.hide(self)


@contextmanager
def report_progress() -> Iterator[None]:
    """Enable progress output. On any exit, remove the bars and the status file."""
    # Removed from the environment, so that child processes do not write to the file.
    path = os.environ.pop(STATUS_FILE_VARIABLE, None)
    Progress._status_file = status_file = Path(path) if path else None
    Progress._on_terminal = ProgressBars.can_draw()
    if status_file:
        ProgressStatus().write(status_file)  # overwrites the status of a killed attempt
    try:
        yield
    finally:
        if Progress._bars:
            Progress._bars.close()
        if status_file:
            status_file.unlink(missing_ok=True)
        Progress._on_terminal, Progress._status_file, Progress._bars = False, None, None
