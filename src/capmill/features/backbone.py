"""The backbone interface, and the base class of neural backbones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from capmill.features.prepacking import prepack_network
from capmill.features.quantization import quantize_network
from capmill.runtime.cpu_layers import Linear, replace_layers
from capmill.runtime.device import autocast, get_batch_multiplier, get_float_dtype
from capmill.runtime.int8_convolution import CONVOLUTION_VERSION, quantize_convolutions
from capmill.runtime.onednn import has_onednn
from capmill.runtime.tensors import to_device
from capmill.storage.files import Json
from capmill.video.sound import SoundView
from capmill.video.views import View

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CONVOLUTIONS = nn.Conv2d, nn.Conv3d


class Backbone(ABC):
    view: View | SoundView
    stored_as: type[np.floating] = np.float16

    def __init__(
        self, name: str, weights: Path | None, device: torch.device, precision: str
    ) -> None:
        self.name, self.device, self.precision = name, device, precision

    @abstractmethod
    def __call__(self, view: np.ndarray, classify: bool) -> dict[str, np.ndarray]:
        """Return one video's `features` (points, width), and its `category` (points, 1).

        The category is required if `classify` is set, and optional otherwise.
        """

    def preprocessing(self) -> Json:
        return asdict(self.view)


class Network(Backbone):
    """A backbone that runs a PyTorch network on normalised pixels."""

    view: View
    mean: tuple[float, ...] = IMAGENET_MEAN  # of RGB on 0..1
    deviation: tuple[float, ...] = IMAGENET_STD
    chunk = 8  # points per forward pass on a CPU
    is_pointwise = False  # set where `chunk` is 1 and `forward` gives no class scores
    fold_norms = False  # set where each batch norm directly follows the convolution before it
    packable = False  # set where layers are only ever called, and no code reads their weights
    residuals: Mapping[type[nn.Module], str] = {}  # see `prepack_network`
    int8_layers = ""  # a pattern for the names of the linear layers that int8 quantises

    def __init__(self, name: str, weights: Path, device: torch.device, precision: str) -> None:
        super().__init__(name, weights, device, precision)
        self.network = self.build(weights).eval().requires_grad_(False)
        if self.fold_norms:
            _fold_norms(self.network)
        if precision == "int8":
            quantize_network(self.network, self.int8_layers, weights)
        if self._has_int8_convolutions:
            quantize_convolutions(self.network)
        self.move_to_device(self.network)
        self.chunk *= get_batch_multiplier(device)
        self._mean = 255 * to_device(self.mean, device)
        self._std = 255 * to_device(self.deviation, device)

    @property
    def _has_int8_convolutions(self) -> bool:
        return self.precision == "int8" and self.fold_norms and self.packable

    @abstractmethod
    def build(self, weights: Path) -> nn.Module:
        """Return the loaded network, and set `view`, `mean` and `deviation` if it defines them."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return features and class scores of (points, 3, H, W) or (points, 3, T, H, W)."""
        return self.network(pixels), None

    def move_to_device(self, network: nn.Module) -> None:
        """Move to the device, with the weights cast once here and not by autocast on each pass."""
        network.to(self.device)
        dtype = get_float_dtype(self.precision)
        for layer in network.modules():
            if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
                layer.to(dtype)
            if isinstance(layer, _CONVOLUTIONS):
                layer.weight.data = layer.weight.movedim(1, -1).contiguous().movedim(-1, 1)
        if self.packable and has_onednn(self.device, dtype):
            prepack_network(network, self.residuals)
        elif self.device.type == "cpu" and dtype == torch.float32:
            replace_layers(network, {nn.Linear: Linear})

    def normalise_pixels(self, pixels: Tensor) -> Tensor:
        """Return a tensor with a channels-first shape and a channels-last memory format."""
        # Whole rows at once: broadcasting over a last axis of three is slow.
        values, width = pixels.float(), pixels.shape[-2]
        values.flatten(-2).sub_(self._mean.repeat(width)).div_(self._std.repeat(width))
        return (values if self.view.frames > 1 else values[:, 0]).movedim(-1, 1)

    def __call__(self, view: np.ndarray, classify: bool) -> dict[str, np.ndarray]:
        return self.extract_batch(to_device(view, self.device)[None], classify)[0]

    def extract_batch(self, videos: Tensor, classify: bool) -> list[dict[str, np.ndarray]]:
        """Return each video's outputs, for `videos` of shape (videos, points, frames, H, W, 3)."""
        with torch.inference_mode(), autocast(self.precision, self.device):
            features, scores = self.run(videos, classify)
        results = {"features": features.float().cpu().numpy()}
        if scores is not None:
            results["category"] = scores.argmax(-1, keepdim=True).cpu().numpy()
        parts = zip(*(np.split(values, len(videos)) for values in results.values()), strict=True)
        return [dict(zip(results, part, strict=True)) for part in parts]

    def run(self, videos: Tensor, classify: bool) -> tuple[Tensor, Tensor | None]:
        """Return features and class scores, with one row per point, ordered by video."""
        chunks = map(self.normalise_pixels, videos.flatten(0, 1).split(self.chunk))
        features, scores = zip(*map(self.forward, chunks), strict=True)
        return torch.cat(features), None if scores[0] is None else torch.cat(scores)

    def preprocessing(self) -> Json:
        values = super().preprocessing() | {"mean": self.mean, "deviation": self.deviation}
        return values | ({"int8": CONVOLUTION_VERSION} if self._has_int8_convolutions else {})


def _fold_norms(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) in _CONVOLUTIONS and type(norm) in (nn.BatchNorm2d, nn.BatchNorm3d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
                setattr(parent, norm_name, nn.Identity())
