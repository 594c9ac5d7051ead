"""Hara et al.'s 3D ResNets and ResNeXt, with the parameter names of their checkpoints."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.features.backbone import Network
from capmill.features.checkpoints import load_whole, read_checkpoint
from capmill.video.views import View

DEPTHS = {
    "hara_resnet34": (3, 4, 6, 3),
    "hara_resnet101": (3, 4, 23, 3),
    "hara_resnext101": (3, 4, 23, 3),
}


class _ResidualBlock3d(nn.Module):
    """A residual block. Each of `convolutions` is (in, out, kernel, stride, groups)."""

    def __init__(self, convolutions: list[tuple[int, ...]], use_projection: bool) -> None:
        super().__init__()
        self.depth = len(convolutions)
        for index, (c_in, c_out, kernel, stride, groups) in enumerate(convolutions, 1):
            conv = nn.Conv3d(c_in, c_out, kernel, stride, kernel // 2, groups=groups, bias=False)
            self.add_module(f"conv{index}", conv)
            self.add_module(f"bn{index}", nn.BatchNorm3d(c_out))
        in_channels, out_channels = convolutions[0][0], convolutions[-1][1]
        self.stride = max(convolution[3] for convolution in convolutions)
        self.downsample = None
        if use_projection and in_channels != out_channels:
            conv = nn.Conv3d(in_channels, out_channels, 1, self.stride, bias=False)
            self.downsample = nn.Sequential(conv, nn.BatchNorm3d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index in range(1, self.depth + 1):
            y = getattr(self, f"conv{index}")(y if index == 1 else y.relu_())
            y = getattr(self, f"bn{index}")(y)
        if self.downsample is not None:
            x = self.downsample(x)
        elif x.shape != y.shape:  # "shortcut A": subsample, and zero-pad the channels
            x = x[:, :, :: self.stride, :: self.stride, :: self.stride]
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, y.shape[1] - x.shape[1]))
        return (x + y).relu_()


def build_hara_network(name: str, use_projection: bool) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv3d(3, 64, 7, stride=(1, 2, 2), padding=3, bias=False),
        bn1=nn.BatchNorm3d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool3d(3, stride=2, padding=1),
    )
    width = 64
    for stage, depth in enumerate(DEPTHS[name]):
        blocks, base = [], 64 << stage
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            inner_width, groups = (2 * base, 32) if "resnext" in name else (base, 1)
            convolutions: list[tuple[int, ...]] = (
                [(width, base, 3, stride, 1), (base, base, 3, 1, 1)]
                if name.endswith("34")
                else [
                    (width, inner_width, 1, 1, 1),
                    (inner_width, inner_width, 3, stride, groups),
                    (inner_width, 4 * base, 1, 1, 1),
                ]
            )
            blocks.append(_ResidualBlock3d(convolutions, use_projection))
            width = convolutions[-1][1]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers["fc"] = nn.Linear(width, 400)
    return nn.Sequential(layers)


class Hara(Network):
    view = View(resize=112, crop=112, frames=16)
    mean, deviation = (114.77 / 255, 107.74 / 255, 99.48 / 255), (1 / 255,) * 3
    chunk = 4
    fold_norms = packable = True

    def build(self, weights: Path) -> nn.Module:
        state = read_checkpoint(weights)
        # The published ResNet-34 has parameter-free shortcuts; deeper networks use projections.
        use_projection = not self.name.endswith("34") or any("downsample" in key for key in state)
        with torch.device("meta"):
            network = build_hara_network(self.name, use_projection)
        load_whole(network, state, self.name)
        return network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        network: Any = self.network
        features = network[:-1](pixels).float().mean((2, 3, 4))
        return features, network.fc(features)
