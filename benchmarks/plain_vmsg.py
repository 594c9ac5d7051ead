"""VMSG as a competent engineer would write it in an afternoon, on the weights of a capmill model.

It takes one step at a time, over a batch that is padded to its longest caption. The frames are
projected once, before the loop, and the vocabulary projection comes once, after it. The tests use
this as an independent version of the arithmetic.
"""

import math
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional as F

from capmill.models.inputs import VideoBatch
from capmill.models.vmsg import Vmsg
from capmill.models.word_batches import Batch
from capmill.text.vocabulary import PAD

Lstm = tuple[Tensor, Tensor]
Parts = dict[str, Tensor]


def frames_of(model: Vmsg, videos: VideoBatch) -> Tensor:
    parts = [layer(x) for layer, x in zip(model.projections, model.inputs(videos), strict=True)]
    return F.dropout(torch.cat(parts, -1), model.settings.dropout, model.training)


def encode(model: Vmsg, videos: VideoBatch, negatives: VideoBatch | None = None) -> Parts:
    video = {"frames": (frames := frames_of(model, videos))}
    if model.settings.semantic_attention:
        video["attend"] = model.attend_frame(frames)
    if negatives is not None:
        frames = torch.cat([frames, frames_of(model, negatives)], 1)
    if model.settings.aligner:
        video["align"] = model.align_frame(frames)
    return video


def phrases_of(model: Vmsg, prefix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The phrases of the words so far, which of them the suppressor keeps, and their attention."""
    layer, settings, n = model.phrases, model.settings, prefix.shape[1]

    def drop(x: Tensor) -> Tensor:
        return F.dropout(x, settings.phrase_dropout, model.training)

    x = model.embedding(prefix) + layer.positions[1 : n + 1]
    query, keys, values = layer.attention_in(x).chunk(3, -1)
    attention = (query @ keys.mT / math.sqrt(query.shape[-1])).softmax(-1)
    x = layer.attention_norm(x + drop(layer.attention_out(drop(attention) @ values)))
    phrases = layer.output_norm(x + drop(layer.feed_forward(x)))
    with torch.autocast(x.device.type, enabled=False):
        exact = attention.detach().float()
        similar = (exact @ exact.mT) * (1 - torch.eye(n, device=model.device))
    mine, theirs = similar.sum(-1)[:, :, None], similar.sum(-1)[:, None, :]
    loses = (mine > theirs) | ((mine == theirs) & x.new_ones(n, n).triu(1).bool())
    dropped = ((similar >= settings.tau) & loses).any(-1)
    return phrases, ~(dropped & settings.suppressor), attention


def step(model: Vmsg, video: Parts, so_far: Tensor, state: Lstm) -> tuple[Lstm, Parts]:
    """The LSTM's next state, and what the step attended to."""
    frames, keys, shown = video["frames"], video.get("attend"), {}
    kept = frames.new_ones(frames.shape[:2], dtype=torch.bool)
    if model.settings.aligner:
        prefix = so_far[:, 1:] if so_far.shape[1] > 1 else so_far
        phrases, kept, attention = phrases_of(model, prefix)
        sums = model.align_phrase(phrases)[:, :, None] + video["align"][:, None]
        scores = (torch.tanh(sums) @ model.align_score.weight[0]).float()
        alpha = scores[..., : frames.shape[1]].softmax(-1)
        if keys is not None:
            keys = model.attend_phrase(phrases) + alpha @ keys
        shown = {"kept": kept, "attention": attention, "scores": scores, "alpha": alpha}
    weights = frames.new_zeros(kept.shape)
    if keys is not None:
        query = model.attend_state(state[0])[:, None]
        weights = model.attend_score(torch.tanh(query + keys))[..., 0]
    beta = weights.masked_fill(~kept, -torch.inf).softmax(-1)[:, None]
    read = [beta @ phrases, beta @ alpha @ frames] if shown else [beta @ frames]
    x = torch.cat([*read, model.embedding(so_far[:, -1:])], -1)[:, 0]
    return model.lstm(x, state), shown | {"beta": beta[:, 0]}


def loss(model: Vmsg, batch: Batch) -> Tensor:
    video, tokens = encode(model, batch.videos, batch.negatives), batch.tokens
    zeros = torch.zeros(len(tokens), model.settings.width, device=model.device)
    state, outputs, contrasts, counted = (zeros, zeros), [], [], []
    for t in range(1, tokens.shape[1]):
        state, shown = step(model, video, tokens[:, :t], state)
        outputs.append(state[0])
        if batch.negatives is not None:
            contrasts.append(-shown["scores"].softmax(-1)[..., : model.segments].sum(-1).log())
            counted.append(shown["kept"] & (tokens[:, t, None] != PAD))
    logits = model.output(F.dropout(torch.cat(outputs), model.settings.dropout, model.training))
    total = F.cross_entropy(
        logits, tokens[:, 1:].T.flatten(), ignore_index=PAD, label_smoothing=batch.smoothing
    )
    if contrasts:
        contrast = torch.cat(contrasts, 1)[torch.cat(counted, 1)].mean()
        total = total + model.settings.contrastive_weight * contrast
    return total


class Stepper:
    def __init__(self, model: Vmsg, videos: VideoBatch) -> None:
        self.model, self.device, self.video = model, model.device, encode(model, videos)
        zeros = torch.zeros(len(videos), model.settings.width, device=model.device)
        self.state: Lstm = (zeros, zeros)

    def logits(self, prefixes: Tensor, parents: Tensor, regroup: bool) -> Tensor:
        if regroup:
            self.video = {name: values[parents] for name, values in self.video.items()}
        hidden, cell = self.state
        self.state, self.shown = step(
            self.model, self.video, prefixes, (hidden[parents], cell[parents])
        )
        return self.model.output(self.state[0])

    def groups(self, words: list[list[str]]) -> list[list[dict]] | None:
        """Of the last step, given the words of each row's prefix."""
        if "kept" not in self.shown:
            return None
        kept, found = self.shown["kept"], [[] for _ in words]
        attention, beta, alpha = (self.shown[name][kept] for name in ("attention", "beta", "alpha"))
        strong = attention >= attention.amax(1, keepdim=True) / 2
        beta, alpha = (x.double().round(decimals=3).tolist() for x in (beta, alpha))
        for row, chosen, weight, frames in zip(
            kept.nonzero()[:, 0].tolist(), strong.tolist(), beta, alpha, strict=True
        ):
            phrase = " ".join(compress(words[row], chosen))
            found[row].append({"phrase": phrase, "weight": weight, "frames": frames})
        return found
