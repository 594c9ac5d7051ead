"""A KV cache in which a clip's hypotheses share their common prefixes.

The keys and values of the prompt and of each generated token are stored once. Each row (an active
hypothesis) is an attention mask over them, so branching or finishing copies nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from capmill.models.vlm.language import LanguageModel, build_attention_bias, compute_attention
from capmill.runtime.device import use_decoding_attention
from capmill.runtime.tensors import to_device

_KEY_ALIGNMENT = 32  # key counts are multiples of this: oneDNN compiles a kernel per shape
_MIN_GROWTH = 128  # of the cache, in tokens


class PrefixKVCache:
    """Starts with one row per clip. `logits` (rows, vocabulary) predicts the next token."""

    def __init__(self, model: LanguageModel, prompts: Tensor) -> None:
        """`prompts` has shape (clips, tokens, width)."""
        self.model, config = model, model.config
        clips, length, _ = prompts.shape
        self.clips = np.arange(clips)  # the clip index of each row
        self._position = self._cache_length = length
        self._visible = torch.ones(clips, length, dtype=torch.bool, device=model.device)
        shape = (2, clips, config.num_key_value_heads, length + _MIN_GROWTH, config.head_dim)
        self._cache = [prompts.new_zeros(shape) for _ in range(config.num_hidden_layers)]
        # A single prompt already saturates a CPU.
        group_size = 1 if model.device.type == "cpu" else clips
        groups = (slice(first, first + group_size) for first in range(0, clips, group_size))
        self.logits = torch.cat([self._prefill(group, prompts[group]) for group in groups])

    def _prefill(self, clips: slice, x: Tensor) -> Tensor:
        count, length, _ = x.shape
        positions = torch.arange(length, device=x.device)
        bias = build_attention_bias(positions[None, :, None] >= positions, x.dtype)

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            q, k, v = (values.unflatten(0, (count, length)) for values in qkv)
            stored = self._cache[layer][:, clips, :, :length]
            stored.copy_(torch.stack([k, v]).transpose(2, 3))
            return compute_attention(q, stored[0], stored[1], bias).flatten(0, 1)

        last = torch.arange(length - 1, count * length, length, device=x.device)
        with use_decoding_attention(x.device):
            return self.model(x.flatten(0, 1), positions.repeat(count), attend, last)

    def append_tokens(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Replace the rows with `parents` extended by `tokens`. `parents` must be in clip order."""
        device, count = self.model.device, self._cache[0].shape[1]
        self.clips = self.clips[list(parents)]
        # Attention uses a (clips, slots) grid, in which each clip's rows are left-aligned.
        slot_indices = np.arange(len(self.clips)) - np.searchsorted(self.clips, self.clips)
        width = int(slot_indices.max()) + 1
        clips, slots = (to_device(x, device) for x in (self.clips, slot_indices))
        cache_indices = self._cache_length + slots
        self._cache_length += width
        key_count = self._cache_length + -self._cache_length % _KEY_ALIGNMENT
        self._reserve_capacity(key_count)
        visible = self._visible[to_device(parents, device)]
        visible = F.pad(visible, (0, key_count - visible.shape[1]))
        self._visible = visible.scatter_(1, cache_indices[:, None], 1)
        bias = torch.zeros(count, width, key_count, dtype=self.model.dtype, device=device)
        bias[clips, slots] = build_attention_bias(self._visible, bias.dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            stored_k, stored_v = self._cache[layer][..., :key_count, :]
            stored_k[clips, :, cache_indices], stored_v[clips, :, cache_indices] = k, v
            grid = q.new_zeros(count, width, *q.shape[1:]).index_put_((clips, slots), q)
            return compute_attention(grid, stored_k, stored_v, bias)[clips, slots]

        x = self.model.embed_tokens(to_device(tokens, device))
        with use_decoding_attention(device):
            self.logits = self.model(x, torch.full_like(clips, self._position), attend, None)
        self._position += 1

    def _reserve_capacity(self, key_count: int) -> None:
        if (shortfall := key_count - self._cache[0].shape[-2]) > 0:
            padding = (0, 0, 0, shortfall + max(_MIN_GROWTH, key_count // 4))
            for layer, stored in enumerate(self._cache):
                self._cache[layer] = F.pad(stored, padding)
