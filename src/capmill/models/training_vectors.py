"""The mean feature vector of each training clip, for detecting re-encoded copies."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from capmill.datasets.corpus import Clip
from capmill.features.copies import compute_mean_vectors, find_similar_rows
from capmill.features.reader import FeatureReader
from capmill.features.spec import FeatureSpec
from capmill.models.card import read_pooled_cards
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.storage.files import compute_digest

VECTORS_FILE = "trained_on.safetensors"
# Each array is named ROLE/SPEC_ID. Inherited arrays come from the model that `start_from` names.
_OWN, _INHERITED = "own", "inherited"


def write_training_vectors(
    directory: Path, reader: FeatureReader, clips: Sequence[Clip], start_from: Path | None
) -> None:
    inherited = _read_vectors(start_from, (_OWN, _INHERITED)) if start_from else {}
    if start_from and _lacks_vectors(start_from):
        inherited["unknown"] = np.zeros((0, 1), np.float16)  # matches no stream, which gives a note
    arrays = {f"{_INHERITED}/{spec_id}": vectors for spec_id, vectors in inherited.items()}
    own_streams = {name: spec for name, spec in reader.index.streams.items() if "/" not in name}
    for spec_id, stream in list(_select_streams(own_streams).items())[:1]:
        arrays[f"{_OWN}/{spec_id}"] = _compute_vectors(reader, clips, stream)
    if arrays:
        (directory / VECTORS_FILE).write_bytes(save(arrays))


def check_test_clips(
    directory: Path, reader: FeatureReader, is_foreign: bool, allow_copies: bool
) -> list[str]:
    """Raise for test clips that are copies of training clips, and return notes on uncertain ones.

    Without `is_foreign` the model's own clips are this dataset's, which `gather` has compared.
    """
    stored = _read_vectors(directory, (_OWN, _INHERITED) if is_foreign else (_INHERITED,))
    streams = _select_streams(reader.index.streams)
    test = reader.index.list_usable_clips(reader.corpus, "test")
    identical, similar = set[str](), set[str]()
    for spec_id in stored.keys() & streams.keys() if test else ():
        vectors = _compute_vectors(reader, test, streams[spec_id])
        for index, is_identical in find_similar_rows(stored[spec_id], vectors):
            (identical if is_identical else similar).add(test[index].id)
    notes = []
    if identical:
        notes.append(
            f"{len(identical):,} of the test clips are copies of clips that the model in "
            f"{directory} was trained on: {format_truncated_list(sorted(identical))}."
        )
        if not allow_copies:
            raise CapmillError(
                f"{notes[0]} Take them out of the test split. If they are different clips after "
                "all, set `allow_copies: true` for the dataset."
            )
    if similar := similar - identical:
        notes.append(
            f"{len(similar):,} of the test clips may be re-encoded copies of the model's training "
            f"clips, because their features are very close: {format_truncated_list(sorted(similar))}."
        )
    if streams and ((is_foreign and _lacks_vectors(directory)) or stored.keys() - streams.keys()):
        notes.append(
            "capmill cannot tell whether test clips are remuxed or re-encoded copies of the "
            f"model's training clips: {directory} holds no features of those clips for comparison."
        )
    return notes


def _lacks_vectors(directory: Path) -> bool:
    cards = read_pooled_cards(directory).values()
    return any(card.training and VECTORS_FILE not in card.files for card in cards)


def _select_streams(streams: Mapping[str, FeatureSpec]) -> dict[str, str]:
    """Return the visual streams' names, by a digest that is equal for comparable vectors."""
    return {
        compute_digest(spec.get_identity() | {"precision": None}): name
        for name, spec in streams.items()
        if spec.weights and spec.kind in ("vectors", "tokens")
    }


def _compute_vectors(reader: FeatureReader, clips: Sequence[Clip], stream: str) -> np.ndarray:
    return compute_mean_vectors(reader.read(clip, stream) for clip in clips).astype(np.float16)


def _read_vectors(directory: Path, roles: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Return the vectors of the model and of its members, by spec id."""
    arrays: dict[str, list[np.ndarray]] = {}
    for member, card in read_pooled_cards(directory).items():
        stored = load_file(member / VECTORS_FILE) if VECTORS_FILE in card.files else {}
        for name, vectors in sorted(stored.items()):
            role, _, spec_id = name.partition("/")
            if role in roles:
                arrays.setdefault(spec_id, []).append(vectors)
    return {spec_id: np.concatenate(parts) for spec_id, parts in arrays.items()}
