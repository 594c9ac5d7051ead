"""All of capmill's calls to PyTorch's private operators: oneDNN's CPU kernels, and one from ATen.

PyTorch reorders a layer's weights for oneDNN on every call, and runs each activation separately.
Here frozen weights are *prepacked* once, and activations are fused. Measured in float32 on one
AVX2 core, ResNet-50 takes 0.92 s for 8 frames against 1.08 s, and a 768 x 3072 linear layer takes
1.9 ms for 16 rows against 2.3 ms. tests/features/test_prepacking.py checks the operators' signatures.
"""

from typing import Any

import torch
from torch import Tensor, nn

from capmill.runtime.device import has_bfloat16

_operators: Any = torch.ops.mkldnn


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN supports `dtype` on `device`."""
    usable = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return usable and (dtype == torch.float32 or has_bfloat16(device))


def prepack_linear(layer: nn.Linear, typical_row_count: int) -> None:
    """Prepack `layer.weight` in place. Afterwards only this module's operators can read it."""
    prepacked = _operators._reorder_linear_weight(layer.weight, typical_row_count)
    layer.weight = nn.Parameter(prepacked, requires_grad=False)


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
) -> Tensor:
    """`F.linear` with a fused `activation`. `weight` may be prepacked; `gelu` is the tanh form."""
    variant = "tanh" if activation == "gelu" else ""
    return _operators._linear_pointwise(x.to(weight.dtype), weight, bias, activation, [], variant)


def compute_sigmoid_gradient(grad_output: Tensor, output: Tensor) -> Tensor:
    """With `torch.autograd.grad` instead, VMSG's alignment scores take 16% to 30% longer."""
    return torch.ops.aten.sigmoid_backward(grad_output.expand_as(output), output)


class PrepackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        prepack_linear(layer, typical_row_count=512)
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        return apply_linear(x, self.weight, self.bias, activation)


class PrepackedConvolution(nn.Module):
    """The optimal layout depends on the input shape, so the first call prepacks the weight."""

    def __init__(self, layer: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self.weight, self.bias = layer.weight.detach(), layer.bias

    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        return _operators._convolution_pointwise(
            x.to(self.weight.dtype), *self._prepare_arguments(x), activation, [], ""
        )

    def apply_with_residual(self, shortcut: Tensor, x: Tensor) -> Tensor:
        """Compute relu(shortcut + self(x)) in place in `shortcut`."""
        arguments: tuple[Any, ...] = *self._prepare_arguments(x), "add", 1.0, "relu", [], ""
        return _operators._convolution_pointwise_.binary(shortcut, x, *arguments)

    def _prepare_arguments(self, x: Tensor) -> tuple[Any, ...]:
        if not (weight := self.weight).is_mkldnn:  # idempotent, so a race is harmless
            weight = _operators._reorder_convolution_weight(weight, *self.geometry, x.shape)
            self.weight = weight
        return weight, self.bias, *self.geometry
