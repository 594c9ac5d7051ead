"""Matching ids to files, or to another file's ids, with or without extensions and directories."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from capmill.datasets import benchmarks
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.video.container import VIDEO_EXTENSIONS, is_frame_directory, is_searched_directory


def _normalise_name(name: str) -> str:
    # macOS stores accents decomposed, and Windows users type backslashes.
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def strip_extension(name: str, extensions: Collection[str] = VIDEO_EXTENSIONS) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem if stem and f"{dot}{extension.lower()}" in extensions else name


def _list_path_suffixes(name: str) -> Iterator[str]:
    """b/c and then c, of a/b/c."""
    while "/" in name:
        name = name.partition("/")[2]
        yield name


class Matcher:
    """Resolves an id to targets. Only the most specific kind of match is returned."""

    def __init__(
        self, targets: Iterable[tuple[str, str]], extensions: Collection[str] = VIDEO_EXTENSIONS
    ) -> None:
        """Each target is a pair of a name, such as a relative path, and the value to return."""
        self.extensions = extensions
        self.by_name: dict[str, list[str]] = defaultdict(list)
        self.by_suffix: dict[str, list[str]] = defaultdict(list)
        for name, target in targets:
            name = _normalise_name(name)
            for form in {name, strip_extension(name, extensions)}:
                self.by_name[form].append(target)
                for suffix in _list_path_suffixes(form):
                    self.by_suffix[suffix].append(target)

    def find(self, name: str) -> list[str]:
        name = _normalise_name(name)
        for form in dict.fromkeys((name, strip_extension(name, self.extensions))):
            # One path must be a suffix of the other, so a/1 never matches b/1.
            shorter = filter(None, map(self.by_name.get, _list_path_suffixes(form)))
            matches = self.by_name.get(form) or self.by_suffix.get(form) or next(shorter, None)
            if matches:
                return list(dict.fromkeys(matches))
        return []


def _warn_unlistable(error: OSError) -> None:
    log.warning(f"Warning: the directory {error.filename} cannot be listed ({error.strerror}).")


def _walk_directory(
    directory: str, on_error: Callable[[OSError], None] = _warn_unlistable
) -> Iterator[tuple[str, str, list[str]]]:
    """Yields (path, relative prefix, file names) of each directory, depth first and sorted."""
    seen = set()
    for parent, directories, names in os.walk(directory, onerror=on_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in seen:  # a symlink cycle, or a second link
            directories.clear()
            continue
        seen.add(real_path)
        directories[:] = sorted(filter(is_searched_directory, directories))
        relative_path = os.path.relpath(parent, directory)
        visible = sorted(name for name in names if not name.startswith("."))
        yield parent, "" if relative_path == "." else f"{relative_path}/", visible


def find_files(
    directory: str, extensions: Collection[str] = VIDEO_EXTENSIONS
) -> Iterator[tuple[str, str]]:
    """Yields (relative path, full path) of each file that has one of `extensions`."""
    for parent, prefix, names in _walk_directory(directory):
        for name in names:
            if strip_extension(name, extensions) != name:
                yield prefix + name, os.path.join(parent, name)


def walk_videos(
    directory: str, on_error: Callable[[OSError], None] = _warn_unlistable
) -> Iterator[tuple[str, str]]:
    """Like `find_files`, but also yields frame directories that have no video of the same name.

    `on_error` receives the error of each directory that cannot be listed.
    """
    stems = set()
    for parent, prefix, names in _walk_directory(directory, on_error):
        videos = [name for name in names if strip_extension(name) != name]
        stems |= {prefix + strip_extension(name) for name in videos}
        yield from ((prefix + name, os.path.join(parent, name)) for name in videos)
        if prefix and not videos and prefix[:-1] not in stems and is_frame_directory(parent):
            yield prefix[:-1], parent


def list_video_files(directories: Iterable[str]) -> list[tuple[str, str]]:
    names: dict[str, str] = {}
    for directory in map(os.path.expanduser, directories):
        if not os.path.isdir(directory):
            raise CapmillError(describe_missing_videos(directory))
        # A broken symlink counts as a missing video.
        names |= {path: name for name, path in walk_videos(directory) if os.path.exists(path)}
    return [(name, path) for path, name in names.items()]


def describe_missing_videos(directory: str) -> str:
    remedy = benchmarks.describe_missing_path(directory, "videos")
    return f"There is no directory of videos at {directory}. {remedy}"
