"""The vocabulary of the word-level models, built from training captions only."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from capmill.runtime.errors import CapmillError
from capmill.settings.text import MAX_WORDS
from capmill.storage.files import Json
from capmill.text.frequency import FREQUENCY_CLASSES, NO_CLASS, UMT, classify_word_frequencies
from capmill.text.words import join_words, split_words

SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unknown>")
PAD, START, END, UNKNOWN = range(4)
_MAX_UNKNOWN_RATE = 0.05  # of the training tokens, for `min_count: auto`


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]  # special tokens first, then by descending count
    counts: list[int]
    classes: list[int]
    max_words: int

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def index(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.words)}

    def encode(self, caption: str) -> list[int]:
        """Return token ids, without START and END."""
        return [self.index.get(word, UNKNOWN) for word in split_words(caption)[: self.max_words]]

    def decode(self, tokens: Iterable[int]) -> str:
        return join_words(self.words[token] for token in tokens)

    def append_to(self, base: "Vocabulary") -> "Vocabulary":
        """For fine-tuning: keep the token ids of `base`, and append the new words."""
        merged = base.words + [word for word in self.words if word not in base.index]
        tokens = [self.index.get(word) for word in merged]
        return Vocabulary(
            merged,
            [0 if token is None else self.counts[token] for token in tokens],
            # Words absent from the new captions are UMTs, so that FAD ignores them.
            [UMT if token is None else self.classes[token] for token in tokens],
            max(self.max_words, base.max_words),
        )


def build_vocabulary(
    videos: Sequence[Sequence[str]],
    min_count: int | str,
    max_words: int | str,
    gamma: float,
    delta: float,
) -> tuple[Vocabulary, Json]:
    """Return the vocabulary of each video's captions, and coverage statistics."""
    tokenized = [[split_words(caption) for caption in captions] for captions in videos]
    counts = Counter(word for captions in tokenized for caption in captions for word in caption)
    lengths = np.array([len(caption) for captions in tokenized for caption in captions])

    def count_unknown(threshold: int) -> int:
        return sum(count for count in counts.values() if count < threshold)

    if isinstance(min_count, str):
        limit = _MAX_UNKNOWN_RATE * counts.total()
        min_count = next(n for n in (3, 2, 1) if count_unknown(n) <= limit)
    if isinstance(max_words, str):
        max_words = _choose_max_words(lengths)
    retained = sorted((w for w in counts if counts[w] >= min_count), key=lambda w: (-counts[w], w))
    classes, rule = classify_word_frequencies(tokenized, gamma, delta)
    vocabulary = Vocabulary(
        [*SPECIAL_TOKENS, *retained],
        [0] * len(SPECIAL_TOKENS) + [counts[word] for word in retained],
        [NO_CLASS] * len(SPECIAL_TOKENS) + [classes[word] for word in retained],
        max_words,
    )
    return vocabulary, {
        "words": len(retained),
        "min_count": min_count,
        "max_words": max_words,
        "captions": len(lengths),
        "cut_captions": int((lengths > max_words).sum()),
        "tokens": counts.total(),
        "unknown_words": len(counts) - len(retained),
        "unknown_tokens": count_unknown(min_count),
        "frequency_rule": rule,
        "classes": {
            FREQUENCY_CLASSES[class_id]: vocabulary.classes.count(class_id)
            for class_id in (1, 2, 3)
        },
    }


def _choose_max_words(lengths: np.ndarray) -> int:
    """Return the 99.5th percentile. Truncated captions teach a model to stop mid-sentence."""
    length = int(np.quantile(lengths, 0.995, method="higher"))
    if length > MAX_WORDS:
        raise CapmillError(
            f"{(lengths > MAX_WORDS).sum():,} of the {len(lengths):,} training captions are longer "
            f"than the limit of {MAX_WORDS} words (or characters, in a script without spaces). "
            "Shorten them, divide their videos into segments, or set `text.max_words` to cut them."
        )
    return length
