"""The `--out` file, which is appended to as captions are generated, and can be resumed.

A hidden journal beside it is written first, so the file is always a prefix of the rendered
journal. That invariant also shows whether capmill wrote the file, and whether it was edited.
"""

import fcntl
import os
import shutil
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path, PurePath
from typing import IO

from capmill.collections.journal import (
    Journal,
    PendingVideos,
    compute_journal_key,
    normalise_video_name,
)
from capmill.collections.rows import Caption, CaptionOptions, JournalRecord, merge_shots
from capmill.collections.transcripts import build_cues
from capmill.collections.video_locations import VideoLocations
from capmill.collections.videos import VideoFile
from capmill.collections.writers import DETAIL_COLUMNS, CaptionWriter, encode_text, get_writer_class
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.runtime.progress import log
from capmill.storage.files import Json, compute_content_digest, write_atomically

Batches = Iterable[list[JournalRecord]]


def _get_journal(path: Path) -> Journal:
    return Journal(path.with_name(f".{path.name}.capmill"))


def has_journal(path: Path, options: CaptionOptions, model: str) -> bool:
    """Whether the file at `path` was begun with these options and the identity `model`."""
    key = compute_journal_key(model, options)
    return not path.is_dir() and _get_journal(path).read_header().get("key") == key


class CaptionFile:
    """The constructor writes nothing, and raises if the file cannot be written."""

    def __init__(
        self,
        path: Path,
        model: str,
        options: CaptionOptions,
        videos: Sequence[VideoFile],
        overwrite: bool,
    ) -> None:
        self.path, self.options, self.overwrite = path, options, overwrite
        self.writer_class = get_writer_class(path)
        self.journal = _get_journal(path)
        key = compute_journal_key(model, options)
        self.settings: Json = {"key": key, "merged": options.shots and options.merge}
        self.settings["speech"] = options.get_speech_key()
        self._input_videos, self._existed = videos, path.exists()
        if path.is_dir():
            raise CapmillError(f"{path} is a directory. Name a file to write.")
        self._load_journal()

    def _has_content(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _has_same_settings(self, stored: Json) -> bool:
        return all(stored.get(key) == value for key, value in self.settings.items())

    def _create_writer(self) -> CaptionWriter:
        return self.writer_class(self.options, self.header["columns"])

    def _load_journal(self) -> None:
        """Set this run's video names, its header, and the videos whose records are kept."""
        stored = {} if self.overwrite else self.journal.read_header()
        is_compatible = self._has_same_settings(stored)
        locations = VideoLocations(str(self.path.parent))
        if is_compatible:
            locations.load(self.journal)
        recorded = set(locations.by_name)
        self.videos = locations.assign_names(self._input_videos)
        self.video_names = {normalise_video_name(video.name) for video in self.videos}
        # A table that release 0.2 began keeps its columns.
        columns = (
            stored.get("columns", []) if is_compatible and self._has_content() else DETAIL_COLUMNS
        )
        self.header: Json = self.settings | {"locations": locations.by_name, "columns": columns}
        if self.writer_class.is_single_video:
            if len(self.video_names) != 1:
                raise CapmillError(
                    f"{self.path} can hold the subtitles of one video, not of "
                    f"{len(self.video_names):,}. Write a .csv or .jsonl file, or use a collection."
                )
            self.header["video"] = min(self.video_names)
        # A row that was deleted from the file returns only if this run names its video.
        self._retained = recorded & self.video_names
        if self._has_content() and not self.overwrite:
            written = self._verify_file(stored)
            self._retained |= recorded if written is None else written
        elif stored.get("format") == 1 and self._existed and "video" not in self.header:
            self._retained = recorded  # a failed run of format 1 leaves the file empty
        has_input = any(video.version for video in self.videos) or recorded & self.video_names
        if self._has_content() and self.videos and not has_input:
            first = self._input_videos[0]
            raise CapmillError(f"{first.name} {first.error_message}. {self.path} is unchanged.")
        # A directory that could not be listed has an error row, which its videos' rows replace.
        paths = (PurePath(locations.by_name[name]) for name in self.video_names)
        searched = {str(parent) for path in paths for parent in path.parents}
        self._searched = {name for name in recorded if locations.by_name[name] in searched}
        for name in recorded - self._retained:
            del locations.by_name[name]

    def _verify_file(self, stored: Json) -> set[str] | None:
        """Raise for a foreign or edited file. Return the videos in it, or None for all of them."""
        if not stored:
            reason = f"exists, but has no journal {self.journal.path.name} to show capmill wrote it"
        elif not self._has_same_settings(stored):
            reason = "was written with another model or other options"
        elif stored.get("video") != self.header.get("video"):
            reason = f"holds the subtitles of {stored.get('video')}"
        elif (written := self._match_journal()) is not None:
            return written if stored["format"] > 1 else None
        elif stored.get("replaces") == compute_content_digest(self.path):
            return None  # killed between the two renames in `write_captions`
        else:
            reason = "has been changed since capmill wrote it"
        raise CapmillError(f"{self.path} {reason}. Name another file, or pass --overwrite.")

    def _match_journal(self) -> set[str] | None:
        """Return the videos in the file, or None unless it is a prefix of the rendered journal."""
        writer, written = self._create_writer(), set()
        captions = self._to_captions(self.journal)
        rows = ((writer.format_row(c), {normalise_video_name(c.video)}) for c in captions)
        header = writer.format_header().removeprefix("\ufeff")
        with self.path.open("rb") as file:
            file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)
            for text, names in chain([(header, set[str]())], rows):
                expected = encode_text(text)
                actual = file.read(len(expected))
                written |= names if actual else set()
                if actual != expected:
                    return written if expected.startswith(actual) else None  # truncated by a kill
            return None if file.read(1) else written

    def _to_captions(self, records: Iterable[JournalRecord]) -> Iterator[Caption]:
        return (record.caption for record in merge_shots(records, self.options))

    def _read_retained_records(self) -> Iterator[JournalRecord]:
        for record in self.journal if self._retained else ():
            name = normalise_video_name(record.caption.video)
            if name in self._retained and (record.version or name not in self._searched):
                yield record

    def write_captions(self, generate: Callable[[PendingVideos], Batches]) -> Iterator[Caption]:
        """Yield the videos' captions, stored ones first. The file also keeps other videos' rows."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as open_files:
            file = open_files.enter_context(self.path.open("ab"))
            self._lock_file(file, self.path)
            self._load_journal()  # it may have changed while the model was loading
            if self._has_content():
                self.header["replaces"] = compute_content_digest(self.path)
            # Both files are complete before either is renamed into place, the journal first.
            target = self.path.resolve()
            with write_atomically(target) as partial, write_atomically(self.journal.path) as staged:
                journal = Journal(staged)
                remaining = journal.resume(self.header, self._read_retained_records(), self.videos)
                if self.overwrite:
                    self.journal.reply_log.unlink(missing_ok=True)
                batches = iter(generate(remaining))
                if self.overwrite and self._has_content():
                    self._record_first_caption(batches, journal)
                file = open_files.enter_context(partial.open("wb"))
                self._lock_file(file, partial)
                with suppress(OSError):  # FAT and some network file systems have no modes
                    shutil.copymode(self.path, partial)
                writer, row_count = self._create_writer(), 0
                _write_text(file, writer.format_header())
                for caption in self._read_final_captions(journal):
                    _write_text(file, writer.format_row(caption))
                    row_count += 1
            records = chain(self.journal, self._append_to_journal(batches))
            for index, caption in enumerate(self._to_captions(records)):
                if index >= row_count:
                    _write_text(file, writer.format_row(caption))
                if normalise_video_name(caption.video) in self.video_names:
                    yield caption
            if self.options.transcribe and self.writer_class.is_single_video:
                self._write_transcript()

    def _write_transcript(self) -> None:
        path = self.path.with_suffix(f".transcript{self.path.suffix}")
        content = b"".join(self._create_writer().encode_file(build_cues(self.journal)))
        if not path.exists():  # `overwrite` covers only the file that the user named
            with write_atomically(path) as partial:
                partial.write_bytes(content)
        elif path.read_bytes() != content:
            log.warning(
                f"Warning: {path} differs from this transcript, and is kept. Delete it and run again."
            )

    def _read_final_captions(self, journal: Journal) -> Iterator[Caption]:
        """Yield all rows except an unfinished video's last, which may merge with the next shot."""
        pending = None
        for record in merge_shots(journal, self.options):
            if pending:
                yield pending.caption
            pending = record
        if pending and not (self.settings["merged"] and pending.index + 1 < pending.count):
            yield pending.caption

    def _record_first_caption(self, batches: Batches, journal: Journal) -> None:
        for batch in batches:
            journal.append(batch)
            if any(record.caption.error is None for record in batch):
                return
        failures = [f"{record.caption.video} {record.caption.error}" for record in journal]
        details = format_truncated_list(failures)
        raise CapmillError(f"No video was captioned, so {self.path} is unchanged: {details}.")

    def _append_to_journal(self, batches: Batches) -> Iterator[JournalRecord]:
        for batch in batches:
            self.journal.append(batch)
            yield from batch

    def _lock_file(self, file: IO[bytes], path: Path) -> None:
        """Raise if another run holds the lock, or has replaced `path` since it was opened."""
        is_locked = False
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some cluster file systems do not support locks
            is_locked = isinstance(error, BlockingIOError)
        if is_locked or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise CapmillError(f"Another run is writing {self.path}. Wait for it.")


def _write_text(file: IO[bytes], text: str) -> None:
    file.write(encode_text(text))
    file.flush()
