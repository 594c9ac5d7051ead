"""Caption a collection of tiny videos, killed ten times, and compare with an unbroken run.

    python scripts/kill_collection.py [VIDEOS]

Each kill is a SIGKILL of the whole workflow, at a seeded moment after one more eleventh of the
videos is done. The tiny model of the tests captions them. At the end, a run with nothing to do is
timed.
"""

import io
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
from demo_project import make_project

KILLS, KINDS = 10, 500
MODEL = Path(__file__).resolve().parents[1] / "tests/released/format1/results/tiny/rsfd/seed0/model"
TABLE = "results/archive_captions.csv"
RESUME = [sys.executable, "-m", "capmill", "resume", "--cores", "2", TABLE]


def encode_tiny_video(rng: random.Random) -> bytes:
    """Two frames of a coloured square on a coloured ground."""
    image = np.full((32, 32, 3), list(rng.randbytes(3)), np.uint8)
    image[8:24, 8:24] = list(rng.randbytes(3))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream: Any = container.add_stream("libx264", 2, {"threads": "1"}, width=32, height=32)
        for frame in (image, np.roll(image, 4, axis=1)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def write_videos(directory: Path, count: int, rng: random.Random) -> None:
    """They repeat after a while. capmill knows videos by name, so each is captioned all the same."""
    kinds = [encode_tiny_video(rng) for _ in range(min(count, KINDS))]
    for number in range(count):
        path = directory / f"{number // 1000:03}/{number:06}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(kinds[number % KINDS])
    (directory / "broken.mp4").write_text("<html>")


class JournalCounter:
    """Of the clips in a project's journals. It reads only those that have changed."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.known: dict[Path, tuple[int, int]] = {}

    def __call__(self) -> int:
        for path in self.project.glob("cache/captions/*/*.jsonl"):
            with suppress(FileNotFoundError):
                if self.known.get(path, (0, 0))[0] != (size := path.stat().st_size):
                    self.known[path] = size, path.read_bytes().count(b'"video":')
        return sum(clips for _, clips in self.known.values())


def kill_after(project: Path, done: JournalCounter, clips: int, delay: float) -> None:
    output = subprocess.DEVNULL
    with subprocess.Popen(
        RESUME, cwd=project, start_new_session=True, stdout=output, stderr=output
    ) as run:
        while run.poll() is None and done() < clips:
            time.sleep(0.05)
        time.sleep(delay)
        assert run.poll() is None, "the run ended before it could be killed"
        os.killpg(run.pid, signal.SIGKILL)


def time_run(project: Path, label: str) -> str:
    start_time, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    run = subprocess.run(RESUME, cwd=project, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{label}: {time.monotonic() - start_time:.1f} s, and {cpu:.1f} s of CPU", flush=True)
    return run.stdout + run.stderr


def main(work_directory: Path, count: int) -> None:
    rng = random.Random(0)
    write_videos(work_directory / "videos", count, rng)
    config = {"collections": {"archive": {"videos": "../videos", "model": str(MODEL)}}}
    uninterrupted, killed = (
        make_project(work_directory / name, config) for name in ("unbroken", "killed")
    )
    time_run(uninterrupted, f"{count:,} videos, unbroken")
    done = JournalCounter(killed)
    for kill in range(1, KILLS + 1):
        kill_after(killed, done, count * kill // (KILLS + 1), rng.uniform(0, 0.2))
        print(f"kill {kill}: {done():,} videos done", flush=True)
    time_run(killed, "the rest")
    table = (killed / TABLE).read_bytes()
    assert table == (uninterrupted / TABLE).read_bytes(), (
        "the table differs from the unbroken run's"
    )
    assert table.count(b"\n") == count + 2, "besides the header and broken.mp4, a row is a video"
    files = sum(
        path.is_file() for top in ("results", "cache") for path in (killed / top).rglob("*")
    )
    print(f"the same table; results/ and cache/ hold {files:,} files")
    assert "Nothing to be done" in time_run(killed, "nothing to be done")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 50_000)
