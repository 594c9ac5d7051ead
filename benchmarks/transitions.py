"""`python -m benchmarks.transitions DATA SPLIT` measures the accuracy of shot detection.

The ffmpeg program joins the first 4 s of each clip of that split of msvd-part that has no cut there.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.shot_clips import find_first_shot_seconds, list_split_videos
from capmill.video.shots import find_shots

CLIP_SECONDS, TOLERANCE = 4, 0.5
_FILTERS = {  # of each clip, before a hard cut
    "cuts": "null",
    "side bars": "crop=126:224,pad=400:224:136:0",
    "portrait canvas": "scale=224:126,pad=224:400:0:136",
    "fades": "fade=in:d=1,fade=out:st=3:d=1",
}
_BLENDS = {"dissolves": "fade", "wipes": "wipeleft"}  # ffmpeg's xfade, for 1 s


def join_clips(clips: list[Path], style: str, path: Path) -> np.ndarray:
    """Return the start and end of each transition."""
    count, prepare = len(clips), "fps=25,scale=298:224,setsar=1,trim=end_frame=100"
    graph = "".join(
        f"[{i}:v]{prepare},{_FILTERS.get(style, 'null')},setsar=1[c{i}];" for i in range(count)
    )
    if style in _BLENDS:
        graph += "[c0]null" + "".join(
            f"[j{i}];[j{i}][c{i}]xfade={_BLENDS[style]}:1:{3 * i}" for i in range(1, count)
        )
        spans = 3 * np.arange(1, count)[:, None] + [0, 1]
    else:
        graph += "".join(f"[c{i}]" for i in range(count)) + f"concat={count}"
        spans = CLIP_SECONDS * np.arange(1, count)[:, None] + (
            [-1, 1] if style == "fades" else [0, 0]
        )
    inputs = [part for clip in clips for part in ("-t", "4.5", "-threads", "1", "-i", str(clip))]
    encoding = "-an -preset veryfast -pix_fmt yuv420p".split()
    command = [
        "ffmpeg",
        "-nostdin",
        "-v",
        "error",
        *inputs,
        "-filter_complex",
        graph,
        *encoding,
        path,
    ]
    if not path.exists():
        subprocess.run(command, check=True)
    return spans


def report_accuracy(style: str, path: Path, spans: np.ndarray) -> None:
    shots = find_shots(str(path))
    middles, starts = spans.mean(1), np.array([shot.start for shot in shots[1:]])
    found_count = (np.abs(middles[:, None] - starts) <= TOLERANCE).any(1).sum()
    stable = np.array([(shot.stable_start, shot.stable_end) for shot in shots])
    overlaps = (stable[:, 0] < spans[:, 1:] - 0.02) & (stable[:, 1] > spans[:, :1] + 0.02)
    print(
        f"{style:16} {len(spans)} joins: recall {found_count / len(spans):.1%}, precision "
        f"{found_count / len(starts):.1%}, {(~overlaps.any(1)).mean():.1%} wholly outside the stable spans",
        flush=True,
    )


def report_shot_counts(directory: Path, split: str) -> None:
    events = json.loads((directory / "events.json").read_bytes())
    paths = list_split_videos(directory, split)
    shots = [find_shots(str(path)) for path in paths]
    equal = [
        len(each) == events[path.stem]["shot_count"]
        for path, each in zip(paths, shots, strict=True)
    ]
    print(f"dream-part: the annotators' shot count on {sum(equal)} of {len(equal)} clips")


def main(data: Path, split: str, directory: Path) -> None:
    videos = list_split_videos(data / "msvd-part", split)
    clips = [path for path in videos if find_first_shot_seconds(path) > CLIP_SECONDS + 0.1]
    for style in (*_FILTERS, *_BLENDS):
        path = directory / f"{style}.mp4"
        report_accuracy(style, path, join_clips(clips, style, path))
    report_shot_counts(data / "dream-part", split)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), sys.argv[2], Path(temporary))
