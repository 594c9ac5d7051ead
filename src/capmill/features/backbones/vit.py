"""An optimised forward pass for the encoder layers of transformers' vision models."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from capmill.runtime.onednn import PrepackedLinear

_SCORES_PER_BLOCK = 3 << 19  # keeps the attention weights in the CPU cache
_FUSED_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "silu": "swish"}  # transformers -> oneDNN


def apply_encoder_layers(layers: Any, x: Tensor) -> Tensor:
    """Apply `layers` to x (frames, tokens, width)."""
    for layer in layers:
        context = layer.layer_norm1(x)
        x = apply_encoder_layer(layer, x, context, context)
    return x


def apply_encoder_layer(layer: Any, x: Tensor, queries: Tensor, context: Tensor) -> Tensor:
    """Apply `layer` to x. `queries`, which is x after the first norm, attends to `context`."""
    x = x + _apply_attention(layer.self_attn, queries, context)
    return x + _apply_feed_forward(layer.mlp, layer.layer_norm2(x))


def _apply_attention(layer: Any, queries: Tensor, context: Tensor) -> Tensor:
    q, k, v = (
        values.unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
        for values in (layer.q_proj(queries), layer.k_proj(context), layer.v_proj(context))
    )
    if q.device.type == "cpu" and q.dtype == torch.bfloat16:
        # On a CPU, matmul gains from bfloat16 and the fused attention kernel does not.
        heads_per_block = max(1, _SCORES_PER_BLOCK // (len(q) * q.shape[2] * k.shape[2]))
        groups = zip(*(t.split(heads_per_block, 1) for t in (q * layer.scale, k, v)), strict=True)
        output = torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in groups], 1)
    else:
        output = F.scaled_dot_product_attention(q, k, v)
    return layer.out_proj(output.transpose(1, 2).flatten(2))


def _apply_feed_forward(layer: Any, x: Tensor) -> Tensor:
    """An unfused activation takes a CPU nearly as long as the preceding matmul."""
    if isinstance(layer.fc1, PrepackedLinear) and layer.config.hidden_act in _FUSED_ACTIVATIONS:
        return layer.fc2(layer.fc1(x, _FUSED_ACTIVATIONS[layer.config.hidden_act]))
    return layer(x)
