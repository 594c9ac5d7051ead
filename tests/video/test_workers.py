import os
import time

import pytest

from capmill.runtime.errors import CapmillError
from capmill.video.container import DecodeHeartbeat, VideoDecodeError, check_readable
from capmill.video.workers import WorkerError, WorkerPool, map_capturing_errors, raise_worker_errors


def test_a_timeout_or_a_crash_fails_one_call_with_a_worker_error():
    with WorkerPool(1, timeout=60) as workers:
        assert workers.call(abs, -2) == 2
        workers.timeout = 0.2
        with pytest.raises(WorkerError, match=r"within 0\.2 seconds") as timeout_error:
            workers.call(time.sleep, 60)
        workers.timeout = 60
        with pytest.raises(WorkerError, match="died"):
            workers.call(os._exit, 9)
        assert workers.call(abs, -3) == 3
    with pytest.raises(CapmillError, match="Run again"):
        raise_worker_errors({"a.mp4": timeout_error.value})


def test_an_unreadable_file_raises_a_decode_error(tmp_path):
    (tmp_path / "page.mp4").write_text("<html>")
    with WorkerPool(1, 60) as workers, pytest.raises(VideoDecodeError):
        workers.call(check_readable, str(tmp_path / "page.mp4"))


def test_few_items_are_in_flight_and_results_keep_their_order():
    consumed = []
    results = map_capturing_errors(
        lambda n: n * n, (consumed.append(n) or n for n in range(1000)), threads=2
    )
    assert [next(results) for _ in range(3)] == [(0, 0), (1, 1), (2, 4)]
    assert len(consumed) < 20


def read_slowly(seconds):
    for _ in range(seconds * 20):
        DecodeHeartbeat.steps += 1
        time.sleep(0.05)
    return "finished"


def test_a_heartbeat_restarts_the_timeout():
    with WorkerPool(1, timeout=60) as workers:
        workers.call(read_slowly, 0)
        workers.timeout = 2
        assert workers.call(read_slowly, 3) == "finished"
        assert workers.call(abs, -2) == 2
