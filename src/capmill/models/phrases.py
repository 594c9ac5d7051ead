"""VMSG's phrase encoder and phrase suppressor (its equations 1 and 2).

Attention is bidirectional within a prefix, so each prefix is encoded separately. A word's query,
key and value do not depend on the prefix, so all prefixes share one score matrix and differ only
in their mask.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from capmill.models.word_layers import Packing, RowSelector

_KEY_WIDTH, _FEED_FORWARD_WIDTH = 32, 512


@dataclass(frozen=True)
class Phrases:
    keep_mask: Tensor  # (captions, prefixes, positions): True where not suppressed
    packing: Packing  # of that grid; covers at least the unsuppressed phrases
    vectors: Tensor  # (rows, embedding)
    attention: Tensor  # A: (captions, prefixes, positions, positions)


def build_prefix_mask(steps: Tensor, positions: int) -> Tensor:
    """Return the mask (steps, positions): START at step 0, then the preceding words only."""
    position = torch.arange(positions, device=steps.device)
    return (position <= steps[:, None]) & ((position > 0) | (steps[:, None] == 0))


def suppress_phrases(attention: Tensor, members: Tensor, tau: float) -> Tensor:
    """Return the mask of unsuppressed members. attention (..., n, n); members (..., n).

    Of each pair with similarity >= `tau`, drop the one with the higher total similarity, or the
    earlier on a tie. All pairs are compared in parallel, so at least one phrase remains.
    """
    attention = attention.detach() * members[..., None]
    upper = (attention @ attention.mT).triu(1)
    totals = upper.sum(-1) + upper.sum(-2)
    is_similar, drop_earlier = upper >= tau, totals[..., :, None] >= totals[..., None, :]
    return members & ~(is_similar & drop_earlier).any(-1) & ~(is_similar & ~drop_earlier).any(-2)


def build_sinusoidal_encoding(positions: int, width: int) -> Tensor:
    column = torch.arange(width)
    angles = torch.arange(positions)[:, None] / 10_000 ** (column // 2 * 2 / width)
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())


class PhraseEncoder(nn.Module):
    """One post-norm Transformer encoder layer with a single head."""

    positions: Tensor

    def __init__(self, width: int, max_words: int, dropout: float, tau: float | None) -> None:
        super().__init__()
        self.tau = tau
        self.attention_in = nn.Linear(width, 3 * _KEY_WIDTH)
        self.attention_out = nn.Linear(_KEY_WIDTH, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, _FEED_FORWARD_WIDTH), nn.ReLU(), nn.Linear(_FEED_FORWARD_WIDTH, width)
        )
        self.attention_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.rows_to_compute = RowSelector()
        table = build_sinusoidal_encoding(max_words, width)
        # START and the first word both have position 0.
        self.register_buffer("positions", torch.cat([table[:1], table]), persistent=False)

    def forward(self, embedded: Tensor, members: Tensor, packing: Packing) -> Phrases:
        """embedded (captions, positions, width); members (captions, prefixes, positions).

        `packing` has a row for each member.
        """
        _, prefixes, length = members.shape
        x = embedded + self.positions[:length]
        # In float32, because the suppressor's threshold amplifies rounding errors.
        with torch.autocast(x.device.type, enabled=False):
            query, key, value = self.attention_in(x).chunk(3, -1)
            scores = (query @ key.mT)[:, None] / math.sqrt(_KEY_WIDTH)
            attention = (scores + torch.where(members, 0.0, -1e9)[:, :, None]).softmax(-1)
            kept = members if self.tau is None else suppress_phrases(attention, members, self.tau)
            context = self.dropout(attention).flatten(1, 2) @ value
        packing = self.rows_to_compute(packing, kept)
        caption, position = (
            packing.cell_indices // (prefixes * length),
            packing.cell_indices % length,
        )
        words = x.flatten(0, 1).index_select(0, caption * length + position)
        context = packing.pack(context.unflatten(1, (prefixes, length)))
        x = self.attention_norm(words + self.dropout(self.attention_out(context)))
        x = self.output_norm(x + self.dropout(self.feed_forward(x)))
        return Phrases(kept, packing, x, attention)
