"""Computing the frame plans and the store keys of clips."""

from collections import defaultdict
from collections.abc import Mapping

from capmill.features.index import ClipLocation, FrameIndex, SampledClip
from capmill.runtime.progress import log
from capmill.storage.files import compute_content_digest
from capmill.video.container import VideoDecodeError
from capmill.video.plan import FramePlan, compute_feature_key, plan_spans
from capmill.video.workers import WorkerError, WorkerPool, map_capturing_errors, raise_worker_errors


def sample_clips(clips: Mapping[str, ClipLocation], points: int, workers: WorkerPool) -> FrameIndex:
    """Each file is read once, however many segments it has."""
    spans: dict[str, dict[str, tuple[float | None, float | None]]] = defaultdict(dict)
    for clip, (path, start, end) in clips.items():
        spans[path][clip] = start, end
    sampled, unreadable, worker_errors = {}, {}, {}

    def sample_file(path: str) -> tuple[str, list[FramePlan | VideoDecodeError]]:
        file_spans = list(spans[path].values())
        return compute_content_digest(path), workers.call(plan_spans, path, points, file_spans)

    for path, outcome in map_capturing_errors(sample_file, spans, workers.count):
        if isinstance(outcome, WorkerError):
            worker_errors[path] = outcome
            continue
        if isinstance(outcome, VideoDecodeError):
            outcome = "", [outcome] * len(spans[path])
        content, plans = outcome
        for clip, plan in zip(spans[path], plans, strict=True):
            if isinstance(plan, VideoDecodeError):
                log.warning(f"{clip} ({path}) {plan}")
                unreadable[clip] = str(plan)
            else:
                key = compute_feature_key(content, plan)
                sampled[clip] = SampledClip(content=content, key=key, plan=plan)
    raise_worker_errors(worker_errors)
    return FrameIndex(videos=sampled, unreadable=unreadable)
