"""The training clips' embeddings and captions, for consensus decoding."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from capmill.evaluation.metrics.cider import Cider
from capmill.features.bank import ClipFeatures
from capmill.features.spec import FeatureSpec
from capmill.inference.decoding.clauses import MainVerbDetector
from capmill.runtime.errors import CapmillError
from capmill.storage.files import read_record
from capmill.storage.migrations import FORMAT_1_NEIGHBOURS_FILE, migrate_neighbour_captions
from capmill.storage.records import Record
from capmill.text.words import split_words

Words = tuple[str, ...]  # one caption
ARRAYS_FILE, CAPTIONS_FILE = "neighbours.safetensors", "neighbours.json"
_RIDGE = 0.2


class _CaptionRecord(Record):
    streams: list[str]
    captions: list[list[str]]  # of each clip, as words joined by spaces


def select_comparable_streams(streams: Mapping[str, FeatureSpec]) -> list[str]:
    """Return the streams that clips are compared by: the visual vectors, if there are any."""
    for kinds in (("vectors",), ("sound", "category")):
        if names := [name for name, spec in streams.items() if spec.kind in kinds]:
            break
    return names


def _compute_mean_directions(clip: ClipFeatures, streams: Sequence[str]) -> list[np.ndarray]:
    """Return each stream's unit vectors, averaged over time."""
    rows = (clip.streams[name].astype(np.float32) for name in streams)
    return [(x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12)).mean(0) for x in rows]


def _compute_direction(means: list[np.ndarray], centre: np.ndarray) -> np.ndarray:
    """Concatenate `means` so that a dot product is the mean of the streams' centred cosines."""
    if not means:
        return centre
    parts = np.split(np.hstack(means) - centre, np.cumsum([len(mean) for mean in means])[:-1])
    units = [part / (np.linalg.norm(part) + 1e-9) for part in parts]
    return np.hstack(units) / np.float32(len(parts) ** 0.5)


def compute_regression_weights(pairwise: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Kernel ridge regression: each neighbour's weight (n,), from cosines (n, n) and (n,).

    Unlike a plain average, near-duplicate neighbours share one vote, and a weight can be negative.
    """
    gram, target = (np.exp(cosines.astype(float) - 1) + 1 for cosines in (pairwise, query))
    return np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), target)


@dataclass(frozen=True)
class Neighbours:
    streams: list[str]
    centre: np.ndarray
    directions: np.ndarray  # (clips, width)
    captions: list[list[Words]]  # of each clip

    @classmethod
    def from_clips(
        cls, clips: Iterable[ClipFeatures], streams: list[str], captions: Sequence[Sequence[str]]
    ) -> Self:
        means = [_compute_mean_directions(clip, streams) for clip in clips]
        centre = np.mean([np.hstack(mean or [np.zeros(1, np.float32)]) for mean in means], 0)
        directions = np.stack([_compute_direction(mean, centre) for mean in means])
        words = [[tuple(split_words(text)) for text in texts] for texts in captions]
        return cls(streams, centre, directions, words)

    def save(self, directory: Path) -> None:
        arrays = {"centre": self.centre, "directions": self.directions}
        (directory / ARRAYS_FILE).write_bytes(save(arrays))
        captions = [[" ".join(caption) for caption in clip] for clip in self.captions]
        _CaptionRecord(streams=self.streams, captions=captions).write(directory / CAPTIONS_FILE)

    @classmethod
    def load(cls, directory: Path, streams: Mapping[str, FeatureSpec]) -> Self:
        try:
            if (path := directory / FORMAT_1_NEIGHBOURS_FILE).exists():
                arrays, words = load_file(path), read_record(directory / "vocabulary.json")["words"]
                names = select_comparable_streams(streams)
                texts = migrate_neighbour_captions(arrays, words)
            else:
                arrays = load_file(directory / ARRAYS_FILE)
                record = _CaptionRecord.read(directory / CAPTIONS_FILE)
                names, texts = record.streams, record.captions
            captions = [[tuple(caption.split()) for caption in clip] for clip in texts]
            return cls(names, arrays["centre"], arrays["directions"], captions)
        except (SafetensorError, KeyError, IndexError, FileNotFoundError) as error:
            raise CapmillError(
                f"The training captions in {directory} are missing or damaged ({error}). "
                "Copy the folder again."
            ) from None

    @cached_property
    def cider(self) -> Cider:
        """A scorer with the training captions' document frequencies."""
        return Cider(self.captions)

    @cached_property
    def verb_detector(self) -> MainVerbDetector:
        return MainVerbDetector([caption for clip in self.captions for caption in clip])

    @cached_property
    def _non_final_words(self) -> set[str]:
        """Frequent words, such as "a" and "with", that almost never end a caption."""
        captions = [caption for clip in self.captions for caption in clip if caption]
        counts = Counter(word for caption in captions for word in caption)
        final = Counter(caption[-1] for caption in captions)
        return {word for word, n in counts.items() if n >= 20 and final[word] < 0.02 * n}

    def is_complete_caption(self, caption: Sequence[str]) -> bool:
        """CIDEr rewards an ending such as "with a", so consensus must exclude such captions."""
        return bool(caption) and caption[-1] not in self._non_final_words

    def get_votes(self, clip: ClipFeatures, count: int) -> tuple[list[Words], list[float]]:
        """Return the captions of the `count` nearest training clips, and each caption's weight."""
        means = _compute_mean_directions(clip, self.streams)
        cosines = self.directions @ _compute_direction(means, self.centre)
        nearest = np.argsort(-cosines, kind="stable")[:count]
        directions, groups = self.directions[nearest], [self.captions[row] for row in nearest]
        weights = compute_regression_weights(directions @ directions.T, cosines[nearest])
        shares = [w / len(group) for w, group in zip(weights, groups, strict=True) for _ in group]
        return [caption for group in groups for caption in group], shares
