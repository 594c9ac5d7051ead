"""What the review page reads and changes. Every method is thread-safe."""

import os
import threading
from pathlib import Path, PurePath

from pydantic import BaseModel, Field

from capmill.collections.corrections import Correction, Status, normalise_name
from capmill.collections.page import to_page_row
from capmill.collections.search import ClipSearcher, Order
from capmill.datasets.layouts.base import format_cell
from capmill.datasets.spans import format_clip_id
from capmill.runtime.errors import CapmillError
from capmill.settings.collection import MAX_EXPORT_SECONDS, EncodingSettings
from capmill.storage.files import Json
from capmill.video.encoding import encode_clip
from capmill.video.workers import WorkerPool

MAX_CAPTION_LENGTH = 10_000
_PREVIEW = EncodingSettings(size=480, crf=26)
_MAX_PREVIEW_COUNT = 50


class Decision(BaseModel):
    review: Status | None  # None withdraws the clip's correction
    caption: str | None = Field(None, max_length=MAX_CAPTION_LENGTH)


class ConflictError(CapmillError):
    """The clip's state is not the one that the page last saw."""


class ReviewSession:
    def __init__(
        self, title: str, searcher: ClipSearcher, videos: str, workers: WorkerPool, previews: Path
    ) -> None:
        self.title, self.searcher, self.videos = title, searcher, videos
        self.workers, self.previews, self._lock = workers, previews, threading.Lock()
        searcher.refresh_corrections()

    @property
    def clip_count(self) -> int:
        return len(self.searcher.videos)

    def summarise_collection(self) -> Json:
        with self._lock:
            self.searcher.refresh_corrections()
            videos = {
                v
                for v, is_failed in zip(self.searcher.videos, self.searcher.is_failed, strict=True)
                if not is_failed
            }
            parents = {os.path.dirname(video) for video in videos}
            directories = {str(p) for parent in parents for p in PurePath(parent, "x").parents}
            return {
                "clipCount": int((~self.searcher.is_failed).sum()),
                "videoCount": len(videos),
                "failureCount": int(self.searcher.is_failed.sum()),
                "reviewCount": len(self.searcher.reviews),
                "unmatched": self.searcher.list_unmatched_corrections(),
                "directories": sorted(directories - {os.curdir}),
            }

    def list_indices(self, query: str, order: Order, directory: str) -> list[int]:
        with self._lock:
            self.searcher.refresh_corrections()
            return self.searcher.list_clips(query, order, directory).tolist()

    def read_clips(self, indices: list[int]) -> list[Json]:
        with self._lock:
            self.searcher.refresh_corrections()
            return [
                to_page_row(self.searcher.read_row(index)) | {"index": index} for index in indices
            ]

    def read_thumbnail(self, index: int) -> bytes | None:
        with self._lock:
            return self.searcher.read_thumbnail(index)

    def save_decision(self, index: int, expected: Decision, decision: Decision) -> int:
        """Return the number of reviewed clips, once the decision is on disk."""
        searcher, file = self.searcher, self.searcher.corrections_file
        with self._lock, file.hold_lock():
            searcher.refresh_corrections()
            row, (model_row, _) = searcher.read_row(index), searcher.read_model_row(index)
            if (row.review, row.caption) != (expected.review, expected.caption):
                raise ConflictError(
                    "This clip was changed in another tab, or in the corrections file."
                )
            text = format_cell(decision.caption) if decision.review != "rejected" else ""
            if row.error or (decision.review in ("accepted", "corrected") and not text):
                raise CapmillError("The clip has no caption. Write one, or reject the clip.")
            span = row.span if searcher.is_segmented else None
            earlier = searcher.find_exclusive_correction(index)  # its times may differ slightly
            model_caption = (earlier and earlier.model_caption) or model_row.caption or ""
            correction = decision.review and Correction(
                row.video, span, decision.review, text, model_caption
            )
            replaced_id = (
                earlier.clip_id if earlier else format_clip_id(normalise_name(row.video), span)
            )
            file.replace_correction(replaced_id, correction)
            searcher.refresh_corrections()
            return len(searcher.reviews)

    def locate_video(self, index: int) -> str:
        """Only a file that the collection lists can be served."""
        with self._lock:
            row, _ = self.searcher.read_model_row(index)
        if row.error or not os.path.exists(path := os.path.join(self.videos, row.video)):
            raise FileNotFoundError(f"{row.video} is missing from {self.videos}, or is no video.")
        return path

    def transcode_clip(self, index: int) -> Path:
        """The clip as H.264, up to MAX_EXPORT_SECONDS of it."""
        path, preview = self.locate_video(index), self.previews / f"{index}.mp4"
        with self._lock:
            start, end = self.searcher.read_model_row(index)[0].span
            by_age = sorted(self.previews.glob("*.mp4"), key=os.path.getmtime)
            for stale in by_age[:-_MAX_PREVIEW_COUNT]:
                stale.unlink()
        if not preview.exists():
            span = start, min(end, start + MAX_EXPORT_SECONDS)
            self.workers.call_with_retry(encode_clip, path, span, preview, _PREVIEW)
        return preview
