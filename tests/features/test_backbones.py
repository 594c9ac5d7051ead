"""Backbones whose weights cannot be fetched are tested on random checkpoints under the published names."""

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from capmill.features.backbones.video_zoo import hub
from capmill.features.extractor import load_backbone
from capmill.features.spec import Weights
from capmill.features.weights import pin_weights
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import BACKBONES
from capmill.video.views import View


def randomise_batch_norms(network):
    """Give batch norms non-identity statistics, so that folding them is tested."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            layer.weight.data.uniform_(0.3, 0.6)
            layer.bias.data.normal_(0, 0.1)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(1, 2)
    return network.eval().requires_grad_(False)


def load_from_checkpoint(name, checkpoint, directory, precision="float32"):
    torch.save(checkpoint, directory / "weights.pth")
    return load_backbone(
        pin_weights(Weights(backbone=name, path=str(directory / "weights.pth"))),
        torch.device("cpu"),
        precision,
    )


def make_pixels(frames, side):
    return np.random.default_rng(0).integers(0, 256, (1, frames, side, side, 3), np.uint8)


def to_clip_tensor(pixels):
    return torch.from_numpy(pixels).float().permute(0, 4, 1, 2, 3)


def assert_features_close(actual, expected):
    np.testing.assert_allclose(
        actual, expected.numpy(), rtol=2e-3, atol=2e-3 * float(expected.abs().max())
    )


@pytest.mark.parametrize("name", ["resnet101", "resnet152"])
def test_torchvision_resnets_match_reference(tmp_path, name):
    network, published = (
        randomise_batch_norms(torchvision.models.get_model(name)),
        torchvision.models.get_model_weights(name).IMAGENET1K_V1,
    )
    backbone, preset, image = (
        load_from_checkpoint(name, network.state_dict(), tmp_path),
        published.transforms(),
        make_pixels(1, 224),
    )
    assert BACKBONES[name].url == published.url
    assert backbone.view == View(
        preset.resize_size[0], preset.crop_size[0], preset.interpolation.value
    )
    network.fc = nn.Identity()
    normalised = torchvision.transforms.Normalize(preset.mean, preset.std)(
        to_clip_tensor(image)[:, :, 0] / 255
    )
    assert_features_close(backbone(image, False)["features"], network(normalised))


@pytest.mark.parametrize(
    ("name", "frames", "stride"), [("slow_r50", 8, 8), ("x3d_m", 16, 5), ("csn_r101", 32, 2)]
)
def test_pytorchvideo_networks_match_reference(tmp_path, name, frames, stride):
    network = randomise_batch_norms(getattr(hub, name)())
    backbone, video = (
        load_from_checkpoint(name, {"model_state": network.state_dict()}, tmp_path),
        make_pixels(frames, 224),
    )
    assert (backbone.view.frames, backbone.view.gap) == (frames, stride / 30)
    assert BACKBONES[name].url in [
        *hub.resnet.checkpoint_paths.values(),
        *hub.x3d.checkpoint_paths.values(),
        *hub.csn.checkpoint_paths.values(),
    ]
    pooled = []
    network.blocks[-1].pool.register_forward_hook(lambda *call: pooled.append(call[-1]))
    scores, actual = network((to_clip_tensor(video) / 255 - 0.45) / 0.225), backbone(video, False)
    assert actual["features"].shape == (1, 2048) and actual["category"].item() == scores.argmax()
    assert_features_close(actual["features"], pooled[0].mean((2, 3, 4)))


@pytest.mark.parametrize("name", ["resnet101", "slow_r50"])
def test_int8_convolutions_are_close_to_float32_and_have_a_store_of_their_own(tmp_path, name):
    is_3d = name == "slow_r50"
    network = hub.slow_r50() if is_3d else torchvision.models.get_model(name)
    state = randomise_batch_norms(network).state_dict()
    exact, quantized = (
        load_from_checkpoint(name, {"model_state": state} if is_3d else state, tmp_path, precision)
        for precision in ("float32", "int8")
    )
    pixels = make_pixels(8, 224) if is_3d else make_pixels(1, 64)
    expected, actual = (backbone(pixels, False)["features"] for backbone in (exact, quantized))
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03
    # Release 0.4 stored float32 values for `precision: int8`, under the former preprocessing.
    assert quantized.preprocessing() != exact.preprocessing()


def build_hara_reference(groups):
    """An independent build of the same network, and its weights under Hara's names."""
    network = hub.resnet.create_resnet(
        model_depth=101, stem_conv_kernel_size=(7, 7, 7), stem_pool_kernel_size=(3, 3, 3), stem_pool_stride=(2, 2, 2),
        stage_conv_a_kernel_size=(1, 1, 1), stage_conv_b_kernel_size=(3, 3, 3), stage_temporal_stride=(1, 2, 2, 2),
        head_pool=nn.AdaptiveAvgPool3d,
    )  # fmt: skip
    for stage in network.blocks[1:5]:
        for branch in (block.branch2 for block in stage.res_blocks):
            inner, stride = (
                branch.conv_a.out_channels * (2 if groups > 1 else 1),
                branch.conv_a.stride[0],
            )
            branch.conv_a = nn.Conv3d(branch.conv_a.in_channels, inner, 1, bias=False)
            branch.conv_b = nn.Conv3d(inner, inner, 3, stride, 1, groups=groups, bias=False)
            branch.conv_c = nn.Conv3d(inner, branch.conv_c.out_channels, 1, bias=False)
            branch.norm_a, branch.norm_b = nn.BatchNorm3d(inner), nn.BatchNorm3d(inner)
    renames = {
        "blocks.0.conv": "conv1",
        "blocks.0.norm": "bn1",
        "blocks.5.proj": "fc",
        ".res_blocks": "",
        "blocks.": "layer",
    }
    renames |= {"branch1_conv": "downsample.0", "branch1_norm": "downsample.1"}
    renames |= {
        f"branch2.{old}_{letter}": f"{new}{n}"
        for old, new in (("conv", "conv"), ("norm", "bn"))
        for n, letter in enumerate("abc", 1)
    }
    state = {}
    for key, value in randomise_batch_norms(network).state_dict().items():
        for old, new in renames.items():
            key = key.replace(old, new)
        if "num_batches" not in key:
            state[f"module.{key}"] = value
    return network, state


