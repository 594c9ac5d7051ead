"""A running job, observed through its log and its status file, locally or on a cluster's node."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from capmill.runtime.program import ERROR_PREFIX
from capmill.runtime.progress import PROGRESS_LINE, ProgressStatus, format_duration

_TRACEBACK = "Traceback (most recent call last)"
_NUMBERED_WILDCARDS = ("seed", "shard")
_HIDDEN_WILDCARDS = ("streams", "points")  # too long for a job's name


def format_job_name(rule: str, wildcards: Mapping[str, str]) -> str:
    """A name such as `msvd rsfd seed 0 train`."""
    shown = (item for item in wildcards.items() if item[0] not in _HIDDEN_WILDCARDS)
    words = (f"{key} {value}" if key in _NUMBERED_WILDCARDS else value for key, value in shown)
    return " ".join([*words, rule])


class RunningJob:
    def __init__(
        self, rule: str, wildcards: Mapping[str, str], log: Path | None, start_time: float
    ) -> None:
        self.rule, self.name = rule, format_job_name(rule, wildcards)
        self.log, self.start_time = log, start_time
        self.error_lines: list[str] = []  # from an error or a traceback onward
        self._offset, self._status = 0, ProgressStatus()
        # An earlier run's log remains at that path until the job starts.
        mtime = self._get_log_mtime()
        self._stale_mtime = mtime if mtime and mtime < start_time else None

    def _get_log_mtime(self) -> float | None:
        with suppress(OSError):
            return self.log.stat().st_mtime if self.log else None
        return None

    @property
    def has_started(self) -> bool:
        return self._get_log_mtime() not in (None, self._stale_mtime)

    def read_status(self) -> ProgressStatus:
        if not self.has_started:
            return ProgressStatus("waiting to start")
        self._status = ProgressStatus.read(Path(f"{self.log}.status")) or self._status
        elapsed = ProgressStatus(format_duration(time.time() - self.start_time))
        return self._status if self._status.text else elapsed

    def read_messages(self, has_ended: bool = False) -> list[str]:
        """The log's new lines, except progress lines and those of an error."""
        messages = []
        for line in self._read_new_lines(has_ended):
            if self.error_lines or line.startswith((ERROR_PREFIX, _TRACEBACK)):
                self.error_lines.append(line)
            elif line.strip() and "\r" not in line and not PROGRESS_LINE.fullmatch(line):
                messages.append(line)
        return messages

    def format_error(self) -> str:
        """The job's error message, or else the last frame of its traceback."""
        _, prefix, message = "\n".join(self.error_lines).partition(ERROR_PREFIX)
        if prefix:
            return prefix + message.rstrip()
        lines = [line for line in self.error_lines if line.strip()]
        frames = [index for index, line in enumerate(lines) if line.startswith("  File ")]
        return "\n".join(lines[frames[-1] if frames else 0 :])

    def _read_new_lines(self, has_ended: bool) -> list[str]:
        if not (self.log and self.has_started):
            return []
        try:
            # Reopened each time, because NFS checks for changes only on open.
            with self.log.open("rb") as file:
                file.seek(self._offset)
                text = file.read()
        except OSError:  # Snakemake removes it before a retry
            return []
        complete = text if has_ended else text[: text.rfind(b"\n") + 1]
        self._offset += len(complete)
        return complete.decode(errors="replace").removesuffix("\n").split("\n") if complete else []
