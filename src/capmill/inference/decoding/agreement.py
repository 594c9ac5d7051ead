"""Confidence from a model's own samples: where it cannot tell what it sees, they disagree."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import mean

from capmill.models.outputs import Candidate
from capmill.text.words import compute_word_overlap, get_content_words

_TYPICAL_TOKEN_COUNT = 10  # of a short caption


def compute_agreement(best: Candidate, samples: Sequence[Candidate]) -> float:
    """From 0 to 1: the geometric mean of the captions' overlap and the samples' probability.

    The probability is not normalised by each sample's own length, because a longer caption makes
    more claims.
    """
    word_sets = [get_content_words(candidate.text) for candidate in (best, *samples)]
    overlap = mean(compute_word_overlap(*pair) for pair in combinations(word_sets, 2))
    log_probability = mean(sample.log_probability or 0 for sample in samples)
    return math.sqrt(overlap * math.exp(log_probability / _TYPICAL_TOKEN_COUNT))
