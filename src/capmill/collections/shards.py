"""A collection's shards: which videos each holds, its journal in the cache, and its finished rows.

A video's shard follows from its name alone. The number of shards is a power of two, so when that
changes, each new shard finds its finished work in the few old journals that it overlaps.
"""

import heapq
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from capmill.collections.journal import Journal
from capmill.collections.rows import JournalRecord
from capmill.runtime.errors import CapmillError
from capmill.storage.files import compute_digest
from capmill.storage.sharding import get_shard_index


def get_journal_directory(cache: Path, collection: str, key: str) -> Path:
    """Projects that share a cache may each have a collection of this name."""
    project = os.path.relpath(Path.cwd().resolve(), cache.resolve())
    return cache / "captions" / f"{collection}-{compute_digest([project, key])[:16]}"


@dataclass(frozen=True)
class JournalShard:
    directory: Path  # of the journals
    number: int
    count: int

    @property
    def journal(self) -> Journal:
        return Journal(self.directory / f"{self.number}-of-{self.count}.jsonl")

    @property
    def lock(self) -> Path:
        return self.journal.path.with_suffix(".lock")

    def read_earlier_records(self) -> Iterator[JournalRecord]:
        """Its own, and then those that were made while the shards were more or fewer."""
        yield from self.journal
        for other in _list_other_shards(self.directory, self.count):
            common = min(other.count, self.count)
            if other.number % common == self.number % common:
                for entry in other.journal:
                    if get_shard_index(entry.caption.video, self.count) == self.number:
                        yield entry


def _list_other_shards(directory: Path, count: int) -> list[JournalShard]:
    names = (
        re.fullmatch(r"(\d+)-of-(\d+)\.jsonl", path.name) for path in sorted(directory.glob("*"))
    )
    return [
        JournalShard(directory, int(n[1]), int(n[2])) for n in names if n and int(n[2]) != count
    ]


def write_rows(path: Path, shard: JournalShard, rows: Sequence[JournalRecord]) -> None:
    """A shard's output. The rows are in the order of their videos' names."""
    Journal(path).write({"rows": len(rows), "journals": str(shard.directory)}, rows)


@dataclass(frozen=True)
class ShardRows:
    """All shards' outputs as one series, in the order of the names, and never all in memory."""

    outputs: Sequence[Path]

    def __len__(self) -> int:
        return sum(Journal(path).read_header().get("rows", 0) for path in self.outputs)

    def __iter__(self) -> Iterator[JournalRecord]:
        return heapq.merge(
            *map(_read_complete_shard, self.outputs), key=lambda entry: entry.caption.video
        )

    def drop_superseded_shards(self) -> None:
        """Each shard has by now taken its work from the journals of another number of shards."""
        # The outputs go first, or the workflow would later take them for done, with no journal.
        for output in self.outputs[0].parent.glob("[0-9]*.jsonl"):
            if output not in self.outputs:
                output.unlink()
        directory = Path(Journal(self.outputs[0]).read_header()["journals"])
        for other in _list_other_shards(directory, len(self.outputs)):
            other.journal.path.unlink()
            other.lock.unlink(missing_ok=True)


def _read_complete_shard(path: Path) -> Iterator[JournalRecord]:
    count, output = 0, Journal(path)
    for entry in output:
        count += 1
        yield entry
    if count != output.read_header().get("rows"):
        raise CapmillError(f"{path} is damaged. Delete it and run again; no caption is lost.")
