"""Reading a dataset's features from the store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capmill.datasets.corpus import Clip, Corpus
from capmill.features.bank import ClipFeatures, FeatureBank
from capmill.features.index import FeatureIndex
from capmill.runtime.errors import CapmillError
from capmill.storage.features import DamagedStoreError, StreamStore


@dataclass(frozen=True)
class FeatureReader:
    index: FeatureIndex
    corpus: Corpus
    root: Path  # of the feature store

    def locate_entry(self, clip: Clip, stream: str) -> tuple[StreamStore, str]:
        directory, key = self.index.entries[clip.id][stream].split("/")
        return StreamStore(self.root / directory), key

    def read(self, clip: Clip, stream: str) -> np.ndarray:
        store, key = self.locate_entry(clip, stream)
        try:
            return store.read(key)
        except DamagedStoreError as error:
            raise MissingFeaturesError(str(error), self) from error

    def read_clip(self, clip: Clip, streams: Iterable[str]) -> ClipFeatures:
        return ClipFeatures({stream: self.read(clip, stream) for stream in streams}, clip.category)

    def read_bank(self, clips: Sequence[Clip], streams: Iterable[str]) -> FeatureBank:
        def read_stream(stream: str) -> Iterable[np.ndarray]:
            return (self.read(clip, stream) for clip in clips)

        return FeatureBank({s: read_stream(s) for s in streams}, [clip.category for clip in clips])


class MissingFeaturesError(CapmillError):
    """An entry of `reader`'s index is missing or damaged. `repair_store` restores it."""

    def __init__(self, message: str, reader: FeatureReader) -> None:
        super().__init__(message)
        self.reader = reader
