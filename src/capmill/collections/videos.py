"""Finding the video files to caption."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from capmill.datasets.matching import walk_videos
from capmill.runtime.errors import format_truncated_list
from capmill.runtime.progress import log
from capmill.storage.files import get_file_version
from capmill.video.container import is_frame_directory
from capmill.video.frame_sequences import is_frame_sequence


@dataclass(frozen=True)
class VideoFile:
    name: str  # the `video` value of its rows
    path: str
    version: str | None  # None if there is nothing to read at the path
    done_count: int = 0  # the number of its clips that an earlier run captioned
    done_seconds: float = 0.0  # the end of the last of those

    @classmethod
    def from_path(cls, path: str, name: str | None = None) -> Self:
        return cls(path if name is None else name, path, get_video_version(path))

    @property
    def error_message(self) -> str:
        """The error message for a video without a version."""
        try:
            os.scandir(self.path).close()
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return "is not a file"
        except OSError as error:
            return f"cannot be opened ({error.strerror})"
        return "holds no video files"


def get_video_version(path: str) -> str | None:
    """Return None unless `path` is a regular file or a directory of frames."""
    with suppress(OSError):
        if os.path.isfile(path) or is_frame_directory(path):
            return get_file_version(path)
    return None


def find_videos(directory: str) -> list[VideoFile]:
    """Search `directory` recursively. Each name is the path relative to it.

    A subdirectory that cannot be listed is returned without a version, so it gets an error row.
    """
    videos, photo_directories = [], []

    def add_unlistable(error: OSError) -> None:
        if (name := os.path.relpath(error.filename, directory)) != os.curdir:
            videos.append(VideoFile(name, error.filename, None))

    for name, path in walk_videos(directory, add_unlistable):
        if os.path.isdir(path) and not is_frame_sequence(path):
            photo_directories.append(path)
        else:
            videos.append(VideoFile.from_path(path, name))
    if photo_directories:
        log.warning(
            "Skipped directories whose images are not one sequence of video frames: "
            f"{format_truncated_list(photo_directories)}."
        )
    return videos


def list_videos(paths: Iterable[str]) -> list[VideoFile]:
    """Search directories recursively. One without videos is returned without a version."""
    videos: list[VideoFile] = []
    for path in paths:
        video = VideoFile.from_path(path)
        nested = find_videos(path) if video.version is None and os.path.isdir(path) else []
        videos += [replace(found, name=found.path) for found in nested] or [video]
    return videos
