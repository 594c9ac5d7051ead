"""Adding to a shard's records what they lack, so that a new feature recaptions nothing."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from capmill.collections.journal import Journal
from capmill.collections.rows import CaptionOptions, JournalRecord
from capmill.collections.videos import VideoFile
from capmill.inference.record_details import add_statistics
from capmill.runtime.errors import format_truncated_list
from capmill.runtime.progress import Progress, log
from capmill.video.frame_statistics import decode_with_statistics
from capmill.video.segments import plan_row
from capmill.video.workers import WorkerPool, map_capturing_errors

_SAVE_SECONDS = 60  # between rewrites of the journal
Update = Callable[[JournalRecord, VideoFile], JournalRecord]


class RecordCompleter:
    def __init__(
        self,
        journal: Journal,
        videos: Mapping[str, VideoFile],
        options: CaptionOptions,
        workers: WorkerPool,
    ) -> None:
        self.journal, self.videos, self.options, self.workers = journal, videos, options, workers
        self.records = list(journal)

    def add_statistics(self, point_count: int) -> None:
        """To the records of release 0.2, from the frames that the model saw."""

        def update(record: JournalRecord, video: VideoFile) -> JournalRecord:
            plan = self.workers.call_with_retry(
                plan_row, video.path, point_count, *record.caption.span
            )
            *_, statistics = self.workers.call_with_retry(decode_with_statistics, plan, [], True)
            identified = replace(record, caption=record.caption.with_clip_id(self.options))
            return add_statistics(identified, plan, statistics)

        self._update_records(
            "measuring",
            self._find_incomplete_indices(lambda r: not r.fingerprint),
            update,
            self.workers.count,
        )

    def add_transcripts(self) -> None:
        from capmill.inference.speech import Transcriber

        key, log_path = self.options.get_speech_key(), self.journal.speech_log
        if indices := self._find_incomplete_indices(lambda record: record.speech_key != key):
            transcriber = Transcriber(self.options, self.workers, log_path)

            def update(record: JournalRecord, video: VideoFile) -> JournalRecord:
                return record.with_words(transcriber.get_words(video, *record.caption.span), key)

            self._update_records("transcribing", indices, update, 1)
        log_path.unlink(missing_ok=True)

    def add_embeddings(self, device_name: str) -> None:
        if indices := self._find_incomplete_indices(
            lambda r: not r.embedding and "blank" not in r.caption.flags
        ):
            from capmill.inference.embedding import open_frame_embedder  # imports torch

            with open_frame_embedder(device_name, self.workers) as embed_frames:

                def update(record: JournalRecord, video: VideoFile) -> JournalRecord:
                    return replace(record, embedding=embed_frames(video.path, record.caption.span))

                self._update_records("indexing", indices, update, self.workers.count)

    def _find_incomplete_indices(self, is_incomplete: Callable[[JournalRecord], bool]) -> list[int]:
        return [
            index
            for index, record in enumerate(self.records)
            if (video := self.videos.get(record.caption.video))
            and video.version == record.version
            and not record.caption.error
            and is_incomplete(record)
        ]

    def _update_records(self, label: str, indices: list[int], update: Update, threads: int) -> None:
        def update_record(index: int) -> JournalRecord:
            return update(record := self.records[index], self.videos[record.caption.video])

        if not indices:
            return
        progress, save_time = Progress(label, "clips", len(indices)), time.monotonic()
        failures: dict[str, None] = {}
        try:
            for index, outcome in map_capturing_errors(update_record, indices, threads):
                if isinstance(outcome, JournalRecord):
                    self.records[index] = outcome
                else:
                    failures[f"{self.records[index].caption.video} {outcome}"] = None
                progress.advance()
                if time.monotonic() - save_time > _SAVE_SECONDS:
                    self.journal.write(self.journal.read_header(), self.records)
                    save_time = time.monotonic()
        finally:
            self.journal.write(self.journal.read_header(), self.records)
        if failures:
            log.warning(
                f"Warning: {label} failed for some clips: {format_truncated_list(failures)}."
            )
