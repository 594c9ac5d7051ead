"""Finding the journal records of videos that were removed from a collection.

A video on an unmounted disk is absent too, and must keep its records. So a video counts as removed
only if the directory that would contain it is evidently reachable.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePath

from filelock import FileLock

from capmill.collections.journal import Journal
from capmill.collections.shards import get_journal_directory


def _list_journals(directory: Path) -> list[Journal]:
    return [Journal(path) for path in sorted(directory.glob("*-of-*.jsonl"))]


def _read_mount_points(journals: Iterable[Journal]) -> set[str]:
    return {name for journal in journals for name in journal.read_header().get("mount_points", ())}


def _is_mount_point(root: str, name: str) -> bool:
    return os.path.ismount(os.path.realpath(os.path.join(root, name)))


def find_mount_points(root: str, names: Iterable[str], journal_directory: Path) -> list[str]:
    """Return the directories below `root` that are mount points, or were in an earlier run."""
    parents = {str(parent) for name in names for parent in PurePath(name).parents}
    mounted = {parent for parent in parents if _is_mount_point(root, parent)}
    return sorted(mounted | _read_mount_points(_list_journals(journal_directory)))


def has_visible_entries(directory: str) -> bool:
    """Return False for signs of an unmounted disk: an empty directory, a broken link, an error."""
    try:
        with os.scandir(directory) as entries:
            return any(not entry.name.startswith(".") for entry in entries)
    except OSError:
        return False


@dataclass(frozen=True)
class AbsentVideos:
    """The absent videos that one journal has records for."""

    journal: Journal
    removed: set[str]
    unreachable_directories: set[str]  # whose videos keep their records

    def count_bytes(self) -> int:
        """Estimate the bytes that `purge` frees."""
        records = (record for record in self.journal if record.caption.video in self.removed)
        return sum(len(repr(record)) for record in records) if self.removed else 0

    def purge(self) -> None:
        with FileLock(self.journal.path.with_suffix(".lock")):
            retained = (r for r in self.journal if r.caption.video not in self.removed)
            self.journal.write(self.journal.read_header(), retained)


def find_absent_videos(cache_directory: Path, collection: str, root: str) -> Iterator[AbsentVideos]:
    """Yield one result for each journal of `collection`, for any model and options."""
    is_reachable = cache(has_visible_entries)
    get_directory = partial(get_journal_directory, cache_directory, collection)
    for directory in sorted(cache_directory.glob("captions/*")):
        keys = {j: j.read_header().get("key", "") for j in _list_journals(directory)}
        journals = [journal for journal, key in keys.items() if get_directory(key) == directory]
        unmounted = {p for p in _read_mount_points(journals) if not _is_mount_point(root, p)}
        for journal in journals:
            absent = AbsentVideos(journal, set(), set())
            for name in {record.caption.video for record in journal}:
                if not _is_absent(root, name):
                    continue
                parents = [str(parent) for parent in PurePath(name).parents]
                existing = (p for p in parents if p in unmounted or not _is_absent(root, p))
                nearest = os.path.normpath(os.path.join(root, next(existing, os.curdir)))
                if unmounted.isdisjoint(parents) and is_reachable(nearest):
                    absent.removed.add(name)
                else:
                    absent.unreachable_directories.add(nearest)
            yield absent


def _is_absent(root: str, name: str) -> bool:
    """Return False if that cannot be determined, as after a permission or I/O error."""
    try:
        os.lstat(os.path.join(root, name))
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
