"""BLEU-4 and ROUGE-L as the COCO evaluation computes them, and the n-grams that CIDEr counts too."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from capmill.evaluation.metrics.tokenizer import Tokens

Caption = Sequence[Hashable]  # words or token ids
ORDERS = 4
_BETA = 1.2  # ROUGE-L's weight of recall


def count_ngrams(caption: Caption) -> Counter[tuple[Hashable, ...]]:
    words = tuple(caption)
    spans = ((i, i + n) for n in range(1, ORDERS + 1) for i in range(len(words) - n + 1))
    return Counter(words[start:end] for start, end in spans)


def count_bleu_matches(caption: Tokens, references: Sequence[Tokens]) -> list[int]:
    """Matched and total n-grams of each order, the length, and the closest reference length."""
    matched = [0] * ORDERS
    text = "\n".join(f" {' '.join(reference)} " for reference in references)
    for gram, count in count_ngrams(caption).items():
        if f" {' '.join(map(str, gram))} " in text:
            limit = 1 if count == 1 else max(count_ngrams(tokens)[gram] for tokens in references)
            matched[len(gram) - 1] += min(count, limit)
    totals = [max(len(caption) - order, 0) for order in range(ORDERS)]
    closest = min(map(len, references), key=lambda length: (abs(length - len(caption)), length))
    return [*matched, *totals, len(caption), closest]


def compute_bleu(counts: np.ndarray) -> np.ndarray:
    """From counts (..., 10) that are summed over clips. The epsilons are COCO's."""
    precisions = (counts[..., :ORDERS] + 1e-15) / (counts[..., ORDERS : 2 * ORDERS] + 1e-9)
    ratio = (counts[..., -2] + 1e-15) / (counts[..., -1] + 1e-9)
    return precisions.prod(-1) ** (1 / ORDERS) * np.exp(np.minimum(1 - 1 / ratio, 0))


def compute_rouge(caption: Tokens, references: Sequence[Tokens]) -> float:
    """The best precision and the best recall may come from different references."""
    word_masks: dict[str, int] = {}
    for index, word in enumerate(caption):
        word_masks[word] = word_masks.get(word, 0) | 1 << index
    full_mask = (1 << len(caption)) - 1
    precision = recall = 0.0
    for reference in references:
        # The longest common subsequence, bit-parallel: `row` is one row of its table.
        row = full_mask
        for word in reference:
            matches = row & word_masks.get(word, 0)
            row = ((row + matches) | (row - matches)) & full_mask
        if common := len(caption) - row.bit_count():
            precision = max(precision, common / len(caption))
            recall = max(recall, common / len(reference))
    return precision and (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
