"""Layers shared by the word-level models, in plain PyTorch.

None synchronises with the host or has a data-dependent shape. `cpu.py` subclasses each for CPUs.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Packing:
    """Sequence packing: maps between a padded grid and one row per occupied cell."""

    cell_indices: Tensor  # (rows,): each row's index in the flattened grid
    row_indices: Tensor  # grid shape: each cell's row index; arbitrary for an empty cell
    valid_mask: Tensor  # (rows,): False for padding rows

    @classmethod
    def from_mask(cls, occupied: Tensor, rows: int | None = None) -> Self:
        """Pack the True cells, padded to `rows`. `occupied` must be a CPU tensor."""
        places = occupied.flatten().nonzero()[:, 0]
        count, rows = len(places), rows or len(places)
        slots = (occupied.flatten().cumsum(0) - 1).clamp(min=0).view(occupied.shape)
        real = torch.arange(rows, device=occupied.device) < count
        return cls(F.pad(places, (0, rows - count)), slots, real)

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        """Return the identity packing of a fully occupied grid."""
        places = torch.arange(torch.Size(shape).numel(), device=device)
        return cls(places, places.view(shape), torch.ones_like(places, dtype=torch.bool))

    def pack(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, self.row_indices.ndim - 1).index_select(0, self.cell_indices)

    def unpack(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.row_indices.flatten()).unflatten(0, self.row_indices.shape)


class Attention(nn.Module):
    """Multi-head attention over queries, keys and values that are already projected."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
        """All three inputs have shape (sequences, positions, width)."""
        query, keys, values = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (query, keys, values)
        )
        attended = F.scaled_dot_product_attention(query, keys, values, is_causal=causal)
        return attended.transpose(1, 2).flatten(2)


class AdditiveScores(nn.Linear):
    """u . tanh(query + key), for each query and all the keys of its own video."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)

    def forward(self, queries: Tensor, keys: Tensor, videos: Tensor) -> Tensor:  # type: ignore[override]
        """queries (n, width); keys (videos, frames, width); videos (n,). Returns (n, frames)."""
        # In place, because this is by far the largest tensor of a step.
        activations = keys.index_select(0, videos).add_(queries[:, None]).tanh_()
        return F.linear(activations, self.weight)[..., 0].float()


class RowSelector(nn.Module):
    """Selects the grid cells to compute, given the mask `used`."""

    def forward(self, candidates: Packing, used: Tensor) -> Packing:
        """Return all `candidates`: counting `used` would synchronise a GPU."""
        return candidates


class WordLoss(nn.Module):
    """The sum over n rows of weight * cross-entropy(output(state), target)."""

    def forward(
        self, states: Tensor, output: nn.Linear, targets: Tensor, weights: Tensor, smoothing: float
    ) -> Tensor:
        """states (n, width); targets and weights (n,)."""
        logits = output(states).float()
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (weights * losses).sum()
