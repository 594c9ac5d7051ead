"""C3D (Tran et al. 2015) with Sports-1M weights. The features are its first dense layer, fc6."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from capmill.features.backbone import Network
from capmill.features.checkpoints import load_whole, read_checkpoint
from capmill.video.views import View

STAGES = {"1": 64, "2": 128, "3a 3b": 256, "4a 4b": 512, "5a 5b": 512}


class C3D(Network):
    view = View(resize=(171, 128), crop=112, frames=16)
    mean, deviation = (102 / 255, 98 / 255, 90 / 255), (1 / 255,) * 3
    chunk = 1
    packable = True

    def build(self, weights: Path) -> nn.Module:
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        in_channels = 3
        with torch.device("meta"):
            for stage, (names, out_channels) in enumerate(STAGES.items(), 1):
                for name in names.split():
                    layers[f"conv{name}"] = nn.Conv3d(in_channels, out_channels, 3, padding=1)
                    layers[f"relu{name}"] = nn.ReLU(inplace=True)
                    in_channels = out_channels
                kernel = (1, 2, 2) if stage == 1 else 2
                padding = (0, 1, 1) if stage == 5 else 0
                layers[f"pool{stage}"] = nn.MaxPool3d(kernel, padding=padding)
            layers.update(flatten=nn.Flatten(), fc6=nn.Linear(8192, 4096), relu6=nn.ReLU())
            layers.update(fc7=nn.Linear(4096, 4096), fc8=nn.Linear(4096, 487))
        network: Any = nn.Sequential(layers)
        load_whole(network, read_checkpoint(weights), self.name)
        return network[:-2]

    def forward(self, pixels: Tensor) -> tuple[Tensor, None]:
        return self.network(pixels.flip(1)), None  # trained in Caffe, on BGR
