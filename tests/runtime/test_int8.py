import os

import numpy as np
import pytest
import torch
from torch import nn

from capmill.features import quantization
from capmill.runtime.int8 import Int8Linear, build_linear_graph


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_int8_is_close_to_float32_for_any_shape(seed):
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    in_features, out_features = int(rng.choice([7, 24, 64, 960])), int(rng.integers(20, 100))
    layer, with_gelu = nn.Linear(in_features, out_features, bool(seed % 2)), seed % 3 == 0
    x = torch.randn(*rng.integers(1, 6, rng.integers(1, 4)).tolist(), in_features)
    expected = nn.functional.gelu(layer(x), approximate="tanh") if with_gelu else layer(x)
    actual = Int8Linear(build_linear_graph(layer, with_gelu, 7 + seed // 6))(x)
    assert actual.shape == expected.shape and compute_relative_error(actual, expected) < 0.03


@torch.no_grad()
def test_an_outlier_channel_leaves_the_others_their_precision():
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 64, False), torch.randn(8, 256)
    x[:, 3], layer.weight[:, 3] = 40, 0
    steps = x.abs().amax(1, keepdim=True) / 127
    unrotated_error = compute_relative_error(layer((x / steps).round() * steps), layer(x))
    error = compute_relative_error(Int8Linear(build_linear_graph(layer))(x), layer(x))
    assert error < unrotated_error / 2


def test_a_row_does_not_depend_on_its_batch_and_may_be_zero():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 32), torch.randn(4, 64) * torch.tensor([[1], [1e4], [1e-4], [0]])
    quantized = Int8Linear(build_linear_graph(layer))
    assert torch.equal(quantized(x), torch.cat([quantized(row[None]) for row in x]))
    assert torch.equal(quantized(x)[3], layer.bias)


@pytest.mark.parametrize("weight_bits", [7, 8])
def test_the_largest_operands_do_not_saturate(weight_bits):
    layer = nn.Linear(33, 16, False)  # an odd width has no rotation
    nn.init.ones_(layer.weight)
    outputs = Int8Linear(build_linear_graph(layer, False, weight_bits))(torch.ones(16, 33))
    torch.testing.assert_close(outputs, torch.full((16, 16), 33.0))


def test_conversion_is_cached_until_the_weights_change(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    (weights := tmp_path / "weights").write_bytes(b"1")
    x = torch.ones(1, 32)

    def run_network(value):
        network = nn.Sequential(nn.Linear(32, 1, False))
        nn.init.constant_(network[0].weight, value)
        quantization.quantize_network(network, "0", weights)
        return pytest.approx(network(x).item(), rel=1e-4)

    assert run_network(1) == 32 and run_network(2) == 32
    os.utime(weights, (1, 1))
    assert run_network(2) == 64
    for path in tmp_path.rglob("*.onnx"):
        path.write_bytes(path.read_bytes()[:100])
    assert run_network(3) == 96
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(weights / "unwritable"))
    assert run_network(4) == 128
