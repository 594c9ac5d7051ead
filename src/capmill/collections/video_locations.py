"""Identifying the videos of an `--out` file independently of the working directory.

The journal maps each row's `video` name to a location: the video's path relative to the output
file's directory. A location has one name, and a name has one location.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from capmill.collections.journal import Journal, normalise_video_name
from capmill.collections.videos import VideoFile, get_video_version


class VideoLocations:
    def __init__(self, directory: str) -> None:
        self.directory = os.path.realpath(directory)
        self.by_name: dict[str, str] = {}
        self._versions: dict[str, str | None] = {}
        self._names: dict[str, str] = {}  # as written in the rows

    def get_location(self, path: str) -> str:
        """Two symbolic links to one file stay two videos; two paths to one directory do not."""
        if "\0" in path:
            return path
        parent, name = os.path.split(path)
        if os.path.isdir(path):
            parent, name = path, ""
        return os.path.relpath(os.path.join(os.path.realpath(parent), name), self.directory)

    def load(self, journal: Journal) -> None:
        stored = journal.read_header().get("locations", {})
        for record in journal:
            key = normalise_video_name(record.caption.video)
            self._versions[key], self._names[key] = record.version, record.caption.video
        for key in self._names:
            is_stored = key in stored and not os.path.isabs(key)
            self.by_name[key] = stored[key] if is_stored else self._infer_location(key)

    def _infer_location(self, name: str) -> str:
        """Format 1 stores relative paths without their working directory."""
        is_output_below_cwd = not os.path.relpath(self.directory).startswith(os.pardir)
        if is_output_below_cwd or get_video_version(name) == self._versions[name]:
            return self.get_location(name)
        return self.get_location(os.path.join(self.directory, name))

    def assign_names(self, videos: Sequence[VideoFile]) -> list[VideoFile]:
        """Give a known video its recorded name, and a new video a name that no other row has."""
        by_location = {location: key for key, location in self.by_name.items()}
        renamed = []
        for video in videos:
            location, given = self.get_location(video.path), normalise_video_name(video.name)
            if self.by_name.get(given) == location:
                key = given
            elif location in by_location:
                key = by_location[location]
            elif given not in self.by_name or self._has_moved(given, video):
                by_location.pop(self.by_name.get(given, ""), None)
                key = given
                self._names.setdefault(key, video.name)
            else:
                key = self._to_absolute_path(location) if location in self.by_name else location
            self.by_name[key], by_location[location] = location, key
            renamed.append(replace(video, name=self._names.get(key, key)))
        return renamed

    def _to_absolute_path(self, location: str) -> str:
        return os.path.normpath(os.path.join(self.directory, location))

    def _has_moved(self, name: str, video: VideoFile) -> bool:
        is_gone = not os.path.lexists(self._to_absolute_path(self.by_name[name]))
        return is_gone and self._versions.get(name) in (None, video.version)
