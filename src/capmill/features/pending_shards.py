"""The features jobs that a local run has yet to do, so that one process can do their extraction.

The job that loads a backbone first also fills the store for the other shards of its streams. Their
own jobs then find every clip stored, and load nothing.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from capmill.storage.records import Record

PENDING_VARIABLE = "CAPMILL_PENDING_SHARDS"


class PendingShards(Record):
    start_time: float
    spec_files: dict[str, str]  # by the job's output

    @classmethod
    def from_environment(cls) -> "PendingShards | None":
        """None on a cluster, and wherever several features jobs run at once."""
        path = os.environ.get(PENDING_VARIABLE)
        return cls.read(path) if path and os.path.exists(path) else None

    def list_other_specs(self, output: Path) -> Iterable[str]:
        """The spec files of the other shards of the same dataset and streams."""
        return [
            spec_file
            for other, spec_file in self.spec_files.items()
            if Path(other).parent == output.parent and Path(other) != output
        ]
