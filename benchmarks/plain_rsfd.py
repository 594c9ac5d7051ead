"""RSFD as a competent engineer would write it in an afternoon, on the weights of a capmill model.

Batches are padded to their longest caption. FAD is one transform of the table for each batch, and
search has a key/value cache. The tests use this as an independent version of the arithmetic.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.models.inputs import VideoBatch
from capmill.models.rsfd import Rsfd
from capmill.models.word_batches import Batch
from capmill.text.vocabulary import PAD


def diffused_table(model: Rsfd) -> Tensor:
    table = model.embedding.weight
    if model.diffusion is None:
        return table
    rare, frequent = model.diffusion.rare, model.diffusion.frequent
    noise = F.embedding(rare, table)
    with torch.no_grad():
        hosts = frequent[(F.normalize(noise) @ F.normalize(table[frequent]).T).argmax(1)]
    strength = F.cosine_similarity(noise, F.embedding(hosts, table)).exp()
    alpha = strength / table.new_zeros(len(table)).index_add(0, hosts, strength)[hosts]
    return table.index_add(0, hosts, alpha[:, None] * noise)


def memory(model: Rsfd, videos: VideoBatch) -> Tensor:
    """The keys and values of the frames."""
    rows = []
    for encoder, x in zip(model.encoders, model.inputs(videos), strict=True):
        h = encoder.hidden(x)
        gate = torch.sigmoid(encoder.gate(h))
        mixed = gate * h + (1 - gate) * torch.tanh(encoder.transform(h))
        mixed = F.dropout(mixed, model.settings.dropout, model.training)
        rows.append(encoder.norm(mixed.transpose(1, 2)).transpose(1, 2))
    return model.cross_in(torch.cat(rows, 1))


def _attend(query: Tensor, keys_and_values: Tensor, heads: int, causal: bool) -> Tensor:
    parts = (query, *keys_and_values.chunk(2, -1))
    split = [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts]
    return F.scaled_dot_product_attention(*split, is_causal=causal).transpose(1, 2).flatten(2)


def decode(
    model: Rsfd, table: Tensor, frames: Tensor, labels: Tensor, tokens: Tensor, cache: Tensor | None
) -> tuple[Tensor, Tensor]:
    def drop(x: Tensor) -> Tensor:
        return F.dropout(x, model.settings.dropout, model.training)

    heads, width = model.settings.heads, model.settings.width
    first = 0 if cache is None else cache.shape[1]
    x = F.embedding(tokens, table) + model.positions.weight[first : first + tokens.shape[1]]
    if model.category_embedding is not None:
        x = x + model.category_embedding(labels)[:, None]
    x = drop(model.input_norm(x))
    query, words = model.self_in(x).split([width, 2 * width], -1)
    words = words if cache is None else torch.cat([cache, words], 1)
    a = model.norms[0](x + drop(model.self_out(_attend(query, words, heads, cache is None))))
    seen = _attend(model.cross_query(a), frames, heads, False)
    b = model.norms[1](a + drop(model.cross_out(seen)))
    return drop(model.norms[2](b + drop(model.feed_forward(b)))), words


def loss(model: Rsfd, batch: Batch) -> Tensor:
    videos, tokens, targets = batch.videos, batch.tokens[:, :-1], batch.tokens[:, 1:]
    d, _ = decode(model, diffused_table(model), memory(model, videos), videos.labels, tokens, None)

    def entropy(head: nn.Module, wanted: Tensor) -> Tensor:
        return F.cross_entropy(
            model.output(head(d)).flatten(0, 1),
            wanted.flatten(),
            ignore_index=PAD,
            reduction="sum",
            label_smoothing=batch.smoothing,
        )

    total = entropy(nn.Identity(), targets)
    if model.supervisor is not None:
        for offset, head in zip(model.supervisor.offsets, model.supervisor.heads, strict=True):
            place = torch.arange(targets.shape[1], device=model.device) + offset
            inside = (place >= 0) & (place < targets.shape[1]) & (targets != PAD)
            shifted = targets.roll(-offset, 1) * inside
            total = total + model.settings.dss_weight * entropy(head, shifted)
    return total / len(tokens)


class Stepper:
    """`table` is the diffused table, which a caller computes once for many searches."""

    def __init__(self, model: Rsfd, videos: VideoBatch, table: Tensor | None = None) -> None:
        self.model, self.device = model, model.device
        self.table = diffused_table(model) if table is None else table
        self.frames, self.labels = memory(model, videos), videos.labels
        self.cache: Tensor | None = None

    def logits(self, prefixes: Tensor, parents: Tensor, regroup: bool) -> Tensor:
        if regroup:
            self.frames, self.labels = self.frames[parents], self.labels[parents]
        cache = None if self.cache is None else self.cache[parents]
        d, self.cache = decode(
            self.model, self.table, self.frames, self.labels, prefixes[:, -1:], cache
        )
        return self.model.output(d[:, 0])

    def groups(self, words: list[list[str]]) -> None:
        return None
