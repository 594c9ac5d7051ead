"""SmolVLM's language model on packed tokens, with attention supplied by the caller.

The modules have transformers' names, so PEFT adapters match the published model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.features.backbones.smolvlm_layers import (
    build_text_layers,
    load_module_weights,
    read_config,
)
from capmill.features.quantization import quantize_network
from capmill.runtime.device import get_float_dtype
from capmill.runtime.int8 import Int8Linear
from capmill.runtime.onednn import apply_linear, has_onednn, prepack_linear

# Maps a layer index and q, k and v, each (tokens, heads, size), to (tokens, heads, size).
AttentionFunction = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_TYPICAL_ROW_COUNT = 16
_MAX_SCORES = 1 << 20  # per head; a larger score matrix is not materialised


class LanguageModel(nn.Module):
    def __init__(self, directory: Path, device: torch.device, precision: str) -> None:
        super().__init__()
        self.config = config = read_config(directory).text_config
        self.device, self.dtype = device, get_float_dtype(precision)
        self.directory, self.precision = directory, precision
        with torch.device("meta"):
            text = build_text_layers(config)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        self._frequencies = (1 / config.rope_theta**exponents).to(device)
        self.model: Any = nn.ModuleDict({"text_model": text})
        load_module_weights(self, directory, "", self.dtype)
        self.to(device).requires_grad_(False)

    def prepack_weights(self) -> None:
        """Prepack or quantise the weights for CPU inference, which disables training."""
        if self.precision == "int8":
            # A weight's error is the same for every token. At 7 bits it halves the probability of
            # a sentence's end, and lengthens the captions.
            quantize_network(self, r"(?!.*lora_).+", self.directory, weight_bits=8)
        elif has_onednn(self.device, self.dtype):
            for name, layer in self.named_modules():
                if isinstance(layer, nn.Linear) and "lora_" not in name:
                    prepack_linear(layer, _TYPICAL_ROW_COUNT)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.model.text_model.embed_tokens(tokens)

    def forward(
        self, x: Tensor, positions: Tensor, attend: AttentionFunction, output_rows: Tensor | None
    ) -> Tensor:
        """Return float32 logits for `output_rows` of x (tokens, width), or for all rows if None."""
        text = self.model.text_model
        with torch.autocast(self.device.type, enabled=False):  # the weights are already cast
            angles = (positions[:, None, None] * self._frequencies).repeat(1, 1, 2)
            cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
            sin[..., : sin.shape[-1] // 2].neg_()
            for index, layer in enumerate(text.layers):
                attention, mlp = layer.self_attn, layer.mlp
                h = _apply_rms_norm(layer.input_layernorm, x)
                q, k, v = (
                    _apply_linear(linear, h).unflatten(1, (-1, self.config.head_dim))
                    for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
                )
                h = attend(index, _apply_rope(q, cos, sin), _apply_rope(k, cos, sin), v).flatten(1)
                if output_rows is not None and layer is text.layers[-1]:
                    x, h = x[output_rows], h[output_rows]
                x = x + _apply_linear(attention.o_proj, h)
                h = _apply_rms_norm(layer.post_attention_layernorm, x)
                h = F.silu(_apply_linear(mlp.gate_proj, h)) * _apply_linear(mlp.up_proj, h)
                x = x + _apply_linear(mlp.down_proj, h)
            return _apply_linear(self.lm_head, _apply_rms_norm(text.norm, x)).float()


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Grouped-query attention. q (clips, queries, heads, size); k, v (clips, groups, keys, size).

    `bias` (clips, queries, keys) is 0 where a key is visible. The heads of a group are folded into
    the query axis, so no key is copied.
    """
    clips, queries, heads, size = q.shape
    q = q.transpose(1, 2).reshape(clips, k.shape[1], -1, size)
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and bias.numel() <= _MAX_SCORES:
        # On a CPU, matmul gains from bfloat16 and the fused attention kernel does not.
        scores = ((q * size**-0.5) @ k.mT).unflatten(2, (-1, queries)) + bias[:, None, None]
        context = scores.softmax(-1).flatten(2, 3) @ v
    else:
        mask = bias.repeat(1, heads // k.shape[1], 1)[:, None]
        context = F.scaled_dot_product_attention(q, k, v, mask)
    return context.reshape(clips, heads, queries, size).transpose(1, 2)


def build_attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0, torch.finfo(dtype).min / 2).to(dtype)


def _apply_linear(linear: Any, x: Tensor) -> Tensor:
    """Apply a linear layer, or PEFT's LoRA layer without its float32 copies of x and y."""
    if isinstance(base_layer := getattr(linear, "base_layer", linear), Int8Linear):
        y = base_layer(x)
    elif linear.weight.is_mkldnn:
        y = apply_linear(x, linear.weight, linear.bias)
    else:
        y = F.linear(x, linear.weight, linear.bias)
    for name in getattr(linear, "lora_A", ()):
        a, b = (half[name].weight.to(x.dtype) for half in (linear.lora_A, linear.lora_B))
        y = y.addmm_(F.linear(x, a) * linear.scaling[name], b.T)
    return y


def _apply_rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def _apply_rope(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)
