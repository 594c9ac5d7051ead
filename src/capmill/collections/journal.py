"""The append-only log of finished captions, from which an interrupted run resumes.

The header line identifies the model and the options. Each further line is one batch, so a killed
run leaves only complete batches, and a resumed run has the same batch boundaries.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from capmill.collections.rows import CaptionOptions, JournalRecord, SpokenWord, parse_caption
from capmill.collections.videos import VideoFile
from capmill.datasets.spans import Span
from capmill.runtime.errors import CapmillError
from capmill.settings.collection import DEFAULT_MIN_SHOT_SECONDS
from capmill.storage.files import Json, compute_digest, write_atomically
from capmill.storage.migrations import migrate_journal_record

# Increment this when a change makes new captions incompatible with stored ones.
_CAPTIONS_VERSION = 1
FORMAT = 2  # a header without `format` is format 1


def compute_journal_key(model: str, options: CaptionOptions) -> str:
    """Hash all that the records depend on, except the videos. Shots are merged after reading."""
    values = {name: getattr(options, name) for name in ("shots", "alternatives", "category")}
    values |= {"merge": True, "every": options.every and float(options.every)}
    # Later options are omitted at their defaults, so that the keys of release 0.2 stay valid.
    if options.get_min_shot() != DEFAULT_MIN_SHOT_SECONDS:
        values["min_shot"] = options.get_min_shot()
    if options.speech_context:
        values["speech"] = options.get_speech_key()
    return compute_digest([_CAPTIONS_VERSION, model, values])


@dataclass(frozen=True)
class PendingVideos:
    videos: list[VideoFile]
    start_index: int = 0  # the number of records before these, which fixes the batch boundaries


@dataclass(frozen=True)
class Journal:
    path: Path

    @property
    def reply_log(self) -> Path:
        """A served model's replies, until their records are in the journal."""
        return self.path.with_name(f"{self.path.name}-replies")

    @property
    def speech_log(self) -> Path:
        """Transcribed blocks of sound, likewise."""
        return self.path.with_name(f"{self.path.name}-speech")

    def read_header(self) -> Json:
        """Return an empty dict if there is no journal."""
        header = None
        with suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            header = json.loads(file.readline())
        if not isinstance(header, dict):
            return {}
        if header.setdefault("format", 1) not in range(1, FORMAT + 1):
            raise CapmillError(f"{self.path} was written by a newer capmill. Upgrade to open it.")
        return header

    def __iter__(self) -> Iterator[JournalRecord]:
        """Yield the records before the first truncated or corrupt line."""
        if not self.path.exists():
            return
        migrate = migrate_journal_record if self.read_header().get("format") == 1 else dict
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                try:
                    batch = [_parse_record(migrate(values)) for values in json.loads(line)]
                except (ValueError, TypeError, KeyError, AttributeError):
                    return
                yield from batch

    def write(self, header: Json, records: Iterable[JournalRecord]) -> None:
        with write_atomically(self.path) as partial:
            _append_lines(partial, chain([header | {"format": FORMAT}], ([r] for r in records)))

    def append(self, batch: Sequence[JournalRecord]) -> None:
        _append_lines(self.path, [batch])

    def resume(
        self, header: Json, previous: Iterable[JournalRecord], videos: Iterable[VideoFile]
    ) -> PendingVideos:
        """Rewrite the journal with the valid records of `previous`, and return the pending videos.

        Records of a missing video are kept, because its disk may be unmounted. A video resumes
        from its first record that is marked `retry`.
        """
        by_name: dict[str, VideoFile] = {}
        for video in videos:
            by_name.setdefault(normalise_video_name(video.name), video)
        done: Counter[str] = Counter()
        finished: set[str] = set()
        end_times: dict[str, float] = {}

        def filter_valid_records() -> Iterator[JournalRecord]:
            for record in previous:
                video = by_name.get(key := normalise_video_name(record.caption.video))
                if (video and _is_stale(record, video)) or record.index != done[key]:
                    continue
                done[key] += 1
                end_times[key] = record.caption.end or 0.0
                if record.index + 1 == record.count:
                    finished.add(key)
                yield record

        self.write(header, filter_valid_records())
        pending = [
            replace(video, done_count=done[key], done_seconds=end_times.get(key, 0.0))
            for key, video in by_name.items()
            if key not in finished
        ]
        # A partially captioned video comes first, so that its rows stay contiguous.
        return PendingVideos(sorted(pending, key=lambda video: not video.done_count), done.total())


def _is_stale(record: JournalRecord, video: VideoFile) -> bool:
    if not video.version:
        return record.version is None
    return record.retry or record.version != video.version


def normalise_video_name(name: str) -> str:
    """Return the same name for clip.mp4 and ./clip.mp4."""
    return os.path.normpath(name)


def _append_lines(path: Path, values: Iterable[object]) -> None:
    with path.open("a", encoding="ascii") as file:
        for value in values:
            file.write(json.dumps(value, default=_get_stated_fields, separators=(",", ":")) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _get_stated_fields(record: object) -> Json:
    """Omit the empty fields that have a default."""
    fields = vars(record).items()
    return {k: v for k, v in fields if v not in (None, []) or k in ("version", "log_probability")}


def _parse_record(values: Json) -> JournalRecord:
    values["words"] = [SpokenWord(*word) for word in values.get("words", ())]
    values["stable_span"] = values.get("stable_span") and Span(*values["stable_span"])
    return JournalRecord(parse_caption(values.pop("caption")), **values)
