"""Beam search and sampling for the word-level models.

Scores are computed on the device. Beam indices stay on the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from capmill.runtime.tensors import to_device, to_host
from capmill.text.vocabulary import END, PAD, START, UNKNOWN

_GROUP_SIZE = 32  # vocabulary entries per group in `select_top_k`


@dataclass(frozen=True)
class State:
    """Decoder state between steps. All beams of a video share `videos`."""

    videos: dict[str, Tensor]  # each (videos, ...)
    beams: dict[str, Tensor]  # each (videos, beams, ...)
    shown: dict[str, Tensor] = field(default_factory=dict)  # the last step's attention weights

    def __len__(self) -> int:
        return len(next(iter(self.videos.values())))

    @property
    def device(self) -> torch.device:
        return next(iter(self.videos.values())).device

    def reorder(self, rows: np.ndarray, beams: np.ndarray) -> "State":
        """Select the videos `rows` (ascending), and their beams `beams` (rows, new beams)."""
        videos, selected = self.videos, {}
        if len(rows) < len(self):
            retained = to_device(rows, self.device)
            videos = {name: values.index_select(0, retained) for name, values in videos.items()}
        for name, values in self.beams.items():
            indices = to_device((rows[:, None] * values.shape[1] + beams).ravel(), self.device)
            selected[name] = values.flatten(0, 1).index_select(0, indices).unflatten(0, beams.shape)
        return State(videos, selected)


StepFunction = Callable[[State, Tensor], tuple[Tensor, State]]  # a model's `step`


@dataclass(frozen=True)
class WordHypothesis:
    tokens: tuple[int, ...]  # the words, without START and END
    log_probability: float  # of the words and END
    probabilities: tuple[float, ...] = ()  # of each word; set only by beam search

    @property
    def normalised_score(self) -> float:
        return self.log_probability / (len(self.tokens) + 1)


def compute_masked_log_probabilities(logits: Tensor, length: int, max_words: int) -> Tensor:
    """Mask special tokens, END at `length` 0, and all but END at `max_words`, with -inf."""
    scores = logits.float().log_softmax(-1)
    for token in (PAD, START, UNKNOWN) if length else (PAD, START, UNKNOWN, END):
        scores[..., token].fill_(-torch.inf)
    if length == max_words:
        scores[..., UNKNOWN:].fill_(-torch.inf)
    return scores


def select_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, but faster on a CPU: it searches only the `count` groups with the highest maxima."""
    group_count = scores.shape[-1] // _GROUP_SIZE
    if scores.device.type != "cpu" or group_count < 4 * count:
        return scores.topk(count)
    end = group_count * _GROUP_SIZE
    maxima = scores[..., :end].unflatten(-1, (_GROUP_SIZE, group_count)).amax(-2)
    members = maxima.topk(count).indices[..., None] + group_count * torch.arange(_GROUP_SIZE)
    remainder = torch.arange(end, scores.shape[-1]).expand(*scores.shape[:-1], -1)
    indices = torch.cat([members.flatten(-2), remainder], -1)
    best, positions = scores.gather(-1, indices).topk(count)
    return best, indices.gather(-1, positions)


def _gather_columns(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, indices, 1)


