from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from capmill.runtime.int8_convolution import Int8Convolution, quantize_convolutions


@pytest.mark.parametrize("seed", range(24))
@torch.no_grad()
def test_representable_operands_give_the_float32_result_for_any_geometry(seed):
    rng, dimensions = np.random.default_rng(seed), 2 + seed % 2
    kernel, stride, dilation, padding = (
        tuple(rng.integers(low, high if seed % 3 else low + 1, dimensions).tolist())
        for low, high in [(1, 4), (1, 3), (1, 3), (0, 3)]
    )
    layer_class = nn.Conv2d if dimensions == 2 else nn.Conv3d
    layer = layer_class(5, 7, kernel, stride, padding, dilation, bias=seed % 4 > 0)
    layer.weight.copy_(torch.tensor(rng.integers(-64, 65, layer.weight.shape)))
    layer.weight[:, 0] = 64
    minimum = -100 * (seed % 5 > 2)  # a negative one moves the zero point, which pads the input
    x = torch.tensor(rng.integers(0, 256, (2, 5, *rng.integers(5, 9, dimensions)))).float()
    x[0, 0], x[1, 0] = 0, 255
    x += minimum
    torch.testing.assert_close(Int8Convolution(layer)(x), layer(x), rtol=1e-5, atol=0.1)


@torch.no_grad()
def test_the_largest_operands_do_not_saturate_and_zeros_give_the_bias():
    layer, x = nn.Conv2d(128, 4, 3), torch.ones(1, 128, 3, 3)
    nn.init.ones_(layer.weight)
    quantized = Int8Convolution(layer)
    torch.testing.assert_close(quantized(x).flatten(), 128 * 9 + layer.bias)
    torch.testing.assert_close(quantized(0 * x).flatten(), layer.bias)


@torch.no_grad()
def test_narrow_and_grouped_convolutions_stay_in_float32():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3, groups=2), nn.Conv2d(128, 128, 3)
    )
    quantize_convolutions(quantized := deepcopy(network))
    assert [type(layer) for layer in quantized] == [nn.Conv2d, nn.Conv2d, Int8Convolution]
    expected = network(x := torch.randn(2, 3, 9, 9))
    assert (quantized(x) - expected).norm() < 0.03 * expected.norm()
