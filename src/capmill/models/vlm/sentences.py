"""From a model's reply to a caption: reasoning blocks and sentence boundaries."""

import re
from itertools import pairwise

_CLOSERS = r"[\"'”’)\]»」*]*"
_FINAL_PUNCTUATION = re.compile(rf"[.!?…。！？।؟]{_CLOSERS}$")
_REASONING_START = re.compile(r"<think(?:ing)?>|\[THINK\]|◁think▷|<\|channel>")
_REASONING_END = re.compile(r"</think(?:ing)?>|\[/THINK\]|◁/think▷|<channel\|>")
# Excludes the full stop after an initial, a title or a list number.
_SENTENCE_END = re.compile(
    rf"(?:(?<=\w\w)(?<!\b\d\d)(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)\.|[!?।؟]){_CLOSERS}(?!\S| [a-z])"
    rf"|[。！？]{_CLOSERS}"
)


def remove_trailing_fragment(text: str) -> str:
    """Truncate `text` after its last complete sentence or, if there is none, its last clause."""
    if ends := [match.end() for match in _SENTENCE_END.finditer(text)]:
        return text[: ends[-1]]
    return text.rpartition(", ")[0] or text


def format_sentence(text: str) -> str:
    """Capitalise `text` and add final punctuation, which a chat model may omit."""
    text = text[:1].upper() + text[1:]
    return text if not text or _FINAL_PUNCTUATION.search(text) else text.rstrip(" ,;:") + "."


def strip_reasoning(text: str) -> str:
    """Return the answer that follows a thinking model's reasoning, or "" if there is none.

    The chat template may open the reasoning block, so that `text` holds only its end tag.
    """
    answer = _REASONING_END.split(text)[-1]
    return " ".join(_REASONING_START.split(answer)[0].split())


def has_complete_sentence(text: str) -> bool:
    return _SENTENCE_END.search(text) is not None


def split_sentences(text: str) -> list[str]:
    """Each sentence keeps the space before it."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)]) if start < end]


def remove_repeated_sentences(text: str) -> str:
    """Keep each sentence's first occurrence, whatever its case and punctuation."""
    kept: dict[tuple[str, ...], str] = {}
    for sentence in split_sentences(text):
        kept.setdefault(tuple(re.findall(r"\w+", sentence.casefold())), sentence)
    return "".join(kept.values())
