"""capmill shots"""

import json

from capmill.cli.caption import escape_field, read_paths
from capmill.collections.rows import CaptionOptions
from capmill.collections.videos import VideoFile, list_videos
from capmill.datasets.spans import round_span
from capmill.runtime.progress import log
from capmill.settings.machine import Machine, count_usable_cores
from capmill.video.container import VideoDecodeError
from capmill.video.shots import Shot, find_shots
from capmill.video.workers import WorkerPool, map_capturing_errors


def run(names: list[str], min_shot: float | None, as_json: bool) -> int:
    min_seconds = CaptionOptions(shots=True, min_shot=min_shot).get_min_shot()
    videos, cores = list_videos(read_paths(names)), count_usable_cores()
    worker_count = max(1, min(cores, len(videos)))
    rows, failure_count = [], 0
    with WorkerPool(worker_count, Machine.from_environment().video_seconds) as workers:

        def split_video(video: VideoFile) -> list[Shot]:
            if video.version is None:
                raise VideoDecodeError(video.error_message)
            return workers.call_with_retry(
                find_shots, video.path, cores // worker_count, min_seconds
            )

        for video, outcome in map_capturing_errors(split_video, videos, worker_count):
            if isinstance(outcome, Exception):
                log.error(f"Failed: {video.name} {outcome}.")
                failure_count += 1
                continue
            for start, end in (round_span(shot.start, shot.end) for shot in outcome):
                rows.append({"video": video.name, "start": start, "end": end})
                if not as_json:
                    print(f"{escape_field(video.name)}\t{start:.3f}\t{end:.3f}", flush=True)
    if as_json:
        print(json.dumps(rows, indent=1))
    return int(failure_count > 0)
