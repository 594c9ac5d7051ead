"""The vocabulary and its frequency split, as a Zarr group."""

from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from capmill.storage.features import DamagedStoreError
from capmill.storage.files import Json, compute_digest, write_atomically
from capmill.text.frequency import FREQUENCY_CLASSES
from capmill.text.vocabulary import Vocabulary

FORMAT_VERSION = 1


def write_vocabulary(path: Path, vocabulary: Vocabulary, attributes: Json) -> None:
    arrays = {
        "words": np.array(vocabulary.words, np.dtypes.StringDType()),
        "counts": np.array(vocabulary.counts, np.int64),
        "classes": np.array(vocabulary.classes, np.int8),
    }
    attributes = attributes | {
        "format": FORMAT_VERSION,
        "class_names": FREQUENCY_CLASSES,
        "max_words": vocabulary.max_words,
        "digest": hash_vocabulary(vocabulary),
    }
    with write_atomically(path) as temporary_path:
        group = zarr.create_group(temporary_path, attributes=attributes)
        for name, values in arrays.items():
            codecs = [ZstdCodec(), Crc32cCodec()]
            group.create_array(name, data=values, chunks=values.shape, compressors=codecs)


def read_vocabulary(path: Path) -> tuple[Vocabulary, Json]:
    try:
        group = zarr.open_group(path, mode="r")
        attributes: Json = dict(group.attrs)
        words, counts, classes = (
            np.asarray(zarr.open_array(path / name, mode="r")[:]).tolist()
            for name in ("words", "counts", "classes")
        )
        vocabulary = Vocabulary(words, counts, classes, attributes["max_words"])
        if hash_vocabulary(vocabulary) != attributes["digest"]:  # a missing chunk reads as zeros
            raise ValueError("its digest differs")
    except Exception as error:  # Zarr and each codec raise their own exception types
        raise DamagedStoreError(f"{path} is damaged ({error}). Delete it and run again.") from error
    return vocabulary, attributes


def hash_vocabulary(vocabulary: Vocabulary) -> str:
    return compute_digest(
        [vocabulary.words, vocabulary.counts, vocabulary.classes, vocabulary.max_words]
    )
