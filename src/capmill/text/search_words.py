"""Text as the words that a search compares."""

import unicodedata

import regex

# Scripts without spaces are compared character by character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+", regex.V1)
_ACCENTS = regex.compile("[\u0300-\u036f]")
STOP_WORDS = frozenset(
    "a an and are as at be by for from in into is it its of on or some the their to with".split()
)


def split_search_words(text: str) -> list[str]:
    """Without case, accents and punctuation."""
    return _WORD.findall(_ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold())))
