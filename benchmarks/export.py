"""Cutting a recording's shots, against `scenedetect split-video`: x264 `veryfast`, CRF 22 and AAC."""

import subprocess
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data import get_input_paths
from benchmarks.footage import RATE, join_videos
from benchmarks.workloads import Side
from capmill.collections.export.clips import ExportClip, encode_missing_clips
from capmill.datasets.matching import list_video_files
from capmill.datasets.spans import Span
from capmill.settings.collection import EncodingSettings
from capmill.settings.machine import count_usable_cores
from capmill.video.timeline import read_timeline

_SOURCE_COUNT, _SIZE, _SHOT_FRAMES = 120, (640, 360), 75


def build_export_side(ours: bool, scratch: Path) -> Side:
    if not (path := scratch / "export.mp4").exists():
        clips = [
            clip for _, clip in islice(list_video_files([str(get_input_paths()[1])]), _SOURCE_COUNT)
        ]
        join_videos(clips, scratch / "silent.mp4", _SIZE, 50)
        inputs = ["-i", scratch / "silent.mp4", "-f", "lavfi", "-i", "anoisesrc=c=pink:a=0.1"]
        options = "-c:v copy -ac 2 -shortest".split()
        subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *inputs, *options, path], check=True)
    frame_count = len(read_timeline(str(path)).times)
    starts = range(0, frame_count, _SHOT_FRAMES)
    (scenes := scratch / "scenes.csv").write_text(
        "\n".join(["Start Frame", *(str(s + 1) for s in starts)])
    )

    def cut_shots() -> int:
        with TemporaryDirectory(dir=scratch) as directory:
            if ours:
                spans = [Span(start / RATE, (start + _SHOT_FRAMES) / RATE) for start in starts]
                clips = [
                    ExportClip("", str(path), s, Path(directory, f"{s.start}.mp4"), {})
                    for s in spans
                ]
                encode_missing_clips(clips, EncodingSettings(crf=22), count_usable_cores())
            else:
                command = [
                    "-m",
                    "scenedetect",
                    "-q",
                    "-i",
                    path,
                    "load-scenes",
                    "-i",
                    scenes,
                    "split-video",
                ]
                subprocess.run([sys.executable, *command, "-o", directory], check=True)
            assert len(list(Path(directory).glob("*.mp4"))) == len(starts)
        return frame_count

    return Side(cut_shots)
