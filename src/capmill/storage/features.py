"""The feature store: one zipped Zarr array for each stream and clip.

A video is committed by one rename, so jobs share the store without locks, and no reader
sees a partial entry.
"""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from capmill.runtime.errors import CapmillError
from capmill.storage.files import (
    Json,
    compute_digest,
    read_record,
    to_canonical_json,
    write_atomically,
    write_record,
)
from capmill.storage.records import FrozenModel

# Part of every feature's key. Raise it when, and only when, the same video and weights would
# give other numbers: tests/features/test_known_vectors.py fails until you do.
FEATURES_VERSION = 1

DESCRIPTION_FILE = "stream.json"
ENTRY_SUFFIX = ".zarr.zip"
_CHUNK_NAME = "c/0/0"  # an entry is one chunk
IMPORTED_DIRECTORY = "imported"  # the directory of imported features, keyed by their own content


class DamagedStoreError(CapmillError):
    """An entry that should be in the store is absent, or fails its checksum."""


class EntryMetadata(FrozenModel):
    """Metadata of an entry's source video."""

    content: str | None = None  # the digest of its file
    faults: list[str] = []  # damage found while decoding it


@dataclass(frozen=True)
class StreamStore:
    directory: Path

    def get_path(self, key: str) -> Path:
        return self.directory / key[:1] / f"{key}{ENTRY_SUFFIX}"

    @classmethod
    def find_or_create(cls, root: Path, name: str, description: Json) -> Self:
        """The store whose stream.json equals `description`, created if there is none."""
        expected = to_canonical_json(description)
        for path in sorted(root.glob(f"{name}-*/{DESCRIPTION_FILE}")):
            with suppress(CapmillError):
                if to_canonical_json(read_record(path)) == expected:
                    return cls(path.parent)
        store = cls(root / f"{name}-{compute_digest(description)[:16]}")
        store.write_description(description)
        return store

    @property
    def has_description(self) -> bool:
        return (self.directory / DESCRIPTION_FILE).exists()

    def write_description(self, description: Json) -> None:
        write_record(self.directory / DESCRIPTION_FILE, description, indent=2)

    def write(self, key: str, vectors: np.ndarray, metadata: EntryMetadata | None = None) -> None:
        import zarr
        from zarr.codecs import Crc32cCodec, ZstdCodec
        from zarr.storage import ZipStore

        with write_atomically(self.get_path(key)) as path, ZipStore(path, mode="w") as store:
            zarr.create_array(
                store,
                data=vectors,
                chunks=vectors.shape,
                fill_value=np.nan,
                compressors=[ZstdCodec(level=1), Crc32cCodec()],
                attributes=metadata.model_dump() if metadata else None,
            )

    def read_metadata(self, key: str) -> EntryMetadata | None:
        """None if the entry is missing or corrupt. The zip file's checksums cover every byte."""
        try:
            with zipfile.ZipFile(self.get_path(key)) as archive:
                archive.read(_CHUNK_NAME)
                return EntryMetadata(**json.loads(archive.read("zarr.json"))["attributes"])
        except PermissionError:
            raise
        except Exception:  # zipfile, zlib and json each have errors of their own
            return None

    def read(self, key: str) -> np.ndarray:
        """(points, width). Raises DamagedStoreError for a missing or corrupt entry."""
        import zarr  # imported lazily, to keep planning fast

        path = self.get_path(key)
        try:
            # ZipStore cannot close a file that it failed to open, so let zipfile fail first.
            with zipfile.ZipFile(path), zarr.storage.ZipStore(path, mode="r") as store:
                vectors = np.asarray(zarr.open_array(store, mode="r", zarr_format=3)[:])
        except PermissionError:
            raise
        except Exception as error:  # zipfile, Zarr and each codec have errors of their own
            raise DamagedStoreError(f"{path} is missing or damaged ({error}).") from error
        if not np.isfinite(vectors).all():
            raise DamagedStoreError(f"{path} is incomplete.")
        return vectors
