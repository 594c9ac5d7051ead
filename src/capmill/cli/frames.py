"""capmill frames"""

import os
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.machine import Machine
from capmill.storage.files import write_atomically
from capmill.video.container import VideoDecodeError, is_frame_directory
from capmill.video.frames import read_frames
from capmill.video.plan import FramePlan, plan_windows
from capmill.video.workers import WorkerError, WorkerPool

MAX_FRAMES = 10_000


def run(video: str, count: int, out: Path) -> None:
    if not 1 <= count <= MAX_FRAMES:
        raise CapmillError(f"--count must be from 1 to {MAX_FRAMES:,}, not {count}.")
    if not (os.path.isfile(video) or is_frame_directory(video)):
        raise CapmillError(f"There is no file, or directory of numbered images, at {video}.")
    if os.path.lexists(out) and not out.is_dir():
        raise CapmillError(f"--out must be a directory, and {out} is not one.")
    if out.exists() and out.samefile(video):
        raise CapmillError(f"Writing into {out} would change that video. Choose another --out.")
    try:
        with WorkerPool(1, Machine().video_seconds) as workers:
            lines, faults = workers.call(save_frames, video, count, out)
    except (VideoDecodeError, WorkerError) as error:
        raise CapmillError(f"{video} {error}.") from None
    print(*lines, sep="\n")
    if faults:
        log.warning(f"Warning: {video} is damaged: {'; '.join(sorted(set(faults)))}.")


def save_frames(video: str, count: int, out: Path) -> tuple[list[str], list[str]]:
    (plan,) = plan_windows(video, count)
    paths = [out / f"{point:04}.png" for point in range(count)]
    existing = {point for point, path in enumerate(paths) if os.path.lexists(path)}
    faults = list(plan.faults)
    for point, png in _encode_frames(plan, existing, faults):
        if not paths[point].is_file() or paths[point].read_bytes() != png:
            raise CapmillError(
                f"{paths[point]} is already there and is not this frame, so nothing was written. "
                "Give --out another directory, or move the numbered images out of this one."
            )
    for point, png in _encode_frames(plan, set(range(count)) - existing, faults):
        with write_atomically(paths[point]) as temporary:
            temporary.write_bytes(png)
    rows = zip(paths, plan.frames, plan.times, strict=True)
    return [f"{path}  frame {index}  {time:.3f} s" for path, index, time in rows], faults


def _encode_frames(
    plan: FramePlan, points: set[int], faults: list[str]
) -> Iterator[tuple[int, bytes]]:
    points_by_frame: dict[int, list[int]] = {}
    for point in sorted(points):
        points_by_frame.setdefault(plan.frames[point], []).append(point)
    images = read_frames(plan, list(points_by_frame), faults)
    for image, frame_points in zip(images, points_by_frame.values(), strict=True):
        image.save(png := BytesIO(), "PNG", compress_level=1)
        yield from ((point, png.getvalue()) for point in frame_points)
