"""SmolVLM's vision encoder and connector, which map each frame to visual tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.features.backbone import Network
from capmill.features.backbones.hub_model import read_normalisation
from capmill.features.backbones.smolvlm_layers import (
    build_vision_layers,
    load_module_weights,
    read_config,
)
from capmill.features.backbones.vit import apply_encoder_layers
from capmill.runtime.device import get_float_dtype
from capmill.video.views import View


class SmolVlmEncoder(Network):
    """`features` has shape (points, tokens * width): each frame's visual tokens, flattened."""

    chunk = 1
    packable = is_pointwise = True
    int8_layers = r"vision_model\.encoder\..+"
    network: Any

    def build(self, weights: Path) -> nn.Module:
        side = 512 if self.name.endswith("-512") else 384
        self.view = View(resize=(side, side), crop=None, interpolation="bicubic")
        self.mean, self.deviation = read_normalisation(weights)
        config = read_config(weights)
        with torch.device("meta"):
            network: Any = build_vision_layers(config)
        load_module_weights(network, weights, "model.", get_float_dtype(self.precision))
        table = network.vision_model.embeddings.position_embedding.weight.detach()
        self.side, self.factor = side // config.vision_config.patch_size, config.scale_factor
        self.positions = resize_position_embeddings(table, self.side).to(self.device)
        return network

    def forward(self, pixels: Tensor) -> tuple[Tensor, None]:
        tower, factor = self.network.vision_model, self.factor
        x = tower.embeddings.patch_embedding(pixels).flatten(2).mT + self.positions
        x = tower.post_layernorm(apply_encoder_layers(tower.encoder.layers, x))
        # Each square of `factor` x `factor` patches becomes one token.
        squares = x.unflatten(1, (self.side // factor, factor, -1, factor)).transpose(2, 3)
        projection = self.network.connector.modality_projection.proj
        return projection(squares.flatten(3).flatten(1, 2)).flatten(1), None


def resize_position_embeddings(table: Tensor, side: int) -> Tensor:
    """Resize square position embeddings `table` (patches, width) to `side` x `side` patches.

    Interpolation keeps the tokens closer to those at full resolution than the row subsampling
    in transformers does.
    """
    grid = table.T.unflatten(1, (round(len(table) ** 0.5), -1))
    resized = F.interpolate(grid[None].float(), (side, side), mode="bicubic")
    return resized[0].flatten(1).T.contiguous().to(table.dtype)
