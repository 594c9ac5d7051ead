"""Training checkpoints. Each belongs to one run and is deleted when that run finishes."""

import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from capmill.runtime.progress import log
from capmill.storage.files import write_atomically


class Checkpoint:
    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds = path, interval_seconds
        self._last_save_time = time.monotonic()

    def is_due(self, epoch_ended: bool) -> bool:
        # An epoch of a few seconds is cheaper to repeat than to save.
        interval = min(self.interval_seconds, 10) if epoch_ended else self.interval_seconds
        return time.monotonic() - self._last_save_time >= interval

    def save(self, state: dict[str, Any]) -> None:
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch wraps ENOSPC in a RuntimeError
                raise error.__context__ or error from None
        self._last_save_time = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load skips the checksums
                if archive.testzip() is None:
                    return torch.load(self.path, map_location="cpu", weights_only=True)
        except zipfile.BadZipFile:
            pass
        log.warning(f"{self.path} is damaged, so training starts again.")
        return None
