"""A limit on repeated phrases, without which a small model loops in a paragraph."""

import statistics
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from capmill.settings.vlm import MAX_TOKENS
from capmill.text.words import are_paragraphs

SPACE_MARKS = ("Ġ", "▁")  # how byte-level BPE and SentencePiece vocabularies write a space
_MIN_REPEAT = 2  # pairs such as "the man" recur in any paragraph


@dataclass(frozen=True)
class RepeatLimit:
    """Forbids the word that would make a caption repeat more than `word_count` words in a row.

    Only a word's first token is forbidden, so no word is cut short, and a script without spaces
    has no limit.
    """

    word_count: int
    starts_word: Callable[[int], bool]

    def find_forbidden_tokens(self, tokens: Sequence[int]) -> list[int]:
        starts = [i for i, token in enumerate(tokens) if i == 0 or self.starts_word(token)]
        words = [tokens[start:end] for start, end in pairwise([*starts, len(tokens)])]
        count = self.word_count
        phrase = words[-count:]
        return [words[i][0] for i in range(count, len(words)) if words[i - count : i] == phrase]


def choose_max_repeat(captions: Sequence[str]) -> int | None:
    """The longest repeat that the median caption has, or None unless they are paragraphs."""
    if not are_paragraphs(captions):
        return None
    return max(statistics.median_high(map(compute_longest_repeat, captions)), _MIN_REPEAT)


def compute_longest_repeat(text: str) -> int:
    """Return the word count of the longest phrase that occurs twice in `text`."""
    words = text.split()[:MAX_TOKENS]  # training truncates a longer caption

    def has_no_repeat(length: int) -> bool:
        phrases = [tuple(words[i : i + length]) for i in range(len(words) - length + 1)]
        return len(set(phrases)) == len(phrases)

    return bisect_left(range(1, len(words)), True, key=has_no_repeat)
