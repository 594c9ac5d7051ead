"""SigLIP: frame and caption embeddings in a shared space."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, SiglipTextModel, SiglipVisionModel

from capmill.features.backbone import Network
from capmill.features.backbones.hub_model import load_pretrained, read_normalisation
from capmill.features.backbones.vit import apply_encoder_layers
from capmill.features.quantization import quantize_network
from capmill.runtime.device import get_float_dtype
from capmill.video.views import View


class SigLip(Network):
    view = View(resize=(224, 224), crop=None, interpolation="bicubic")
    packable = True
    int8_layers = r"encoder\..+"
    network: Any

    def build(self, weights: Path) -> nn.Module:
        self.mean, self.deviation = read_normalisation(weights)
        return load_pretrained(SiglipVisionModel, weights)

    def forward(self, pixels: Tensor) -> tuple[Tensor, None]:
        tower = self.network
        patches = tower.post_layernorm(
            apply_encoder_layers(tower.encoder.layers, tower.embeddings(pixels))
        )
        # Given a batch, the pooling head copies its weights for every patch.
        return torch.cat([tower.head(frame[None]) for frame in patches]), None

    class Text:
        """The text encoder."""

        def __init__(self, weights: Path, device: torch.device, precision: str) -> None:
            network = load_pretrained(SiglipTextModel, weights)
            self.network = network.to(device, get_float_dtype(precision))
            if precision == "int8":
                quantize_network(self.network, SigLip.int8_layers, weights)
            self.tokenizer = AutoTokenizer.from_pretrained(weights)

        def __call__(self, captions: list[str]) -> Tensor:
            # SigLIP was trained on 64 unmasked positions, and pools the last one.
            tokens = self.tokenizer(
                captions, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
            )
            return self.network(tokens.input_ids.to(self.network.device)).pooler_output
