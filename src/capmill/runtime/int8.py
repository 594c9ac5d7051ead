"""Linear layers with 8-bit integer products, on ONNX Runtime's CPU kernels.

Weights have one scale per output channel, and activations one per row, so a row's result does not
depend on its batch. A few channels of a transformer's activations are far larger than the rest,
and would leave the rest too few levels. Both operands are therefore multiplied by a block Hadamard
matrix, which is orthogonal: it spreads each outlier over a block, leaves the product unchanged,
and needs no calibration data.

AVX2 sums two products in 16 bits. So that they cannot saturate, one operand has only 7 bits.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capmill.runtime.onnx_graphs import Step, create_session, serialise_graph

GRAPH_VERSION = 1  # increment it when `build_linear_graph` changes
_BLOCK_SIZE = 32
MAX_7_BIT_WEIGHT = 64
# By the weights' bits: the largest weight and the largest activation.
_LEVELS = {7: (MAX_7_BIT_WEIGHT, 127), 8: (127, 63)}
_MIN_RANGE = 1e-20  # gives a row of zeros a finite scale


class Int8Linear(nn.Module):
    """For float32 inputs, without gradients. Each call uses one thread, and calls may overlap."""

    def __init__(self, graph: bytes | Path) -> None:
        super().__init__()
        self._session = create_session(graph)

    def forward(self, x: Tensor) -> Tensor:
        (y,) = self._session.run(["y"], {"x": x.detach().reshape(-1, x.shape[-1]).numpy()})
        return torch.from_numpy(y).view(*x.shape[:-1], -1)


def build_linear_graph(layer: nn.Linear, with_gelu: bool = False, weight_bits: int = 7) -> bytes:
    """Return a serialised ONNX model of `layer`, optionally followed by the tanh form of GELU."""
    constants = _build_constants(layer, *_LEVELS[weight_bits])
    factors = ["levels", "weight", "row_scales", "weight_scales", "zero_point"]
    steps = [
        Step("Reshape", ["x", "block_shape"], ["blocks"]),
        Step("MatMul", ["blocks", "rotation"], ["rotated_blocks"]),
        Step("Reshape", ["rotated_blocks", "row_shape"], ["rotated"]),
        Step("ReduceMax", ["rotated", "axis"], ["maximum"]),
        Step("ReduceMin", ["rotated", "axis"], ["minimum"]),
        Step("Neg", ["minimum"], ["negated_minimum"]),
        Step("Max", ["maximum", "negated_minimum", "min_range"], ["range"]),
        Step("Mul", ["range", "step"], ["row_scales"]),
        Step("Div", ["rotated", "row_scales"], ["scaled"]),
        Step("QuantizeLinear", ["scaled", "one", "zero_point"], ["levels"]),
        Step("com.microsoft/MatMulIntegerToFloat", factors, ["product"]),
    ]
    bias = ["bias"] if "bias" in constants else []
    if with_gelu or bias:
        operator = "com.microsoft/FastGelu" if with_gelu else "Add"
        steps.append(Step(operator, ["product", *bias], ["y"]))
    return serialise_graph(steps, constants, {"x": np.float32})


def _build_constants(layer: nn.Linear, max_weight: int, max_activation: int) -> dict[str, Any]:
    from scipy.linalg import hadamard

    block_size = math.gcd(layer.in_features, _BLOCK_SIZE)
    rotation = (hadamard(block_size) / block_size**0.5).astype(np.float32)
    blocks = layer.weight.detach().float().reshape(-1, block_size)
    rotated = (blocks @ torch.from_numpy(rotation)).view_as(layer.weight)
    weight, weight_scales = quantize_weight(rotated, max_weight)
    constants = {
        "rotation": rotation,
        "block_shape": [-1, block_size],
        "row_shape": [-1, layer.in_features],
        "axis": [1],
        "step": np.float32(1 / max_activation),
        "min_range": np.float32(_MIN_RANGE),
        "one": np.float32(1),
        "zero_point": np.uint8(max_activation + 1),
        "weight": weight,
        "weight_scales": weight_scales,
    }
    if layer.bias is not None:
        constants["bias"] = layer.bias.detach().float().numpy()
    return constants


def quantize_weight(matrix: Tensor, max_level: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the transposed int8 levels of `matrix` (outputs, inputs), and each output's scale."""
    scales = matrix.abs().amax(1).clamp_min(_MIN_RANGE) / max_level
    levels = (matrix / scales[:, None]).round_().to(torch.int8)
    return levels.T.contiguous().numpy(), scales.numpy()
