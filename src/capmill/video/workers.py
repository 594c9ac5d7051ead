"""Worker processes for every operation on a video file.

A decoder can hang or crash on a bad file, and decord must not share a process with CUDA. The
workers are fresh interpreters: unlike multiprocessing's, they never import the caller's main
module, so a user's script needs no `__main__` guard. They exit when their parent's pipe closes.
The timeout restarts whenever a worker makes progress, so a long video does not exceed it.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, Self, TypeVar

from capmill.runtime.errors import CapmillError
from capmill.runtime.prefetch import prefetch_map
from capmill.video import pipes
from capmill.video.container import DecodeHeartbeat, VideoDecodeError

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerError(CapmillError):
    """The worker timed out or crashed, which does not imply that the file is damaged."""


class _Worker:
    def __init__(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with child_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_socket.fileno())],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # decord's FFmpeg is noisy; errors use the pipe
                env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.pipe = Connection(parent_socket.detach())

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class WorkerPool:
    """`call` is thread-safe. Processes start lazily."""

    def __init__(self, count: int, timeout: float) -> None:
        self.count, self.timeout = count, timeout
        self._idle: LifoQueue[_Worker | None] = LifoQueue()
        self._started: list[_Worker] = []
        self._is_closed = False
        for _ in range(count):
            self._idle.put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        for worker in self._started:
            worker.stop()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        worker = self._idle.get()
        try:
            if self._is_closed:  # a prefetch thread may outlive its consumer
                raise WorkerError("was not read, because the run ended")
            if worker is None:
                worker = _Worker()
                self._started.append(worker)
            worker.pipe.send((function, arguments))
            reply = None
            while reply is None:  # None is a heartbeat
                if not worker.pipe.poll(self.timeout):
                    raise TimeoutError
                reply = pipes.receive_message(worker.pipe)
            result, error = reply
        except (EOFError, OSError) as failure:
            if worker is None:
                raise
            worker.stop()
            worker = None
            if isinstance(failure, TimeoutError):
                raise WorkerError(f"was not read within {self.timeout:g} seconds") from None
            raise WorkerError("was being read by a worker process that died") from None
        finally:
            self._idle.put(worker)
        if error is not None:
            raise error
        return result

    def call_with_retry(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Any exception in the worker becomes an error of that video alone."""
        try:
            try:
                return self.call(function, *arguments)
            except WorkerError:  # the kernel may have killed it for another video's memory
                return self.call(function, *arguments)
        except (VideoDecodeError, WorkerError):
            raise
        except UnicodeEncodeError as error:
            message = "has a path that is not valid UTF-8, and must be renamed"
            raise VideoDecodeError(message) from error
        except Exception as error:
            reason = getattr(error, "strerror", None) or repr(error)
            raise WorkerError(f"could not be read ({reason})") from error


def map_capturing_errors(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[tuple[Item, Result | VideoDecodeError | WorkerError]]:
    """Yield each item with its result or its error, in order, with a bounded prefetch."""

    def call_function(item: Item) -> tuple[Item, Result | VideoDecodeError | WorkerError]:
        try:
            return item, function(item)
        except (VideoDecodeError, WorkerError) as error:
            return item, error

    return prefetch_map(call_function, items, threads)


def raise_worker_errors(failures: dict[str, WorkerError]) -> None:
    """Fail the job, so that nothing records these videos as unreadable."""
    if failures:
        lines = "".join(f"\n  {path} {failure}" for path, failure in failures.items())
        raise CapmillError(
            f"A worker failed on these videos:{lines}\nRun again to retry only these. If it "
            "happens again, give the job more memory, raise `machine.video_seconds`, or "
            "remove the file."
        )


def _watch_parent(parent_pid: int, send_message: Callable[[None], None]) -> None:
    """Send heartbeats, and exit when the parent dies, even if a decoder is blocked."""
    reported = DecodeHeartbeat.steps
    while os.getppid() == parent_pid:
        if reported != (reported := DecodeHeartbeat.steps):
            with suppress(OSError):
                send_message(None)
        time.sleep(0.25)
    os._exit(1)


def _serve_requests(pipe: Connection) -> None:
    send_lock = threading.Lock()

    def send_message(message: Any) -> None:
        with send_lock:
            pipes.send_message(pipe, message)

    threading.Thread(target=_watch_parent, args=[os.getppid(), send_message], daemon=True).start()
    while True:
        function, arguments = pipe.recv()
        try:
            reply: tuple[Any, Exception | None] = function(*arguments), None
        except Exception as error:  # the caller raises it
            reply = None, error
        send_message(reply)


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
