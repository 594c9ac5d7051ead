"""Statistics of the captions' wording: rare words, variety and length."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from capmill.storage.files import Json
from capmill.text.frequency import FREQUENCY_CLASSES
from capmill.text.vocabulary import Vocabulary
from capmill.text.words import split_words


def compute_wording_statistics(
    captions: Mapping[str, str],
    references: Mapping[str, Sequence[str]],
    training: Iterable[str],
    vocabulary: Vocabulary | None,
) -> Json:
    """Recall and precision count each clip's distinct words, against all of its references.

    They are None without a vocabulary, and `novel` is None without training captions.
    """
    tokens = {clip: tuple(split_words(caption)) for clip, caption in captions.items()}
    classes = zip(vocabulary.words, vocabulary.classes, strict=True) if vocabulary else ()
    get_class = dict(classes).get
    predicted, expected, hits = (Counter[int | None]() for _ in range(3))
    for clip, caption in tokens.items():
        reference_words = set().union(*map(split_words, references[clip]))
        predicted.update(map(get_class, set(caption)))
        expected.update(map(get_class, reference_words))
        hits.update(map(get_class, reference_words.intersection(caption)))
    seen, repeats = {tuple(split_words(caption)) for caption in training}, Counter(tokens.values())
    novel = sum(caption not in seen for caption in tokens.values()) / len(tokens)

    def compute_rates(totals: Counter[int | None]) -> Json:
        return {FREQUENCY_CLASSES[k]: hits[k] / totals[k] if totals[k] else None for k in (1, 2, 3)}

    return {
        "recall": compute_rates(expected),
        "precision": compute_rates(predicted),
        "vocabulary_used": len(set().union(*tokens.values())),
        "distinct": len(repeats) / len(tokens),
        "novel": novel if seen else None,
        "length": sum(map(len, tokens.values())) / len(tokens),
        "commonest": max(repeats.values()) / len(tokens),
    }
