"""Distinguishing a sentence ("a man plays a guitar") from a fragment ("a man playing a guitar").

English verbs are learned from the training captions: "is playing" shows that "plays" is a verb.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

_BE = frozenset("is are was were".split())
_AUXILIARIES = _BE | frozenset("has have does it's he's she's there's they're".split())
_PLURALS = frozenset("people men women children they".split())
# After one of these, a verb no longer belongs to the main clause.
_SUBORDINATORS = frozenset("who that which where while when as how what".split())
_BEFORE_NOUNS = frozenset("a an the some of to with in on for from his her their two".split())
# "A video of a man is talking" has a verb, but is not a sentence.
_MEDIA_NOUNS = frozenset("video clip scene picture footage".split())


class MainVerbDetector:
    def __init__(self, captions: Sequence[Sequence[str]]) -> None:
        pairs = Counter(pair for caption in captions for pair in pairwise(caption))
        verbs, nouns = Counter[str](), Counter[str]()
        for (previous, word), count in pairs.items():
            if previous in _BE and word.endswith("ing"):
                verbs.update(dict.fromkeys(_list_stems(word), count))
            elif previous in _BEFORE_NOUNS and previous != "to":
                nouns[word] += count
        # "Is gaming" is far rarer than "a game", so "games" is classified as a noun.
        self._base_forms = {stem for stem, count in verbs.items() if 2 * count > nouns[stem]}
        self._third_person = {_to_third_person(stem) for stem in self._base_forms}
        # The detector does not apply to another language, or to label-like captions.
        self.is_applicable = 2 * sum(map(self.has_main_verb, captions)) > len(captions)

    def has_main_verb(self, caption: Sequence[str]) -> bool:
        for index, (previous, word) in enumerate(pairwise(["", *caption])):
            if word in _SUBORDINATORS or (word == "of" and previous in _MEDIA_NOUNS and index <= 3):
                return False
            if word in _AUXILIARIES:
                return True
            if index and previous not in _BEFORE_NOUNS and not previous.endswith("ing"):
                is_plural = previous in _PLURALS or previous.endswith("s")
                if word in self._third_person or (is_plural and word in self._base_forms):
                    return True
        return False


def _list_stems(participle: str) -> set[str]:
    """Return the possible stems: "riding" gives "ride", and "cutting" gives "cut"."""
    stem = participle.removesuffix("ing")
    return {stem, f"{stem}e", stem[:-1] if stem[-2:] == 2 * stem[-1:] else stem}


def _to_third_person(stem: str) -> str:
    if stem.endswith(("s", "x", "z", "ch", "sh", "o")):
        return f"{stem}es"
    return f"{stem[:-1]}ies" if stem.endswith("y") and stem[-2:-1] not in "aeiou" else f"{stem}s"