@pytest.mark.parametrize(("name", "groups"), [("hara_resnet101", 1), ("hara_resnext101", 32)])
def test_hara_bottleneck_networks_match_reference(tmp_path, name, groups):
    network, state = build_hara_reference(groups)
    backbone, video = (
        load_from_checkpoint(name, {"arch": name, "epoch": 1, "state_dict": state}, tmp_path),
        make_pixels(16, 112),
    )
    assert backbone.view == View(112, 112, frames=16)
    x = to_clip_tensor(video) - torch.tensor([114.77, 107.74, 99.48]).view(3, 1, 1, 1)
    body, actual = nn.Sequential(*network.blocks[:5])(x), backbone(video, True)
    assert_features_close(actual["features"], body.mean((2, 3, 4)))
    assert actual["category"].item() == network.blocks[5](body).argmax()
    with pytest.raises(CapmillError, match="does not fit hara_resnet34"):
        load_from_checkpoint("hara_resnet34", {"state_dict": state}, tmp_path)


def test_hara_resnet34_matches_reference(tmp_path):
    """Built from torchvision's blocks, whose names it has, with shortcuts that have no weights."""

    def make_conv(in_channels, out_channels, stride=1):
        return nn.Conv3d(in_channels, out_channels, 3, stride, 1, bias=False)

    def apply_shortcut(x):
        x = F.avg_pool3d(x, 1, 2)
        return torch.cat([x, torch.zeros_like(x)], 1)

    torch.manual_seed(0)
    network = torchvision.models.resnet34(num_classes=400)
    network.conv1, network.bn1 = nn.Conv3d(3, 64, 7, (1, 2, 2), 3, bias=False), nn.BatchNorm3d(64)
    network.maxpool, network.avgpool = nn.MaxPool3d(3, 2, 1), nn.AdaptiveAvgPool3d(1)
    for block in [*network.layer1, *network.layer2, *network.layer3, *network.layer4]:
        in_channels, out_channels = block.conv1.in_channels, block.conv1.out_channels
        block.conv1, block.conv2 = (
            make_conv(in_channels, out_channels, block.stride),
            make_conv(out_channels, out_channels),
        )
        block.bn1, block.bn2 = nn.BatchNorm3d(out_channels), nn.BatchNorm3d(out_channels)
        if block.downsample is not None:
            del block.downsample
            block.downsample = apply_shortcut
    video = make_pixels(16, 112)
    actual = load_from_checkpoint(
        "hara_resnet34", {"state_dict": randomise_batch_norms(network).state_dict()}, tmp_path
    )(video, True)
    classify, network.fc = network.fc, nn.Identity()
    features = network(
        to_clip_tensor(video) - torch.tensor([114.77, 107.74, 99.48]).view(3, 1, 1, 1)
    )
    assert_features_close(actual["features"], features)
    assert actual["category"].item() == classify(features).argmax()


