"""A copy of a run's captions that outlives Snakemake's deletion of the `search` job's outputs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from capmill.datasets.corpus import Clip
from capmill.features.index import FeatureIndex
from capmill.models.outputs import Explanations
from capmill.runtime.errors import CapmillError
from capmill.storage.files import compute_digest
from capmill.storage.records import Record

CACHE_FILE = "_search.json"  # beside captions.json


class CachedCaptions(Record):
    key: str = ""  # empty if invalidated
    validation: dict[str, str] = {}
    test: dict[str, str] = {}
    explanations: Explanations = Explanations(videos={})

    @classmethod
    def find(cls, path: Path, key: str) -> Self | None:
        with suppress(FileNotFoundError, CapmillError):
            if (cached := cls.read(path)).key == key:
                return cached
        return None


def compute_caption_key(
    code_id: str, model_digest: str, index: FeatureIndex, splits: Sequence[Sequence[Clip]]
) -> str:
    """Streams that are not stored have no entries, so the key also holds each clip's content."""
    clips = [
        [(c.id, c.category, index.entries[c.id], dict(index.footage[c.id])) for c in split]
        for split in splits
    ]
    streams = {name: spec.model_dump(mode="json") for name, spec in index.streams.items()}
    return compute_digest([code_id, model_digest, streams, clips])
