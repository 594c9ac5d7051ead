"""Finding shots: capmill against the `scenedetect` command, each started afresh on one file."""

from __future__ import annotations

import subprocess
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import av

from benchmarks.data import get_input_paths
from benchmarks.footage import join_videos
from capmill.datasets.matching import list_video_files
from capmill.settings.machine import count_usable_cores
from capmill.video.shots import find_shots
from capmill.video.workers import WorkerPool

if TYPE_CHECKING:
    from benchmarks.workloads import Side

_CLIPS, _SIZE, _FRAMES_EACH = 200, (640, 360), 50


def build_shots_side(ours: bool, scratch: Path) -> Side:
    from benchmarks.workloads import Side  # here, because it imports this module

    if not (path := scratch / "joined.mp4").exists():
        clips = [clip for _, clip in islice(list_video_files([str(get_input_paths()[1])]), _CLIPS)]
        join_videos(clips, path, _SIZE, _FRAMES_EACH)
    with av.open(path) as recording:
        frames = recording.streams.video[0].frames

    def turn() -> int:
        if ours:
            with WorkerPool(1, 600) as workers:
                workers.call(find_shots, str(path), count_usable_cores())
        else:
            command = ["scenedetect", "--quiet", "--input", str(path), "detect-adaptive"]
            subprocess.run([sys.executable, "-m", *command], check=True, cwd=scratch)
        return frames

    return Side(turn)
