"""The COCO evaluation's tokenizer: Stanford's PTBTokenizer, less punctuation."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import islice

import regex

from capmill.evaluation.metrics.java import run_java
from capmill.runtime.errors import CapmillError
from capmill.text.words import insert_segment_spaces

Tokens = tuple[str, ...]
_PUNCTUATION = frozenset("'' ' `` ` . ? ! , : - -- ... ;".split())
# COCO's Java programs drop the vowel signs of the scripts from Devanagari to Burmese, and of
# Khmer, or split words at them. So such a word passes through Java spelt in Latin letters.
_SCRIPTS = r"[\u0900-\u109f\u1780-\u17ff]"
_CHARACTER = rf"(?:(?={_SCRIPTS})[\p{{L}}\p{{M}}\p{{N}}])"
_UNSUPPORTED_WORD = regex.compile(rf"({_CHARACTER}(?:{_CHARACTER}|[\u200c\u200d])*)|{_SCRIPTS}")
_ENCODED_WORD = re.compile("zqz((?:[a-p]{4})+)zqz")
_HEX, _LETTERS = "0123456789abcdef", "abcdefghijklmnop"
_CLASS = "edu.stanford.nlp.process.PTBTokenizer"


def encode_unsupported_words(text: str) -> str:
    """Encode the words that Java would break in Latin letters, and drop their punctuation."""

    def encode_word(match: regex.Match[str]) -> str:
        digits = unicodedata.normalize("NFC", match[1] or "").encode("utf-16-be").hex()
        return f" zqz{digits.translate(str.maketrans(_HEX, _LETTERS))}zqz " if digits else " "

    return text if text.isascii() else _UNSUPPORTED_WORD.sub(encode_word, text)


def _decode_unsupported_words(line: str) -> str:
    def decode_word(match: re.Match[str]) -> str:
        digits = match[1].translate(str.maketrans(_LETTERS, _HEX))
        return bytes.fromhex(digits).decode("utf-16-be", errors="replace")

    return _ENCODED_WORD.sub(decode_word, line)


def tokenize(groups: Sequence[Sequence[str]]) -> list[list[Tokens]]:
    """Each caption's tokens, in the same groups."""
    # Any kind of line break in a caption would shift every later one to the wrong video.
    texts = (insert_segment_spaces(text) for group in groups for text in group)
    lines = [" ".join(encode_unsupported_words(text).split()) for text in texts]
    arguments = f"-Xmx512m -cp stanford-corenlp-3.4.1.jar {_CLASS} -preserveLines -lowerCase"
    process = run_java("tokenizer", arguments, "\n".join([*lines, "end"]).encode(errors="replace"))
    tokenized = _decode_unsupported_words(process.stdout.decode()).rstrip().split("\n")[:-1]
    if process.returncode or len(tokenized) != len(lines):
        raise CapmillError(f"The COCO tokenizer failed: {process.stderr.decode()[-500:]}")
    captions = (tuple(t for t in line.split() if t not in _PUNCTUATION) for line in tokenized)
    return [list(islice(captions, len(group))) for group in groups]
