"""CPU-optimised subclasses of the word-level layers, substituted after a model is built.

Each matches the outputs and gradients of its base class, up to rounding.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from capmill.models.word_layers import AdditiveScores, Attention, Packing, RowSelector, WordLoss
from capmill.runtime.cpu_layers import (
    CPU_REPLACEMENTS,
    count_padding_rows,
    get_autocast_dtype,
    replace_layers,
)
from capmill.runtime.onednn import compute_sigmoid_gradient

_LOGITS_PER_BLOCK = 7 << 20
_ACTIVATIONS_PER_BLOCK = 1 << 21


def optimise_for_cpu(model: nn.Module) -> None:
    subclasses: dict[type[nn.Module], type[nn.Module]] = {
        Attention: Float32Attention,
        RowSelector: UsedRowSelector,
        AdditiveScores: BlockwiseScores,
        WordLoss: FusedWordLoss,
    }
    replace_layers(model, CPU_REPLACEMENTS | subclasses)


class Float32Attention(Attention):
    """On sequences this short, float32 is five times faster than bfloat16."""

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(query.float(), keys.float(), values.float(), causal)


class UsedRowSelector(RowSelector):
    """Computes only the `used` cells: a CPU needs no synchronisation to count them."""

    def forward(self, candidates: Packing, used: Tensor) -> Packing:
        return Packing.from_mask(used)


class BlockwiseScores(AdditiveScores):
    """Scoring all phrases against all frames takes about 100 million activations per batch.

    They are computed in cache-sized blocks and recomputed in the backward pass. `queries` must be
    sorted by video index.
    """

    def forward(self, queries: Tensor, keys: Tensor, videos: Tensor) -> Tensor:  # type: ignore[override]
        direction, counts = self.weight[0], videos.bincount().tolist()
        with torch.autocast("cpu", enabled=False):
            # tanh(x) = 2 sigmoid(2x) - 1, and the sigmoid is the faster of the two.
            sums = _SigmoidDot.apply(2 * queries, 2 * keys, direction.to(queries.dtype), counts)
            return 2 * sums.to(direction.dtype) - direction.sum()


def _split_blocks(keys: Tensor, counts: list[int]) -> Iterator[tuple[int, slice]]:
    """Yield a video's index and a slice of its queries; `counts` is each video's query count."""
    block_size, end = max(1, _ACTIVATIONS_PER_BLOCK // keys[0].numel()), 0
    for video, count in enumerate(counts):
        first, end = end, end + count
        for start in range(first, end, block_size):
            yield video, slice(start, min(start + block_size, end))


class _SigmoidDot(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, direction: Tensor, counts: list[int]
    ) -> Tensor:
        ctx.save_for_backward(queries, keys, direction)
        ctx.blocks = list(_split_blocks(keys, counts))
        sums = [(queries[b, None] + keys[video]).sigmoid_() @ direction for video, b in ctx.blocks]
        return torch.cat(sums)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, direction = ctx.saved_tensors
        grad_queries, grad_keys = torch.empty_like(queries), torch.zeros_like(keys)
        grad_direction = []
        for video, block in ctx.blocks:
            activations, grad = (queries[block, None] + keys[video]).sigmoid_(), grad_output[block]
            grad_direction.append(grad.flatten() @ activations.flatten(0, 1))
            grad_inputs = compute_sigmoid_gradient(grad[..., None], activations)
            grad_queries[block] = grad_inputs.sum(1)
            grad_keys[video] += grad_inputs.sum(0)
        grad_sum = torch.stack(grad_direction).sum(0)
        return grad_queries * direction, grad_keys * direction, grad_sum, None


class FusedWordLoss(WordLoss):
    """Fuses the vocabulary projection with cross-entropy, which together dominate RSFD's FLOPs.

    The forward pass computes the gradients block by block, so the logits are never stored.
    """

    def forward(
        self, states: Tensor, output: nn.Linear, targets: Tensor, weights: Tensor, smoothing: float
    ) -> Tensor:
        if padding := count_padding_rows(len(states), states.device):
            states = nn.functional.pad(states, (0, 0, 0, padding))
            targets, weights = (nn.functional.pad(x, (0, padding)) for x in (targets, weights))
        return _FusedLoss.apply(states, output.weight, output.bias, targets, weights, smoothing)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        smoothing: float,
    ) -> Tensor:
        dtype, vocabulary_size = get_autocast_dtype(states.device) or matrix.dtype, len(matrix)
        cast_matrix, cast_bias = matrix.to(dtype), None if bias is None else bias.to(dtype)
        loss, grad_states = matrix.new_zeros(()), torch.empty_like(states)
        grad_matrix = matrix.new_zeros(matrix.T.shape)  # avoids transposing the logits
        grad_bias = None if bias is None else torch.zeros_like(bias)
        block_size = max(1, _LOGITS_PER_BLOCK // vocabulary_size // 128) * 128
        with torch.autocast(states.device.type, enabled=False):
            for start in range(0, len(states), block_size):
                block = slice(start, start + block_size)
                state, target, weight = states[block], targets[block, None], weights[block, None]
                logits = nn.functional.linear(state.to(dtype), cast_matrix, cast_bias)
                grad_logits = logits.softmax(-1)
                probability = grad_logits.gather(1, target).to(loss.dtype)
                losses = -probability.log()
                tiny = (probability[:, 0] < 1e-37).nonzero()[:, 0]  # log() would be inexact
                losses[tiny] = -logits[tiny].to(loss.dtype).log_softmax(-1).gather(1, target[tiny])
                # Not scatter_, which would copy all of a bfloat16 block to float32 and back.
                row = torch.arange(len(target), device=target.device)[:, None]
                grad_logits[row, target] = (probability - (1 - smoothing)).to(dtype)
                if smoothing:
                    losses += smoothing * (logits.gather(1, target) - logits.mean(1, keepdim=True))
                    grad_logits -= smoothing / vocabulary_size
                loss += (weight * losses).sum()
                grad_states[block] = (grad_logits @ cast_matrix) * weight
                grad_matrix += (state * weight).to(dtype).T @ grad_logits
                if grad_bias is not None:
                    grad_bias += (weight.T.to(dtype) @ grad_logits)[0]
        ctx.gradients = grad_states, grad_matrix.T, grad_bias
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if grad is None else grad.mul_(scale) for grad in ctx.gradients)
        del ctx.gradients
        return *gradients, None, None, None
