import math

import numpy as np
import pytest
import torch
from networks import tiny_model
from torch.nn import functional as F

from capmill.features.bank import FeatureBank
from capmill.models.cpu import FusedWordLoss
from capmill.models.inputs import StreamInputs, StreamShape, VideoBatch
from capmill.models.phrases import build_prefix_mask, suppress_phrases
from capmill.models.rsfd import Diffusion
from capmill.models.vmsg import compute_contrastive_loss
from capmill.runtime.cpu_layers import CPU_REPLACEMENTS, Dropout, Linear, LstmCell, replace_layers
from capmill.runtime.tensors import round_up_to_bucket
from capmill.text.frequency import HFT, LFT, UMT

word_loss = FusedWordLoss()


def test_fad_by_hand():
    table = torch.tensor([[1.0, 0], [0, 1], [4, 3], [2, 0], [5, 12], [7, 7]])
    diffuse = Diffusion([HFT, HFT, LFT, LFT, LFT, UMT])
    # Rows 2 and 3 go to row 0, with cosines 0.8 and 1; row 4 goes to row 1 alone.
    a = math.exp(0.8) / (math.exp(0.8) + math.exp(1))
    expected = torch.tensor(
        [[1 + 4 * a + 2 * (1 - a), 3 * a], [5, 13], [4, 3], [2, 0], [5, 12], [7, 7]]
    )
    torch.testing.assert_close(diffuse(table, torch.arange(6)), expected)
    torch.testing.assert_close(diffuse(table, torch.tensor([5, 0, 0])), expected[[5, 0, 0]])


def test_dss_predicts_the_neighbouring_words_of_the_same_caption():
    model = tiny_model("rsfd", window=3, dss_weight=0.5)
    tokens = torch.tensor([[1, 7, 8, 9, 2], [1, 5, 2, 0, 0]])
    layout = model.layout(tokens, bucketed=False)
    assert [rows.tolist() for rows in layout.head_rows] == [[1, 2, 3, 5], [0, 1, 2, 4]]
    assert layout.targets.tolist() == [7, 8, 9, 2, 5, 2, *(7, 8, 9, 5), *(8, 9, 2, 2)]
    assert layout.weights.tolist() == [1] * 6 + [0.5] * 8


def test_audio_statistics_exclude_silent_points():
    audible, silent = np.array([[1.0, 10, 1], [3, 10, 1], [5, 10, 1]]), np.array([[99.0, 99, 0]])
    inputs = StreamInputs({"noise": StreamShape("sound", 3)})
    inputs.fit(FeatureBank({"noise": [audible, silent]}, [None, None]))
    features = torch.tensor([[[7.0, 10, 1], [-99, 11, 1], [7, 11, 0]]])
    (scaled,) = inputs(VideoBatch({"noise": features}, torch.zeros(1)))
    # The first column has mean 3 and deviation 2. Outliers are clamped to 10 deviations.
    assert scaled.tolist() == [[[2, 0, 1], [-10, 10, 1], [0, 0, 0]]]


def test_bucket_sizes_and_padding_bound():
    sizes = {round_up_to_bucket(size) for size in range(1, 100)}
    assert sorted(sizes) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
    assert all(size <= round_up_to_bucket(size) < 1.5 * size for size in range(1, 5000))


def test_suppressor_by_hand():
    all_members = torch.ones(3, dtype=torch.bool)
    attention = torch.tensor([[0.8, 0.2, 0], [0.5, 0.4, 0.1], [0, 0.1, 0.9]])
    # R01 = 0.48, R02 = 0.02, R12 = 0.13, so q = 0.50, 0.61, 0.15.
    assert suppress_phrases(attention, all_members, 0.2).tolist() == [True, False, True]
    assert suppress_phrases(attention, all_members, 0.5).tolist() == [True, True, True]
    assert suppress_phrases(attention, all_members, 0.01).tolist() == [False, False, True]
    assert suppress_phrases(
        torch.full((4, 4), 0.25), torch.ones(4, dtype=torch.bool), 0.25
    ).tolist() == [False] * 3 + [True]


def test_suppressor_keeps_at_least_one_phrase():
    torch.manual_seed(0)
    members = build_prefix_mask(torch.arange(9), 9).expand(200, 9, 9)
    attention = (torch.randn(200, 1, 9, 9) + torch.where(members, 0, -1e9)[:, :, None]).softmax(-1)
    kept = suppress_phrases(attention, members, 0.05)
    assert kept.any(-1).all() and not (kept & ~members).any()
    assert members[0, :3, :3].tolist() == [
        [True, False, False],
        [False, True, False],
        [False, True, True],
    ]


def test_contrastive_loss_by_hand():
    scores = torch.tensor([[1.0, 2, 3, 4], [3, 3, 1, 1], [1, 1, 9, 9]]).log()
    assert compute_contrastive_loss(
        scores, 2, torch.tensor([True, True, False])
    ).item() == pytest.approx(-(math.log(0.3) + math.log(0.75)) / 2)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_fused_loss_equals_cross_entropy(monkeypatch, smoothing):
    monkeypatch.setattr("capmill.models.cpu._LOGITS_PER_BLOCK", 40)
    torch.manual_seed(0)
    output, states = torch.nn.Linear(5, 11), torch.randn(300, 5, requires_grad=True)
    targets, weights, inputs = (
        torch.randint(11, (300,)),
        torch.randn(300) / 30,
        [states, *output.parameters()],
    )
    actual = 3 * word_loss(states, output, targets, weights, smoothing)
    expected = (
        3
        * (
            weights
            * F.cross_entropy(output(states), targets, reduction="none", label_smoothing=smoothing)
        ).sum()
    )
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs)],
        [expected, *torch.autograd.grad(expected, inputs)],
    )


def test_the_fused_loss_is_exact_where_a_probability_underflows():
    output = torch.nn.Linear(1, 2, bias=False)
    output.weight.data = torch.tensor([[200.0], [0.0]])
    loss = word_loss(torch.ones(2, 1), output, torch.tensor([1, 0]), torch.ones(2), 0)
    assert loss.item() == 200


@pytest.mark.parametrize("bias", [True, False])
def test_onednn_linear_matches_stock_linear(bias):
    layer, x = Linear(512, 2048, bias), torch.randn(9, 5, 1024)[..., ::2]
    with torch.no_grad():
        inference_output = layer(x)
    torch.testing.assert_close(inference_output, layer(x).detach())


def test_onednn_lstm_matches_stock_lstm():
    cell, x, state = LstmCell(300, 256), torch.randn(67, 300), tuple(torch.randn(2, 67, 256))
    with torch.no_grad():
        inference_output = cell(x, state)
    torch.testing.assert_close(inference_output, cell(x, state))


def test_replacing_layers_preserves_parameters_hooks_and_references():
    linear, dropout, calls = torch.nn.Linear(3, 3), torch.nn.Dropout(0.5), []
    linear.register_forward_hook(lambda *_: calls.append(1))
    network = torch.nn.Sequential(linear, torch.nn.Sequential(dropout, linear))
    keys, x = list(network.state_dict()), torch.randn(4, 3)
    expected = linear(linear(x))
    replace_layers(network, CPU_REPLACEMENTS)
    assert [type(layer) for layer in (network[0], *network[1])] == [Linear, Dropout, Linear]
    assert list(network.state_dict()) == keys and network[1][1].weight is linear.weight
    assert torch.equal(network.eval()(x), expected) and len(calls) == 4
    assert type(linear) is torch.nn.Linear and not dropout.training


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_rate_is_uniform_over_positions(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(50_001, 4))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
