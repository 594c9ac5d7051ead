"""Importing precomputed features from HDF5 files or directories of .npy files."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from capmill.datasets.corpus import Clip
from capmill.datasets.matching import Matcher, find_files, strip_extension
from capmill.datasets.validation import MISSING
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import Kind
from capmill.storage.features import IMPORTED_DIRECTORY, StreamStore
from capmill.storage.files import compute_digest

_HDF5_EXTENSIONS = {".h5", ".hdf5", ".hdf"}


def list_feature_files(paths: Iterable[str]) -> list[tuple[str, str]]:
    """Return the (name, path) of each feature file in or below `paths`."""
    found: list[tuple[str, str]] = []
    for path in map(os.path.expanduser, paths):
        if os.path.isfile(path):
            found.append((os.path.basename(path), path))
        elif nested := list(find_files(path, {".npy", *_HDF5_EXTENSIONS})):
            found += nested
        else:
            raise CapmillError(
                f"There are no HDF5 or .npy features at {path}. Correct `files:` in config.yaml."
            )
    return found


def read_imported_features(
    paths: Sequence[str], clips: Sequence[Clip]
) -> Iterator[tuple[Clip, np.ndarray | str]]:
    """Yield each clip with its float16 (points, width) array, or with an error message."""
    with ExitStack() as stack:
        entries = list(_list_entries(paths, stack))
        matcher = Matcher(dict.fromkeys((name, f"{path}: {name}") for path, name, _ in entries))
        loaders = {f"{path}: {name}": load for path, name, load in entries}

        def read_clip(clip: Clip) -> np.ndarray | str:
            found = matcher.find(clip.id) or matcher.find(clip.alias or clip.id)
            if len(found) != 1:
                return f"in both {' and '.join(found)}" if found else MISSING
            try:
                return _to_vectors(np.asarray(loaders[found[0]]()))
            except (ValueError, OSError, EOFError):
                return "not a readable array of numbers"

        sample = map(read_clip, clips[:: max(1, len(clips) // 50)])
        widths = Counter(entry.shape[1] for entry in sample if not isinstance(entry, str))
        for clip in clips:
            entry = read_clip(clip)
            if not isinstance(entry, str):
                widths = widths or Counter([entry.shape[1]])
                if entry.shape[1] != (expected := widths.most_common(1)[0][0]):
                    entry = f"{entry.shape[1]} wide, where the others are {expected}"
            yield clip, entry


def append_sound_flag(vectors: np.ndarray) -> np.ndarray:
    """Append the column that extracted audio features have: 1, or 0 for a silent row."""
    return np.c_[vectors, vectors.any(1)].astype(vectors.dtype)


def import_features(
    root: Path, files: Sequence[str], kind: Kind, clips: Sequence[Clip]
) -> Iterator[tuple[Clip, str | None, str | None]]:
    """Copy each clip's features into the store, and yield (clip, key, error message)."""
    store = StreamStore(root / IMPORTED_DIRECTORY)
    store.write_description({"backbone": None})
    for clip, vectors in read_imported_features(files, clips):
        if isinstance(vectors, str):
            yield clip, None, vectors
            continue
        vectors = append_sound_flag(vectors) if kind == "sound" else vectors
        key = compute_digest([vectors.shape, hashlib.sha256(vectors.tobytes()).hexdigest()])
        if store.read_metadata(key) is None:
            store.write(key, vectors)
        yield clip, key, None


def _list_entries(paths: Sequence[str], stack: ExitStack) -> Iterator[tuple[str, str, Any]]:
    """Yield the path, the name and a loader function of each array."""
    import h5py

    for name, path in list_feature_files(paths):
        if name.lower().endswith(".npy"):
            yield path, strip_extension(name, {".npy"}), partial(np.load, path)
            continue
        try:
            file = stack.enter_context(h5py.File(path, "r"))
        except OSError as error:
            raise CapmillError(f"{path} cannot be read as HDF5 ({error}).") from None
        keys: list[str] = []
        file.visit(keys.append)
        for key in keys:
            if file.get(key, getclass=True) is h5py.Dataset:
                yield path, key, partial(file.get, key)


def _to_vectors(array: np.ndarray) -> np.ndarray | str:
    if array.size == 0:
        return "empty"
    has_valid_shape = array.ndim in (1, 2) or (array.ndim == 3 and len(array) == 1)
    if array.dtype.kind not in "fiub" or not has_valid_shape:
        return f"shaped {array.shape} of {array.dtype}, not (T, D), (1, T, D) or (D,) numbers"
    if not np.isfinite(array).all():
        return "not finite"
    if np.abs(array).max() > np.finfo(np.float16).max:
        return "beyond the store's limit of 65,504"
    return array.reshape(-1, array.shape[-1]).astype(np.float16)
