"""The `light` features with the makers' own pipelines.

Each video is decoded once, and threads decode and preprocess ahead while the networks run.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import timm
import torch
from PIL import Image
from transformers import AutoImageProcessor, XCLIPModel

from capmill.runtime.device import autocast
from capmill.settings.registry import BACKBONES


def sampled(path: str, count: int = 8) -> list[Image.Image]:
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return [frames[int((point + 0.5) * len(frames) / count)].to_image() for point in range(count)]


class PlainExtractor:
    def __init__(self, device: torch.device, precision: str = "float32") -> None:
        self.device, self.precision = device, precision
        resnet, xclip = BACKBONES["resnet50"], BACKBONES["xclip"]
        self.resnet = (
            timm.create_model(
                f"hf-hub:{resnet.hub}@{resnet.revision}", pretrained=True, num_classes=0
            )
            .eval()
            .to(device, memory_format=torch.channels_last)
        )
        self.transform = timm.data.create_transform(
            **timm.data.resolve_model_data_config(self.resnet)
        )
        self.xclip = (
            XCLIPModel.from_pretrained(xclip.hub, revision=xclip.revision).eval().to(device)
        )
        self.processor = AutoImageProcessor.from_pretrained(xclip.hub, revision=xclip.revision)

    def pixels(self, path: str) -> tuple[torch.Tensor, torch.Tensor]:
        """For ResNet-50, and for X-CLIP."""
        frames = sampled(path)
        return (
            torch.stack([self.transform(frame) for frame in frames]),
            self.processor(frames, return_tensors="pt").pixel_values[0],
        )

    @torch.no_grad()
    def features(self, image: torch.Tensor, motion: torch.Tensor) -> dict[str, np.ndarray]:
        pooled = self.xclip.vision_model(pixel_values=motion.to(self.device)).pooler_output
        found = {
            "image": self.resnet(image.to(self.device, memory_format=torch.channels_last)),
            "motion": self.xclip.mit(self.xclip.visual_projection(pooled)[None]).last_hidden_state[
                0
            ],
        }
        return {stream: values.float().cpu().numpy() for stream, values in found.items()}

    def __call__(self, paths: Sequence[str], directory: Path) -> None:
        with ThreadPoolExecutor(2) as pool, autocast(self.precision, self.device):
            for path, pixels in zip(paths, pool.map(self.pixels, paths), strict=True):
                np.savez(directory / f"{Path(path).stem}.npz", **self.features(*pixels))
