"""Consensus decoding, or minimum Bayes risk (MBR): the candidate with the highest expected CIDEr.

The references are unknown, so two kinds of pseudo-reference replace them: the model's own samples,
and the captions of the nearest training clips.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from capmill.features.bank import ClipFeatures
from capmill.inference.decoding.neighbours import Neighbours
from capmill.models.outputs import Candidate
from capmill.settings.search import SearchSettings
from capmill.text.words import split_words


def deduplicate_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    by_text: dict[str, Candidate] = {}
    for candidate in candidates:
        by_text.setdefault(candidate.text, candidate)
    return list(by_text.values())


def select_shortlist(
    candidates: Iterable[Candidate], neighbours: Neighbours, settings: SearchSettings
) -> list[Candidate]:
    """The likeliest complete sentences, because a string of frequent words can maximise CIDEr."""
    kept = deduplicate_candidates(candidates)
    kept = [c for c in kept if neighbours.is_complete_caption(split_words(c.text))] or kept
    if settings.sentences and (detector := neighbours.verb_detector).is_applicable:
        kept = [c for c in kept if detector.has_main_verb(split_words(c.text))] or kept
    if any(candidate.log_probability is None for candidate in kept):
        return kept
    kept.sort(key=lambda candidate: -(candidate.log_probability or 0))
    return kept[: max(settings.beam, int(len(kept) * settings.shortlist + 1e-9))]


def compute_expected_cider(
    candidates: Sequence[Candidate],
    samples: Sequence[Candidate],
    clip: ClipFeatures,
    neighbours: Neighbours,
    settings: SearchSettings,
) -> np.ndarray:
    """Each candidate's weighted CIDEr against the samples and the neighbours' captions."""
    count = settings.neighbours
    captions, weights = neighbours.get_votes(clip, count) if count else ([], [])
    share = settings.neighbour_share if samples and captions else float(bool(captions))
    references = [*(split_words(sample.text) for sample in samples), *captions]
    votes = [*((1 - share) / len(samples) for _ in samples), *(share * w for w in weights)]
    hypotheses = [split_words(candidate.text) for candidate in candidates]
    return neighbours.cider.score_pairs(hypotheses, references) @ votes
