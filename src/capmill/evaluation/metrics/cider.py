"""CIDEr-D as a sparse dot product, for scoring, validation, rewards and consensus.

CIDEr clips a caption's count of each n-gram to the reference's. min(a, b) is the number of k
with a >= k and b >= k, so with one column for each (n-gram, k-th use) the clipped product is
an ordinary one. References are counted once and reused. An n-gram is identified by a 64-bit hash,
so that all of them are counted in arrays.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b
from itertools import chain

import numpy as np
from scipy.sparse import csr_array

from capmill.evaluation.metrics.overlap import ORDERS, Caption

_SIGMA = 6.0
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class NgramVectors:
    """A sparse TF-IDF vector for each caption."""

    matrix: csr_array
    lengths: np.ndarray
    columns: np.ndarray  # the hash of each column, sorted


class Cider:
    def __init__(self, references: Sequence[Sequence[Caption]]) -> None:
        """`references` holds each clip's captions. They also set the document frequencies."""
        self._references = list(chain.from_iterable(references))
        self._starts = np.cumsum([0, *map(len, references)])
        rows, _, hashes = _hash_ngrams(self._references)
        clips = np.repeat(np.arange(len(references)), np.diff(self._starts))[rows]
        occurrences, _ = _count_repeats(clips, hashes)
        unique, frequencies = np.unique(hashes[occurrences == 0], return_counts=True)
        self._ngrams = unique[frequencies > 1]
        # The last weight is for n-grams that occur in at most one clip.
        self._weights = math.log(len(references)) - np.log([*frequencies[frequencies > 1], 1])

    @cached_property
    def _vectors(self) -> NgramVectors:
        return self.build_vectors(self._references)

    def score_captions(
        self, captions: Sequence[Caption], clips: Sequence[int] | None = None
    ) -> np.ndarray:
        """Each caption's CIDEr against its clip's references. By default caption i is clip i's."""
        clip_ids = np.arange(len(captions)) if clips is None else np.asarray(clips)
        first, counts = self._starts[clip_ids], np.diff(self._starts)[clip_ids]
        caption = np.repeat(np.arange(len(captions)), counts)
        reference = np.arange(len(caption)) + np.repeat(first - (counts.cumsum() - counts), counts)
        candidates = self.build_vectors(captions, self._vectors)
        products = candidates.matrix[caption].multiply(self._vectors.matrix[reference]).sum(1)
        length_gaps = candidates.lengths[caption] - self._vectors.lengths[reference]
        scores = _apply_length_penalty(products, length_gaps)
        return np.bincount(caption, scores, len(captions)) / counts

    def score_pairs(self, captions: Sequence[Caption], references: Sequence[Caption]) -> np.ndarray:
        """(captions, references): the CIDEr of each against each alone."""
        targets = self.build_vectors(references)
        candidates = self.build_vectors(captions, targets)
        products = (candidates.matrix @ targets.matrix.T).toarray()
        return _apply_length_penalty(products, candidates.lengths[:, None] - targets.lengths)

    def build_vectors(
        self, captions: Sequence[Caption], basis: NgramVectors | None = None
    ) -> NgramVectors:
        """Vectors of references, or with `basis`, of candidates in the columns of `basis`."""
        rows, orders, hashes = _hash_ngrams(captions)
        occurrences, counts = _count_repeats(rows, hashes)
        weights, parts = self._weights[_find_sorted(hashes, self._ngrams)], rows * ORDERS + orders
        norms = np.sqrt(np.bincount(parts, (counts * weights) ** 2 * (occurrences == 0)))[parts]
        values = (counts * weights if basis is None else weights) / np.where(norms, norms, 1)
        keys = hashes + occurrences.astype(np.uint64)
        if basis is None:
            columns, indices = np.unique(keys, return_inverse=True)
        else:
            columns, indices = basis.columns, _find_sorted(keys, basis.columns)
        kept, shape = indices >= 0, (len(captions), max(len(columns), 1))
        matrix = csr_array((values[kept], (rows[kept], indices[kept])), shape)
        lengths = np.array([max(len(caption), 1) for caption in captions])
        return NgramVectors(matrix, lengths, columns)


@lru_cache(maxsize=1 << 17)
def _hash_word(word: Hashable) -> int:
    return int.from_bytes(blake2b(str(word).encode(errors="surrogatepass"), digest_size=8).digest())


def _hash_ngrams(captions: Sequence[Caption]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each use of an n-gram: its caption, n - 1, and its hash."""
    words = np.fromiter(map(_hash_word, chain.from_iterable(captions)), np.uint64)
    rows = np.repeat(np.arange(len(captions)), np.fromiter(map(len, captions), int))
    hashes, parts = words, []
    for order in range(ORDERS):
        starts = np.flatnonzero(rows[order:] == rows[: len(hashes)])
        parts.append((rows[starts], np.full(len(starts), order), hashes[starts]))
        hashes = hashes[:-1] * _HASH_MULTIPLIER + words[order + 1 :]
    rows, orders, hashes = map(np.concatenate, zip(*parts, strict=True))
    return rows, orders, hashes


def _count_repeats(rows: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each n-gram: its occurrence index within its row, and its count in that row."""
    pairs = hashes * _HASH_MULTIPLIER + rows.astype(np.uint64)
    order = np.argsort(pairs)
    _, sizes = np.unique(pairs, return_counts=True)
    occurrences, counts = np.empty((2, len(hashes)), int)
    occurrences[order] = np.arange(len(hashes)) - np.repeat(sizes.cumsum() - sizes, sizes)
    counts[order] = np.repeat(sizes, sizes)
    return occurrences, counts


def _find_sorted(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Each key's index in `sorted_keys`, or -1."""
    distinct, inverse = np.unique(keys, return_inverse=True)  # searching for sorted keys is faster
    first, end = (np.searchsorted(sorted_keys, distinct, side) for side in ("left", "right"))
    return np.where(end > first, first, -1)[inverse]


def _apply_length_penalty(products: np.ndarray, length_gaps: np.ndarray) -> np.ndarray:
    return 10 / ORDERS * products * np.exp(-(length_gaps**2) / (2 * _SIGMA**2))
