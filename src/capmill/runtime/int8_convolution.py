"""Convolutions with 8-bit integer products, as im2col and a matrix product in ONNX Runtime.

Weights have 7 bits (see `int8.py`) and one scale per output channel. Activations have 8 bits and
one scale per call, taken from their range, so no calibration data is needed.
"""

import math
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from capmill.runtime.int8 import MAX_7_BIT_WEIGHT, quantize_weight
from capmill.runtime.onnx_graphs import Step, create_session, serialise_graph

Convolution = nn.Conv2d | nn.Conv3d
Shape = tuple[int, ...]

CONVOLUTION_VERSION = 1  # part of a feature store's key; increment it when the outputs change
# A ResNet's first stage is narrower. It gains little, and has outlier channels: quantising it too
# lowers the cosine of ResNet-50's features with those of float32 from 0.99 to 0.94.
_MIN_CHANNELS = 128


def quantize_convolutions(network: nn.Module) -> None:
    """Replace each wide, dense convolution. Conversion is too quick to need a cache."""
    for name, layer in list(network.named_modules()):
        if _is_quantizable(layer):
            network.set_submodule(name, Int8Convolution(layer))


def _is_quantizable(layer: nn.Module) -> TypeGuard[Convolution]:
    return (
        isinstance(layer, Convolution)
        and type(layer) in (nn.Conv2d, nn.Conv3d)
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and not isinstance(layer.padding, str)
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
    )


class Int8Convolution(nn.Module):
    """For float32 inputs, without gradients. The output has a channels-last memory format."""

    def __init__(self, layer: Convolution) -> None:
        super().__init__()
        self._geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        self._is_pointwise = {*layer.kernel_size, *layer.stride} == {1} and not any(layer.padding)
        self._session = create_session(_build_graph(layer, self._is_pointwise))

    def forward(self, x: Tensor) -> Tensor:
        count, channels, *size = x.shape
        inputs = {"x": x.movedim(1, -1).reshape(count, -1, channels).contiguous().numpy()}
        if not self._is_pointwise:
            inputs["indices"] = _compute_patch_indices(tuple(size), *self._geometry)
            size = list(inputs["indices"].shape[:-1])
        (y,) = self._session.run(["y"], inputs)
        return torch.from_numpy(y).view(count, *size, -1).movedim(-1, 1)


@lru_cache(64)
def _compute_patch_indices(
    size: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> np.ndarray:
    """Return (*output size, kernel volume): flat input positions, or their count for padding."""
    count = math.prod(size)
    grid = np.pad(np.arange(count).reshape(size), [(p, p) for p in padding], constant_values=count)
    extent = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    windows = np.lib.stride_tricks.sliding_window_view(grid, extent)
    patches = windows[tuple(slice(None, None, step) for step in (*stride, *dilation))]
    return np.array(patches.reshape(*patches.shape[: len(size)], -1))


def _build_graph(layer: Convolution, is_pointwise: bool) -> bytes:
    matrix = layer.weight.detach().float().movedim(1, -1).flatten(1)
    weight, weight_scales = quantize_weight(matrix, MAX_7_BIT_WEIGHT)
    constants: dict[str, Any] = {"weight": weight, "weight_scales": weight_scales}
    constants["row_shape"] = [-1, len(weight)]
    inputs: dict[str, type] = {"x": np.float32}
    steps = [Step("DynamicQuantizeLinear", ["x"], ["levels", "scale", "zero_point"])]
    if not is_pointwise:
        inputs["indices"], constants["pads"] = np.int64, [0, 0, 0, 0, 1, 0]
        steps.append(Step("Pad", ["levels", "pads", "zero_point"], ["padded"]))
        steps.append(Step("Gather", ["padded", "indices"], ["patches"], {"axis": 1}))
    steps.append(Step("Reshape", [steps[-1].outputs[0], "row_shape"], ["rows"]))
    factors = ["rows", "weight", "scale", "weight_scales", "zero_point"]
    if layer.bias is not None:
        constants["bias"] = layer.bias.detach().float().numpy()
        factors += ["", "bias"]  # the weights have no zero point
    steps.append(Step("com.microsoft/MatMulIntegerToFloat", factors, ["y"]))
    return serialise_graph(steps, constants, inputs)
