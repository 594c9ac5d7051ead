"""Word tokenisation and detokenisation of captions."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import regex

# These scripts have no spaces between words. In Chinese and Japanese each character counts as one.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"
# In Thai, Lao, Burmese and Khmer a word is a cluster: a letter with its dependent signs.
_CLUSTERED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_LEADING_VOWELS = "\u0e40-\u0e44\u0ec0-\u0ec4"
_TRAILING_VOWELS = "\u0e30\u0e32\u0e33\u0e45\u0eb0\u0eb2\u0eb3\u0ebd"
_SEGMENT = regex.compile(
    rf"""[{_IDEOGRAPHS}]
    | (?=[{_CLUSTERED}]) [{_LEADING_VOWELS}]* \p{{L}}
      (?: [\u1039\u17d2] \p{{L}}           # a letter that is stacked below
        | [\u1000-\u1021] \u1037? \u103a   # a Burmese letter that closes the syllable
        | [\p{{M}}\u200c\u200d{_TRAILING_VOWELS}]
      )*""",
    regex.VERBOSE,
)
_INSERTED_SPACE = re.compile(f"(?<=[{_IDEOGRAPHS}{_CLUSTERED}]) (?=[{_IDEOGRAPHS}{_CLUSTERED}])")
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}](?:.*[\p{L}\p{N}\p{M}])?(?:(?<=\p{M})[\u200c\u200d])?")
_PARAGRAPH_WORDS = 30  # the mean length from which captions count as paragraphs

STOP_WORDS = frozenset(
    """a about above after again against all am an and any are as at be because been before being
    below between both but by can did do does doing down during each few for from further had has
    have having he her here hers herself him himself his how i if in into is it its itself just me
    more most my myself no nor not now of off on once only or other our ours out over own s same she
    should so some such t than that the their theirs them themselves then there these they this
    those through to too under until up very was we were what when where which while who whom why
    will with you your yours yourself""".split()
)
# These also occur in Spanish, Italian, German or Dutch.
_SHARED_WORDS = frozenset("a an am as do he i in is me no on s so t to was".split())


def split_words(caption: str) -> list[str]:
    """Return the lower-case words of `caption`, without surrounding punctuation."""
    if not caption.isascii():
        caption = insert_segment_spaces(unicodedata.normalize("NFC", caption).replace("’", "'"))
    return [word for piece in caption.lower().split() if (word := _strip_punctuation(piece))]


def get_content_words(caption: str) -> frozenset[str]:
    return frozenset(split_words(caption)) - STOP_WORDS


def compute_word_overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """Return the F1 score of two sets of words, or 0 if both are empty."""
    return 2 * len(first & second) / max(len(first) + len(second), 1)


def insert_segment_spaces(caption: str) -> str:
    """Insert spaces around each segment of a script that has no word separators."""
    return caption if caption.isascii() else _SEGMENT.sub(r" \g<0> ", caption)


def join_words(caption: Iterable[str]) -> str:
    return _INSERTED_SPACE.sub("", " ".join(caption))


@lru_cache(maxsize=1 << 16)
def _strip_punctuation(piece: str) -> str:
    """Keeps a joiner after a final mark, where it is part of a Malayalam or Sinhala letter."""
    word = _WORD.search(piece)
    return word[0] if word else ""


def is_english(captions: Sequence[str]) -> bool:
    """Heuristic, from the fraction of captions with an English function word or an -ing form."""
    sample = [split_words(caption) for caption in captions[:: max(1, len(captions) // 2000)]]
    markers = STOP_WORDS - _SHARED_WORDS
    english_count = sum(
        caption[:1] in (["a"], ["an"]) or any(w in markers or w.endswith("ing") for w in caption)
        for caption in sample
    )
    return english_count >= 0.25 * len(sample)


def are_paragraphs(captions: Iterable[str]) -> bool:
    lengths = [len(insert_segment_spaces(text).split()) for text in captions]
    return sum(lengths) > _PARAGRAPH_WORDS * len(lengths)
