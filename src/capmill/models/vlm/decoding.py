"""Beam search and sampling over a KV cache."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from capmill.models.vlm.repetition import RepeatLimit
from capmill.runtime.tensors import to_device, to_host

_MIN_SENTENCE_TOKENS = 4  # before an early end, as in "a dog is running"


class DecodingCache(Protocol):
    """A KV cache with one row per active hypothesis, and initially one per clip."""

    clips: Any  # a sequence or an array: each row's clip index
    logits: Tensor  # (rows, vocabulary), of the next token

    def append_tokens(self, rows: list[int], tokens: list[int], /) -> None:
        """Replace the rows by `rows`, each extended by its token."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()
    log_probability: float = 0.0

    def append_token(self, token: int, log_probability: float) -> "Hypothesis":
        return Hypothesis((*self.tokens, token), self.log_probability + log_probability)


@dataclass(frozen=True)
class EarlyEnd:
    """Ends a sentence at the first word boundary at which the model might plausibly end it.

    A small model's errors are mostly in the phrases that it appends to a complete sentence.
    """

    threshold: float  # of the probability of `final_tokens` together
    final_tokens: Tensor  # the end token first, then the full stop
    starts_word: Tensor  # (vocabulary,)

    def apply_to(self, values: Tensor) -> Tensor:
        """In each row of log-probabilities that ends, leave only the end token."""
        final = values[:, self.final_tokens].logsumexp(-1, keepdim=True)
        ends = (final >= math.log(self.threshold)) & self.starts_word[values.argmax(-1), None]
        forced = torch.full_like(values, -torch.inf).index_copy_(1, self.final_tokens[:1], final)
        return forced.where(ends, values)


@dataclass(frozen=True)
class StopCriterion:
    """Stops a hypothesis at an end token or at `max_tokens`."""

    end_tokens: tuple[int, ...]  # masked at the first step
    max_tokens: int
    early_end: EarlyEnd | None = None
    repeat_limit: RepeatLimit | None = None

    def __call__(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.tokens[-1] in self.end_tokens or len(hypothesis.tokens) >= self.max_tokens


def run_beam_search(tree: DecodingCache, beam: int, stop: StopCriterion) -> list[list[Hypothesis]]:
    """Return each clip's `beam` hypotheses, most probable first. `beam=1` is greedy search.

    A finished hypothesis keeps its slot, so the number of active beams decreases.
    """
    finished: list[list[Hypothesis]] = [[] for _ in tree.clips]
    hypotheses = [Hypothesis() for _ in tree.clips]
    while True:
        best = _compute_log_probabilities(tree, hypotheses, stop).topk(beam)
        values, tokens = (x.tolist() for x in to_host(*best))
        active = []
        for clip, rows in groupby(range(len(hypotheses)), tree.clips.__getitem__):
            continuations = [
                (hypotheses[row].log_probability + value, row, token, value)
                for row in rows
                for token, value in zip(tokens[row], values[row], strict=True)
                if value != -math.inf
            ]
            continuations.sort(reverse=True)
            for _, row, token, value in continuations[: beam - len(finished[clip])]:
                hypothesis = hypotheses[row].append_token(token, value)
                if stop(hypothesis):
                    finished[clip].append(hypothesis)
                else:
                    active.append((row, hypothesis))
        if not active:
            return [sorted(results, key=lambda h: -h.log_probability) for results in finished]
        hypotheses = [hypothesis for _, hypothesis in active]
        tree.append_tokens(
            [row for row, _ in active], [hypothesis.tokens[-1] for hypothesis in hypotheses]
        )


def draw_uniforms(sample_count: int, max_tokens: int) -> np.ndarray:
    """With a fixed seed, so that captions repeat."""
    return np.random.default_rng(0).random((sample_count, max_tokens), np.float32)


def sample_hypotheses(
    tree: DecodingCache, uniforms: np.ndarray, temperature: float, stop: StopCriterion
) -> list[list[Hypothesis]]:
    """Sample one caption per clip and per row of `uniforms` (samples, max_tokens), on 0..1.

    All clips use the same `uniforms`, so samples do not depend on the batch. Samples with the same
    prefix share a cache row.
    """
    finished = [[Hypothesis()] * len(uniforms) for _ in tree.clips]
    hypotheses = [Hypothesis() for _ in tree.clips]
    sample_indices = [list(range(len(uniforms))) for _ in tree.clips]  # per cache row
    while True:
        scores = _compute_log_probabilities(tree, hypotheses, stop)
        cumulative = (scores / temperature).softmax(-1).cumsum(-1)
        row_uniforms = np.zeros((len(sample_indices), max(map(len, sample_indices))), np.float32)
        for row, samples in enumerate(sample_indices):
            row_uniforms[row, : len(samples)] = uniforms[samples, len(hypotheses[row].tokens)]
        thresholds = (1 - to_device(row_uniforms, cumulative.device)) * cumulative[:, -1:]
        sampled = torch.searchsorted(cumulative, thresholds)
        values, tokens = (x.tolist() for x in to_host(scores.gather(1, sampled), sampled))
        children: dict[tuple[int, Hypothesis], list[int]] = {}
        for row, samples in enumerate(sample_indices):
            for sample_index, token, value in zip(samples, tokens[row], values[row], strict=False):
                hypothesis = hypotheses[row].append_token(token, value)
                if stop(hypothesis):
                    finished[tree.clips[row]][sample_index] = hypothesis
                else:
                    children.setdefault((row, hypothesis), []).append(sample_index)
        if not children:
            return finished
        hypotheses, sample_indices = [h for _, h in children], list(children.values())
        tree.append_tokens([row for row, _ in children], [h.tokens[-1] for h in hypotheses])


def _compute_log_probabilities(
    tree: DecodingCache, hypotheses: list[Hypothesis], stop: StopCriterion
) -> Tensor:
    values = tree.logits.log_softmax(-1)
    for token in () if hypotheses[0].tokens else stop.end_tokens:
        values[:, token].fill_(-torch.inf)
    if limit := stop.repeat_limit:
        indices = [
            row * values.shape[1] + token
            for row, hypothesis in enumerate(hypotheses)
            for token in limit.find_forbidden_tokens(hypothesis.tokens)
        ]
        if indices:
            values.view(-1).index_fill_(0, to_device(indices, values.device), -torch.inf)
    if stop.early_end and len(hypotheses[0].tokens) >= _MIN_SENTENCE_TOKENS:
        return stop.early_end.apply_to(values)
    return values
