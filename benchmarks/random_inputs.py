"""Random captions, pixels and weights in the real ones' shapes, for checks that have no network."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from capmill.features.bank import FeatureBank
from capmill.features.extractor import load_backbone
from capmill.features.spec import FeatureSpec, Weights
from capmill.models.base import TrainingTask
from capmill.settings.registry import BACKBONES, load_model_class
from capmill.settings.training import TrainingSettings
from capmill.text.vocabulary import build_vocabulary

# fmt: off
_VISION_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12, "patch_size": 16, "initializer_range": 0.02}
_TEXT_SIZES = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 64, "vocab_size": 49_280, "initializer_range": 0.02}
# fmt: on


@cache
def make_random_captions() -> list[list[str]]:
    """About MSR-VTT's vocabulary and lengths."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 11_000) ** 1.05
    lengths = 2 + rng.gamma(3.5, 2.1, 40_000).astype(int)
    words = np.split(
        rng.choice(len(shares), lengths.sum(), p=shares / shares.sum()), lengths.cumsum()[:-1]
    )
    captions = [" ".join(f"w{word}" for word in caption) for caption in words]
    return [captions[start : start + 20] for start in range(0, len(captions), 20)]


def write_tiny_smolvlm(name: str, scratch: Path) -> Weights:

    from tests.vlm.checkpoints import tiny_smolvlm

    return Weights(backbone=name, path=str(tiny_smolvlm(scratch)))


def write_smolvlm(directory: Path, is_tiny: bool) -> Weights:
    """The layers of SmolVLM2-500M with a small tokenizer, or else a tiny model."""
    weights = write_tiny_smolvlm("smolvlm-500m", directory)
    if not is_tiny:
        config = transformers.AutoConfig.from_pretrained(directory)
        config.vision_config.update(_VISION_SIZES)
        config.text_config.update(_TEXT_SIZES)
        transformers.SmolVLMForConditionalGeneration(config).save_pretrained(directory)
    return weights


def make_vlm_task(device: torch.device, precision: str, scratch: Path) -> TrainingTask:
    weights, settings = (
        write_tiny_smolvlm("smolvlm-500m", scratch),
        load_model_class("vlm").Settings,
    )
    pixels = np.random.default_rng(0).integers(0, 256, (16, 2, 1, 384, 384, 3), np.uint8)
    backbone, captions = (
        load_backbone(weights, torch.device("cpu"), "float32"),
        make_random_captions()[:16],
    )
    return TrainingTask(
        network=settings(max_tokens=16),
        training=TrainingSettings(**settings.recipe["training"]),
        seed=0,
        streams={
            "frames": FeatureSpec(weights=weights, points=2, kind="tokens", precision=precision)
        },
        features=FeatureBank(
            {"frames": (backbone(view, False)["features"] for view in pixels)}, [None] * 16
        ),
        captions=captions,
        vocabulary=build_vocabulary(captions, 1, 28, 0.015, 0.0015)[0],
        starting_model=None,
        device=device,
        precision=precision,
    )


def make_random_pixels(backbone: Any, clips: int) -> np.ndarray:
    """Of as few points as the backbone can take."""
    view, points = backbone.view, BACKBONES[backbone.name].points_multiple
    size = view.crop or view.resize
    width, height = (size, size) if isinstance(size, int) else size
    shape = (clips, points, view.frames, height, width, 3)
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def write_random_weights(name: str, directory: Path) -> Weights:
    """In the published architecture and files. Only SmolVLM is smaller than the real one."""
    entry = BACKBONES[name]
    kind = entry.code.partition(":")[0]
    if kind == "smolvlm":
        return write_tiny_smolvlm(name, directory)
    if kind in ("xclip", "siglip"):
        tower = transformers.XCLIPModel if kind == "xclip" else transformers.SiglipVisionModel
        tower(tower.config_class()).save_pretrained(directory)
        normalisation = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (directory / "preprocessor_config.json").write_text(json.dumps(normalisation))
        return Weights(backbone=name, path=str(directory))
    network = build_random_network(name, kind)
    for layer in network.modules():
        # Some start at zero, which would hide their branches; at one, deep networks overflow.
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
            torch.nn.init.uniform_(layer.weight, 0.3, 0.6)
    save_file(network.state_dict(), directory / "weights.safetensors")
    return Weights(backbone=name, path=str(directory / "weights.safetensors"))


def build_random_network(name: str, kind: str) -> torch.nn.Module:
    if kind == "timm_image":
        import timm

        return timm.create_model(str(BACKBONES[name].hub).removeprefix("timm/"))
    if kind == "torchvision_resnet":
        from torchvision.models import get_model

        return get_model(name)
    if kind == "video_zoo":
        from capmill.features.backbones.video_zoo import hub

        return getattr(hub, name)()
    if kind == "hara":
        from capmill.features.backbones.hara import build_hara_network

        return build_hara_network(name, not name.endswith("34"))
    if kind == "c3d":
        from capmill.features.backbones.c3d import STAGES

        widths = {f"conv{n}": width for names, width in STAGES.items() for n in names.split()}
        dense = {"fc6": (8192, 4096), "fc7": (4096, 4096), "fc8": (4096, 487)}
        convolutions = zip(widths, [3, *widths.values()], widths.values(), strict=False)
        return torch.nn.ModuleDict(
            {key: torch.nn.Conv3d(before, after, 3) for key, before, after in convolutions}
            | {key: torch.nn.Linear(*sizes) for key, sizes in dense.items()}
        )
    raise NotImplementedError(f"The GPU check cannot make random weights for {name}.")
