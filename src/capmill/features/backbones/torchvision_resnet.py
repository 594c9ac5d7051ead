"""torchvision's ResNets with their first ImageNet weights: the papers' 2D backbones."""

from pathlib import Path

import torch
from torch import nn
from torchvision import models

from capmill.features.backbone import Network
from capmill.features.checkpoints import load_whole, read_checkpoint
from capmill.video.views import View


class TorchvisionResNet(Network):
    view = View(resize=256, crop=224)
    fold_norms = packable = True
    residuals = {models.resnet.Bottleneck: "downsample"}

    def build(self, weights: Path) -> nn.Module:
        with torch.device("meta"):
            network = models.get_model(self.name)
        load_whole(network, read_checkpoint(weights), self.name)
        network.fc = nn.Identity()
        return network
