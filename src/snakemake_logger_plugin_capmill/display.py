"""Snakemake's events, and the jobs' messages, as labelled lines above live bars."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.text import Text
from snakemake_interface_logger_plugins.common import LogEvent

from capmill.runtime.errors import escape_control_characters, format_truncated_list
from capmill.runtime.progress import ProgressBars, ProgressStatus, format_duration
from snakemake_logger_plugin_capmill.jobs import RunningJob

_POLL_SECONDS = 0.5
_STATUS_SECONDS = 120  # between one job's progress lines, where no bar can be drawn
_MAX_LINES = 40  # of one job; its log has the rest
# These rules print results, which are shown in full when the job has succeeded.
_RESULT_RULES = ("result", "table", "report", "collect")
_INTERRUPTED = "Terminating processes on user request"
# During a run, an info message of Snakemake's is shown only if it contains one of these.
_SHOWN = ("Nothing to be done", "onda environment ", "Waiting at most", "Will exit", _INTERRUPTED)
# These messages duplicate other output, or accompany every command.
_IGNORED = (
    "Assuming unrestricted shared filesystem",
    "Building DAG",
    "Exiting because a job execution failed",
    "At least one job did not complete successfully",
    "RuleException:\nCalledProcessError",
)
_UNKNOWN_CAUSE = "It gave no reason. It may have been killed at a memory or time limit."


class Display:
    def __init__(self, colour: bool = True) -> None:
        self._bars, self._can_draw = ProgressBars(colour), ProgressBars.can_draw()
        self._running: dict[int, RunningJob] = {}
        self._failed: dict[int, RunningJob] = {}
        self._line_counts: Counter[RunningJob] = Counter()
        self._status_times: dict[RunningJob, float] = {}
        self._is_run = self._is_interrupted = False
        self._planned, self._done, self._start_time = 0, 0, time.time()
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._poll_until_closed, daemon=True).start()

    def handle(self, record: Any) -> None:
        """`record` is a log record of Snakemake's, with the attributes of its event."""
        with self._lock:
            match getattr(record, "event", None):
                case LogEvent.WORKFLOW_STARTED:
                    self._is_run = True
                case LogEvent.RUN_INFO:
                    self._show_plan(record.stats)
                case LogEvent.JOB_INFO:
                    self._start_job(record)
                case LogEvent.JOB_FINISHED:
                    self._finish_job(record.job_id)
                case LogEvent.JOB_ERROR:
                    self._fail_job(record.jobid, record.rule_msg, record.log)
                case LogEvent.GROUP_ERROR:
                    for job in record.job_error_info:
                        self._fail_job(job["jobid"], record.getMessage(), job["log"])
                case None | LogEvent.ERROR:
                    self._forward_record(record)

    def poll(self) -> None:
        with self._lock:
            if self._can_draw and self._running:
                text = f"{self._done} of {self._planned} done, {self._format_elapsed_time()}"
                status = ProgressStatus(text, self._done / max(self._planned, 1))
                self._bars.show(self, "all jobs", status)
            for job in self._running.values():
                if job.rule not in _RESULT_RULES:
                    self._show_messages(job, job.read_messages())
                self._show_status(job)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with self._lock:
            self._running.clear()
            self._bars.close()
            jobs = _format_job_count(self._planned)
            if self._failed:
                logs = format_truncated_list([str(j.log or j.name) for j in self._failed.values()])
                summary = f"{len(self._failed)} of {jobs} failed"
                self._print(f"{summary}. Finished work is kept. See {logs}", "bold red")
            elif self._done < self._planned:
                summary = f"Stopped after {self._done} of {jobs}"
                self._print(f"{summary}. The same command goes on from there.")
            elif self._planned:
                self._print(f"Finished in {self._format_elapsed_time()}.", "green")

    def _format_elapsed_time(self) -> str:
        return format_duration(time.time() - self._start_time)

    def _poll_until_closed(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.poll()

    def _show_plan(self, counts: dict[str, int]) -> None:
        rules = {rule: count for rule, count in counts.items() if rule not in ("total", "targets")}
        self._planned = sum(rules.values())
        if rules:
            listed = (rule if count == 1 else f"{rule} ({count})" for rule, count in rules.items())
            self._print(f"Plan: {_format_job_count(self._planned)}: {', '.join(listed)}")

    def _start_job(self, record: Any) -> None:
        if record.rule_name == "targets":  # it prints its list itself
            return
        self._remove_job(record.jobid)  # an attempt that left no output has no end event
        log = Path(record.log[0]) if record.log else None
        job = RunningJob(record.rule_name, record.wildcards, log, record.created)
        self._running[record.jobid], self._status_times[job] = job, time.monotonic()
        if self._failed.pop(record.jobid, None):
            self._print("Trying again.", label=job.name)

    def _remove_job(self, job_id: int) -> RunningJob | None:
        job = self._running.pop(job_id, None)
        self._bars.hide(job)
        return job

    def _finish_job(self, job_id: int) -> None:
        if not (job := self._remove_job(job_id)):
            return
        self._done += 1
        lines = job.read_messages(has_ended=True) + job.error_lines
        if job.rule not in _RESULT_RULES:
            self._show_messages(job, lines)
        elif lines:
            first, *rest = [f"{job.name}:", *lines] if job.rule == "table" else lines
            self._print(first, "bold")
            for line in rest:
                self._print(line)

    def _fail_job(self, job_id: int, reason: str | None, logs: list[str]) -> None:
        """`reason` is the executor's message, such as a scheduler's reason for ending the job."""
        if not (job := self._remove_job(job_id)):  # Snakemake reports each failure twice
            return
        self._show_messages(job, job.read_messages(has_ended=True))
        if self._is_interrupted:
            return
        self._failed[job_id] = job
        log_note = f" Its log is {' and '.join(map(str, logs))}" if logs else ""
        self._print(f"Failed.{log_note}", "bold red", job.name)
        self._print(job.format_error() or reason or _UNKNOWN_CAUSE, "red")

    def _show_messages(self, job: RunningJob, lines: list[str]) -> None:
        for line in lines:
            self._line_counts[job] += 1
            if self._line_counts[job] <= _MAX_LINES:
                self._print(line, label=job.name)
            elif self._line_counts[job] == _MAX_LINES + 1:
                self._print(f"The rest is in {job.log}", label=job.name)

    def _show_status(self, job: RunningJob) -> None:
        if self._can_draw:
            self._bars.show(job, job.name, job.read_status())
        elif time.monotonic() - self._status_times[job] > _STATUS_SECONDS and job.has_started:
            self._status_times[job], status = time.monotonic(), job.read_status()
            done = "running for" if status.share is None else f"{status.share:.0%},"
            self._print(f"{done} {status.text}", label=job.name)

    def _forward_record(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        self._is_interrupted |= text.startswith(_INTERRUPTED)
        if any(part in text for part in _IGNORED):
            return
        if record.levelno >= logging.WARNING:
            self._print(text, "red" if record.levelno >= logging.ERROR else "yellow")
        elif not self._is_run or any(part in text for part in _SHOWN):
            self._print(text)

    def _print(self, text: str, style: str = "", label: str = "") -> None:
        line = Text.assemble(
            (escape_control_characters(f"{label}: ") if label else "", "cyan"),
            (escape_control_characters(text), style),
        )
        with suppress(OSError, SystemExit):  # the run continues on a closed pipe
            self._bars.console.print(line)


def _format_job_count(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"
