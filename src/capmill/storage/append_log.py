"""A log of costly results by key, which lets a run that was killed reuse them."""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_FORMAT = 1


class AppendLog:
    """Thread-safe. Without a `path`, nothing is stored."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._lock = path, threading.Lock()
        self.stored_values = dict(_read_entries(path)) if path and path.exists() else {}

    def append(self, key: str, value: Any) -> None:
        if self._path:
            with self._lock, self._path.open("a", encoding="ascii") as file:
                file.write("\n" + json.dumps([_FORMAT, key, value]))


def _read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # a kill may truncate a line
                version, key, value = json.loads(line)
                if version == _FORMAT:
                    yield key, value
