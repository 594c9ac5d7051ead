"""Hardware and cache settings. They are in no spec, so changing them reruns nothing."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt

from capmill.settings.base import Settings

MACHINE_VARIABLE = "CAPMILL_MACHINE"


class Machine(Settings):
    cache: str = "cache"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    cuda_graphs: bool = True
    threads: PositiveInt = 8  # for each heavy job on a cluster
    video_seconds: PositiveFloat = 600  # the timeout of a decoding worker
    server_timeout_seconds: PositiveFloat = 300  # for one request
    server_retry_seconds: PositiveFloat = 120  # without any reply, before the run stops
    checkpoint_seconds: PositiveFloat = 120

    @classmethod
    def from_environment(cls) -> Self:
        """Read the settings that the workflow passed to this job."""
        return cls.model_validate_json(os.environ.get(MACHINE_VARIABLE, "{}"))

    @property
    def cache_directory(self) -> Path:
        return Path(self.cache).expanduser()

    @property
    def features_directory(self) -> Path:
        return self.cache_directory / "features"

    @property
    def training_directory(self) -> Path:
        return self.cache_directory / "training"


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
