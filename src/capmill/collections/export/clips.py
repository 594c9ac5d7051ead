"""Which clips an export keeps, and their encoded files."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from capmill.collections.rows import JournalRecord
from capmill.datasets.spans import Span
from capmill.runtime.progress import Progress
from capmill.settings.collection import EncodingSettings, ExportSettings
from capmill.settings.machine import Machine
from capmill.storage.files import Json, compute_digest
from capmill.video.encoding import encode_clip
from capmill.video.thumbnails import MAX_SKIP_SECONDS
from capmill.video.workers import WorkerError, WorkerPool, map_capturing_errors, raise_worker_errors

_ENCODING_VERSION = 1  # increment it when a clip would be encoded differently
_MIN_SECONDS = 0.1  # of a shot that remains without its transitions


@dataclass(frozen=True)
class ExportClip:
    key: str  # the stem of its exported files
    path: str  # of the source video
    span: Span
    encoded: Path
    metadata: Json  # with its `caption`


@dataclass(frozen=True)
class ClipSelector:
    settings: ExportSettings
    videos: str  # the collection's directory
    has_shots: bool
    directory: Path  # of the encoded files

    def select_clips(
        self, records: Iterable[JournalRecord], removed: Counter[str]
    ) -> Iterator[ExportClip]:
        """Each other clip is counted in `removed`, under the first filter that it fails."""
        encoding = self.settings.get_encoding().to_dict()
        for record in records:
            if reason := self._find_removal_reason(record):
                removed[reason] += 1
                continue
            row, span = record.caption, self._get_stable_span(record)
            digest = compute_digest([_ENCODING_VERSION, row.video, record.version, span, encoding])
            metadata = {
                "caption": " ".join(f"{self.settings.caption_prefix} {row.caption}".split()),
                "origin": row.clip_id,
                "duration": round(span.end - span.start, 3),
                "confidence": row.confidence,
                "motion": row.motion,
                "flags": " ".join(row.flags),
                "review": row.review or "",
                "transcript": row.transcript or "",
            }
            # A source's name could leave the directory, or look like a split's name to a loader.
            key, path = compute_digest(row.clip_id)[:16], os.path.join(self.videos, row.video)
            yield ExportClip(key, path, span, self.directory / f"{digest}.mp4", metadata)

    def _get_stable_span(self, record: JournalRecord) -> Span:
        start, end = record.stable_span or record.caption.span
        # Release 0.2 placed a cut up to MAX_SKIP_SECONDS late.
        is_inexact = self.has_shots and not record.stable_span and record.index + 1 < record.count
        return Span(start, end - MAX_SKIP_SECONDS * is_inexact)

    def _find_removal_reason(self, record: JournalRecord) -> str | None:
        row, limits = record.caption, self.settings
        if row.error or row.motion is None:
            return "unreadable"
        start, end = self._get_stable_span(record)
        duration = round(end - start, 3)
        failures = {
            "rejected": row.review == "rejected",
            **{flag: flag not in limits.keep_flags for flag in row.flags},
            "no caption": not row.caption,
            "transition": duration < min(_MIN_SECONDS, row.duration),
            "min_duration": duration < limits.min_duration,
            "max_duration": duration > limits.max_duration,
            "min_motion": row.motion < limits.min_motion,
            "max_motion": row.motion > limits.max_motion,
            "min_confidence": not row.review and (row.confidence or 0) < limits.min_confidence,
        }
        return next((name for name, has_failed in failures.items() if has_failed), None)


def encode_missing_clips(
    clips: Sequence[ExportClip], settings: EncodingSettings, threads: int
) -> dict[str, str]:
    """Return the error of each clip, by its origin, that could not be decoded."""
    missing = [clip for clip in clips if not clip.encoded.exists()]
    progress = Progress("encoding", "clips", len(missing))
    errors, worker_errors = {}, {}
    with WorkerPool(threads, Machine.from_environment().video_seconds) as workers:

        def encode_file(clip: ExportClip) -> None:
            workers.call_with_retry(encode_clip, clip.path, clip.span, clip.encoded, settings)
            clip.encoded.chmod(0o444)  # the export links to it, so an edit would change both

        for clip, error in map_capturing_errors(encode_file, missing, threads):
            if isinstance(error, WorkerError):
                worker_errors[clip.path] = error
            elif error:
                errors[clip.metadata["origin"]] = str(error)
            progress.advance()
    raise_worker_errors(worker_errors)
    return errors
