"""Ranking a model's candidates by its search settings. Everything here operates on text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from capmill.features.bank import ClipFeatures
from capmill.features.spec import FeatureSpec
from capmill.inference.decoding import consensus
from capmill.inference.decoding.agreement import compute_agreement
from capmill.inference.decoding.neighbours import Neighbours
from capmill.inference.decoding.rerankers import FluencyReranker, FrameMatchReranker
from capmill.inference.model_source import ModelSource
from capmill.models.base import CaptionModel
from capmill.models.card import read_pooled_streams
from capmill.models.directory import load_model, load_pretrained_model
from capmill.models.outputs import Candidate, Generation, Word
from capmill.runtime.device import adapt_precision, select_precision
from capmill.settings.inference import ModelOptions
from capmill.settings.search import SearchSettings
from capmill.text.words import split_words

Reranker = Callable[[ClipFeatures, list[str]], np.ndarray]


@dataclass(frozen=True)
class RankedCandidates:
    candidates: Sequence[Candidate]  # best first; empty if there is an `error`
    confidence: float | None  # in the best, from 0 to 1
    error: str | None = None
    warnings: Sequence[str] = ()

    @property
    def best(self) -> Candidate:
        return self.candidates[0]


@dataclass(frozen=True)
class Decoder:
    model: CaptionModel
    settings: SearchSettings
    streams: Mapping[str, FeatureSpec]  # all that it reads; a member's are named MEMBER/STREAM
    neighbours: Neighbours | None = None
    members: Mapping[str, "Decoder"] = field(default_factory=dict)
    rerankers: Sequence[tuple[float, Reranker]] = ()  # each with its weight

    @classmethod
    def load(cls, source: ModelSource, device: torch.device) -> Self:
        if not isinstance(directory := source.origin, Path):
            model, card = load_pretrained_model(
                source.read_card(), device, _select_pretrained_precision(source, device)
            )
            return cls(model, card.search, card.streams)
        model, card = load_model(directory, device, source.options)
        settings = card.search
        streams = read_pooled_streams(directory) | card.locate_streams(directory)
        rerankers: list[tuple[float, Reranker]] = []
        if settings.uses_frame_match:
            rerankers.append((settings.rerank_weight, FrameMatchReranker(streams, device)))
        if weights := card.language_model:
            rerankers.append((settings.fluency_weight, FluencyReranker(weights, device)))
        neighbours = Neighbours.load(directory, streams) if settings.uses_consensus else None
        options = ModelOptions(trust_code=source.options.trust_code)
        members = {
            name: cls.load(ModelSource(origin=directory / name, options=options), device)
            for name in card.members
        }
        return cls(model, settings, streams, neighbours, members, rerankers)

    @property
    def is_thread_safe(self) -> bool:
        return self.model.is_thread_safe and all(m.is_thread_safe for m in self.members.values())

    @torch.no_grad()
    def __call__(self, clips: Sequence[ClipFeatures]) -> list[RankedCandidates]:
        """Rank the candidates of one batch of about `model.batch_size` clips."""
        generations = self.model.generate(clips, self.settings)
        pooled: list[list[Candidate]] = [[] for _ in clips]
        for name, member in self.members.items():
            rankings = member([clip.select_member(name) for clip in clips])
            for candidates, ranking in zip(pooled, rankings, strict=True):
                candidates += ranking.candidates[: self.settings.pooled]
        return [self._rank_candidates(*x) for x in zip(clips, generations, pooled, strict=True)]

    @torch.no_grad()
    def explain(
        self, clips: Sequence[ClipFeatures], rankings: Sequence[RankedCandidates]
    ) -> list[list[Word]]:
        """The words of each best candidate, with their probabilities where the model has them."""
        best = [Candidate("", None) if ranking.error else ranking.best for ranking in rankings]
        pairs = [(split_words(c.text), c.word_probabilities) for c in best]
        # A member's candidate carries that member's probabilities.
        if not self.members and all(len(words) == len(values) > 0 for words, values in pairs):
            return [
                [Word(word=w, probability=round(p, 4)) for w, p in zip(*pair, strict=True)]
                for pair in pairs
            ]
        texts = [candidate.text for candidate in best]
        return self.model.explain(clips, texts) or [Word.split_caption(text) for text in texts]

    def _rank_candidates(
        self, clip: ClipFeatures, generation: Generation, pooled: list[Candidate]
    ) -> RankedCandidates:
        settings, neighbours, samples = self.settings, self.neighbours, generation.samples
        ranking = RankedCandidates(generation.beams, None, generation.error, generation.warnings)
        if generation.error:
            return ranking
        if neighbours is None and samples:
            return replace(ranking, confidence=compute_agreement(ranking.best, samples))
        if neighbours is None:
            return replace(ranking, confidence=_compute_word_probability(ranking.best))
        shortlist = consensus.select_shortlist([*generation.beams, *samples], neighbours, settings)
        candidates = consensus.deduplicate_candidates([*shortlist, *pooled])
        cider = consensus.compute_expected_cider(candidates, samples, clip, neighbours, settings)
        cider = cider.round(9)  # the candidates' order breaks a tie, and not the BLAS's rounding
        order = np.argsort(-cider, kind="stable")
        top = order[: settings.rerank]
        texts = [candidates[index].text for index in top]
        scores = cider[top] + sum(weight * rerank(clip, texts) for weight, rerank in self.rerankers)
        top[:] = top[np.argsort(-scores, kind="stable")]
        # CIDEr is 10 for a caption that equals every pseudo-reference.
        confidence = float(np.clip(cider[order[0]] / 10, 0, 1)) ** 0.5
        return replace(ranking, candidates=[candidates[i] for i in order], confidence=confidence)


def _select_pretrained_precision(source: ModelSource, device: torch.device) -> str:
    """The fastest one, unless `dtype` states another. Only SmolVLM2 has an int8 path."""
    precision, stated = select_precision("auto", device), source.options.dtype
    if source.read_card().model != "vlm":
        return precision
    if stated not in (None, "auto"):
        return adapt_precision(str(stated), device)
    is_slow_cpu = device.type == "cpu" and precision == "float32"
    return "int8" if is_slow_cpu and not source.has_earlier_defaults else precision


def _compute_word_probability(candidate: Candidate) -> float | None:
    """The geometric mean, with the end of the caption as one more word."""
    if candidate.log_probability is None:
        return None
    return math.exp(candidate.log_probability / (len(split_words(candidate.text)) + 1))
