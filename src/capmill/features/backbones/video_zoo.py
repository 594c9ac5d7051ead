"""pytorchvideo's Kinetics-400 networks, sampled as its model zoo states."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from capmill.features.backbone import Network
from capmill.features.checkpoints import load_whole, read_checkpoint
from capmill.video.views import View

# pytorchvideo imports fvcore, which compiles two unused losses with `torch.jit.script` on import.
# PyTorch 2.16 has no such function.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from pytorchvideo.models import hub
    from pytorchvideo.models.resnet import ResBlock

VIEWS = {
    "slow_r50": View(resize=256, crop=256, frames=8, gap=8 / 30),
    "x3d_m": View(resize=256, crop=256, frames=16, gap=5 / 30),
    "csn_r101": View(resize=256, crop=256, frames=32, gap=2 / 30),
}


class VideoZoo(Network):
    mean, deviation = (0.45,) * 3, (0.225,) * 3
    chunk = 1
    fold_norms = packable = True
    residuals = {ResBlock: "branch1_conv"}

    def build(self, weights: Path) -> nn.Module:
        self.view = VIEWS[self.name]
        network = getattr(hub, self.name)()
        load_whole(network, read_checkpoint(weights), self.name)
        return network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        network: Any = self.network
        *stages, head = network.blocks
        for stage in stages:
            pixels = stage(pixels)
        # The head pools a window of fixed size, which leaves a few positions to average.
        features = head.pool(pixels.float()).float().mean((2, 3, 4))
        return features, head.proj(features)
