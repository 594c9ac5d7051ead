"""PyTorch's private operators and the prepacked networks, against stock layers."""

import copy

import pytest
import timm
import torch
from timm.models import resnet
from torch import nn

from capmill.features.backbone import _fold_norms
from capmill.features.prepacking import prepack_network
from capmill.runtime.onednn import PrepackedLinear, compute_sigmoid_gradient, has_onednn

pytestmark = pytest.mark.skipif(
    not has_onednn(torch.device("cpu"), torch.float32), reason="this PyTorch has no oneDNN"
)
BLOCKS = (resnet.BasicBlock, resnet.Bottleneck)


@pytest.mark.parametrize(
    ("name", "overload", "expected"),
    [
        ("_reorder_linear_weight", "default", "self batch_size"),
        ("_linear_pointwise", "default", "X W B attr scalars algorithm"),
        ("_reorder_convolution_weight", "default", "self padding stride dilation groups input_size"),
        ("_convolution_pointwise", "default", "X W B padding stride dilation groups attr scalars algorithm"),
        ("_convolution_pointwise_", "binary", "other X W B padding stride dilation groups binary_attr alpha unary_attr unary_scalars unary_algorithm"),
    ],
)  # fmt: skip
def test_private_operator_signatures_are_unchanged(name, overload, expected):
    """onednn.py passes these arguments by position."""
    schema = getattr(getattr(torch.ops.mkldnn, name), overload)._schema
    assert " ".join(argument.name for argument in schema.arguments) == expected


def test_sigmoid_gradient_by_hand():
    gradient = compute_sigmoid_gradient(torch.tensor([2.0]), torch.tensor([0.5, 0.25]))
    assert gradient.tolist() == [0.5, 0.375]


@pytest.mark.parametrize(
    ("activation", "function"),
    [("none", nn.Identity()), ("gelu", nn.GELU("tanh")), ("swish", nn.SiLU())],
)
@torch.no_grad()
def test_prepacked_linear_with_fused_activation_equals_stock_layers(activation, function):
    torch.manual_seed(0)
    layer, x = nn.Linear(24, 40), 3 * torch.randn(2, 7, 24)
    expected = function(layer(x))
    prepacked = PrepackedLinear(layer)
    assert prepacked.weight.is_mkldnn
    torch.testing.assert_close(prepacked(x, activation), expected)


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [
        ("resnet10t", True),  # its shortcuts pool
        ("resnext50_32x4d", True),
        ("seresnet18", False),
        ("resnet50_gn", False),
    ],
)
@torch.no_grad()
def test_prepacked_resnets_match_stock_at_any_batch_size(name, is_fused):
    torch.manual_seed(0)
    stock = timm.create_model(name, num_classes=7, zero_init_last=False).eval()
    prepacked = copy.deepcopy(stock)
    _fold_norms(prepacked)
    prepack_network(prepacked, dict.fromkeys(BLOCKS, "downsample"))
    assert any(isinstance(module, BLOCKS) for module in prepacked.modules()) != is_fused
    for count in (3, 1):
        pixels = torch.randn(count, 64, 64, 3).movedim(-1, 1)
        expected = stock(pixels)
        torch.testing.assert_close(prepacked(pixels), expected, rtol=0, atol=1e-4 * expected.std())
