"""Any of timm's image models, with the preprocessing that its weights were published with."""

import json
from pathlib import Path
from typing import Any

import timm
from timm.models import resnet
from torch import nn

from capmill.features.backbone import Network
from capmill.features.checkpoints import load_whole, read_checkpoint
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import get_backbone_entry
from capmill.video.views import FittedView, View


class TimmImage(Network):
    residuals = dict.fromkeys([resnet.BasicBlock, resnet.Bottleneck], "downsample")

    def build(self, weights: Path) -> nn.Module:
        name, options = str(get_backbone_entry(self.name).hub).removeprefix("timm/"), {}
        if weights.is_dir():
            published = json.loads((weights / "config.json").read_bytes())
            name, weights = published["architecture"], weights / "model.safetensors"
            options = published.get("model_args", {})
            options["pretrained_cfg"] = published["pretrained_cfg"]
        try:
            network = timm.create_model(name, **options)
        except RuntimeError as error:
            raise CapmillError(f"timm has no model '{name}' ({error}).") from None
        load_whole(network, read_checkpoint(weights), self.name)
        config = timm.data.resolve_model_data_config(network)
        self.view = build_timm_view(config)
        self.mean, self.deviation = tuple(config["mean"]), tuple(config["std"])
        self.fold_norms = self.packable = type(network) is resnet.ResNet
        network.reset_classifier(0)
        return network


def build_timm_view(config: dict[str, Any]) -> View:
    """Return the resize and crop of timm's transform for the data config `config`."""
    _, height, width = config["input_size"]
    scaled = int(width / config["crop_pct"]), int(height / config["crop_pct"])
    crop, interpolation = width if width == height else (width, height), config["interpolation"]
    if config["crop_mode"] == "squash":
        return View(scaled, crop, interpolation)
    if config["crop_mode"] == "border":
        fill = tuple(round(255 * mean) for mean in config["mean"])
        return FittedView(scaled, crop, interpolation, inside=True, fill=fill)
    if scaled[0] == scaled[1]:
        return View(scaled[0], crop, interpolation)
    return FittedView(scaled, crop, interpolation)