@torch.no_grad()
def run_beam_search(
    step: StepFunction, state: State, beam: int, max_words: int
) -> list[list[WordHypothesis]]:
    """Return each video's hypotheses, sorted by length-normalised log-probability.

    A hypothesis finishes when its END is among the `beam` best continuations. A video leaves the
    batch when `beam` hypotheses have finished, so `beam=1` is greedy search.
    """
    count, device = len(state), state.device
    finished: list[list[WordHypothesis]] = [[] for _ in range(count)]
    videos = np.arange(count)
    prefixes = np.full((count, 1, 1), START)  # (videos, beams, tokens)
    probabilities = np.empty((count, 1, 0), np.float32)  # of each token after START
    totals = np.zeros((count, 1), np.float32)
    for length in range(max_words + 1):
        logits, state = step(state, to_device(prefixes[..., -1], device))
        allowed = compute_masked_log_probabilities(logits, length, max_words)
        # Take beam + 1 continuations per prefix: at most one of them is END.
        scores, words = to_host(*select_top_k(allowed, min(beam + 1, allowed.shape[-1])))
        totals = (totals[..., None] + scores).reshape(len(videos), -1)
        best = np.argsort(-totals, axis=1, kind="stable")
        parents = best // words.shape[-1]
        totals, scores, words = (
            _gather_columns(x.reshape(best.shape), best) for x in (totals, scores, words)
        )
        ends = words == END
        for row, column in np.argwhere((ends & np.isfinite(totals))[:, :beam]):
            prefix = row, parents[row, column]
            tokens, values = prefixes[prefix][1:].tolist(), probabilities[prefix].tolist()
            hypothesis = WordHypothesis(tuple(tokens), float(totals[row, column]), tuple(values))
            finished[videos[row]].append(hypothesis)
        rows = np.flatnonzero([len(finished[video]) < beam for video in videos])
        if not len(rows):
            break
        videos, totals = videos[rows], np.where(ends, -np.inf, totals)[rows]
        best = np.argsort(-totals, axis=1, kind="stable")[:, :beam]
        parents, scores, words = (_gather_columns(x[rows], best) for x in (parents, scores, words))
        totals, retained = _gather_columns(totals, best), (rows[:, None], parents)
        prefixes = np.dstack([prefixes[retained], words])
        probabilities = np.dstack([probabilities[retained], np.exp(scores)])
        state = state.reorder(rows, parents)
    return [sorted(hypotheses, key=lambda h: -h.normalised_score) for hypotheses in finished]


@torch.no_grad()
def sample_hypotheses(
    step: StepFunction, state: State, uniforms: np.ndarray, temperature: float = 1.0
) -> list[WordHypothesis]:
    """Sample one video's captions: one per row of `uniforms` (samples, max_words + 1).

    The caller supplies `uniforms`, on 0..1, which makes sampling reproducible.
    """
    count, max_words, device = len(uniforms), uniforms.shape[1] - 1, state.device
    uniforms = uniforms.clip(1e-9, 1 - 1e-6)
    tokens = np.full((count, max_words + 2), END)
    tokens[:, 0] = START
    totals = np.zeros(count, np.float32)
    active, parents = np.arange(count), np.zeros(count, np.int64)
    for length in range(max_words + 1):
        state = state.reorder(np.zeros(1, np.int64), parents[None])
        logits, state = step(state, to_device(tokens[active, length][None], device))
        allowed = compute_masked_log_probabilities(logits[0], length, max_words)
        cumulative = (allowed / temperature).softmax(-1).cumsum(-1)
        thresholds = to_device(uniforms[active, length, None], device) * cumulative[:, -1:]
        sampled = torch.searchsorted(cumulative, thresholds).clamp(max=cumulative.shape[-1] - 1)
        scores, words = to_host(allowed.gather(1, sampled)[:, 0], sampled[:, 0])
        totals[active] += scores
        tokens[active, length + 1] = words
        parents = np.flatnonzero(words != END)
        if not len(active := active[parents]):
            break
    return [
        WordHypothesis(tuple(row[1 : row.index(END)]), total)
        for row, total in zip(tokens.tolist(), totals.tolist(), strict=True)
    ]


def sample_differentiably(
    step: StepFunction, state: State, count: int, max_words: int
) -> tuple[list[list[list[int]]], Tensor]:
    """Sample `count` captions of each video. Their log-probabilities (videos, count) keep a graph."""
    video_count, device = len(state), state.device
    state = state.reorder(np.arange(video_count), np.zeros((video_count, count), np.int64))
    tokens = torch.full((video_count, count), START, device=device)
    totals, columns = torch.zeros(tokens.shape, device=device), []
    for length in range(max_words + 1):
        is_active = tokens != END
        logits, state = step(state, tokens)
        allowed = compute_masked_log_probabilities(logits.detach(), length, max_words)
        # Gumbel noise makes the argmax a sample.
        noise = torch.empty_like(allowed).exponential_().clamp_(min=1e-30).log_()
        columns.append(tokens := (allowed - noise).argmax(-1).where(is_active, END))
        scores = logits.float().masked_fill(allowed.isneginf(), -torch.inf).log_softmax(-1)
        totals = totals + scores.gather(-1, tokens[..., None])[..., 0].where(is_active, 0)
        if (tokens == END).all():
            break
    videos = torch.stack(columns, -1).tolist()
    return [[row[: row.index(END)] for row in rows] for rows in videos], totals