def test_c3d_matches_reference(tmp_path):
    torch.manual_seed(0)
    sizes = {"1": 64, "2": 128, "3a": 256, "3b": 256, "4a": 512, "4b": 512, "5a": 512, "5b": 512}
    layers = {
        f"conv{n}": nn.Conv3d(a, b, 3, padding=1)
        for (n, b), a in zip(sizes.items(), [3, *sizes.values()], strict=False)
    }
    network = randomise_batch_norms(
        nn.ModuleDict(
            layers
            | {
                "fc6": nn.Linear(8192, 4096),
                "fc7": nn.Linear(4096, 4096),
                "fc8": nn.Linear(4096, 487),
            }
        )
    )
    video = make_pixels(16, 112)
    x = to_clip_tensor(video)[:, [2, 1, 0]] - torch.tensor([90, 98, 102]).view(3, 1, 1, 1)
    for name in sizes:
        x = network[f"conv{name}"](x).relu()
        if "a" not in name:
            x = F.max_pool3d(
                x, (1, 2, 2) if name == "1" else 2, padding=(0, 1, 1) if name == "5b" else 0
            )
    assert_features_close(
        load_from_checkpoint("c3d", network.state_dict(), tmp_path)(video, False)["features"],
        network["fc6"](x.flatten(1)).relu(),
    )


def test_timm_model_loads_by_name(tmp_path):
    import timm

    network = randomise_batch_norms(timm.create_model("test_vit.r160_in1k"))
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    backbone = load_backbone(
        Weights(backbone="timm/test_vit.r160_in1k", path=str(tmp_path / "w.safetensors")),
        torch.device("cpu"),
        "float32",
    )
    image = make_pixels(1, 160)
    assert backbone.view == View(168, 160, "bicubic")
    assert_features_close(
        backbone(image, False)["features"],
        network.forward_head(
            network.forward_features(to_clip_tensor(image)[:, :, 0] / 127.5 - 1), True
        ),
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"backbone": "c3d"}, "manual download"),
        ({"backbone": "c3d", "path": "nowhere"}, "not at nowhere"),
        (
            {"backbone": "resnet101", "url": "file:///nowhere/absent.pth"},
            "could not be fetched.*weights: ",
        ),
    ],
)
def test_unavailable_weights_raise_an_error(source, message):
    with pytest.raises(CapmillError, match=message):
        pin_weights(Weights(**source))


def test_a_checkpoint_never_runs_code(tmp_path):
    with pytest.raises(CapmillError, match="not a checkpoint of plain tensors"):
        load_from_checkpoint("resnet101", {"conv1.weight": print}, tmp_path)
