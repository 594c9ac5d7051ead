"""Input transforms for stored features: one-hot categories and standardised audio."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.features.bank import FeatureBank

KINETICS_CLASSES = 400


@dataclass(frozen=True)
class StreamShape:
    kind: str  # "vectors", "category" or "sound"
    width: int  # as stored

    @property
    def input_width(self) -> int:
        return KINETICS_CLASSES if self.kind == "category" else self.width


@dataclass(frozen=True)
class VideoBatch:
    """A batch of video features, the input of the word-level models."""

    streams: dict[str, Tensor]  # each (videos, segments, width)
    labels: Tensor  # (videos,): the annotations' category, 0 for unknown

    def __len__(self) -> int:
        return len(self.labels)


class _AudioNormaliser(nn.Module):
    """Standardises audio. The last column flags points with sound; the others map to zeros."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width - 1))
        self.register_buffer("deviation", torch.ones(width - 1))

    def fit(self, rows: np.ndarray) -> None:
        audible = torch.from_numpy(rows[rows[:, -1] > 0, :-1].astype(np.float32))
        if len(audible) > 1:
            self.mean.copy_(audible.mean(0))
            self.deviation.copy_(audible.std(0).clamp(min=1e-6))

    def forward(self, values: Tensor) -> Tensor:
        flag = values[..., -1:]
        # Clamping limits the effect of out-of-distribution audio.
        scaled = ((values[..., :-1] - self.mean) / self.deviation).clamp(-10, 10)
        return torch.cat([scaled * flag, flag], -1)


class _OneHotEncoder(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return F.one_hot(values[..., 0].long(), KINETICS_CLASSES).float()


class StreamInputs(nn.Module):
    def __init__(self, streams: dict[str, StreamShape]) -> None:
        super().__init__()
        self.names = list(streams)
        stateless = {"category": _OneHotEncoder}
        self.parts = nn.ModuleList(
            _AudioNormaliser(s.width) if s.kind == "sound" else stateless.get(s.kind, nn.Identity)()
            for s in streams.values()
        )

    def fit(self, training: FeatureBank) -> None:
        for name, transform in zip(self.names, self.parts, strict=True):
            if isinstance(transform, _AudioNormaliser):
                transform.fit(np.asarray(training.streams[name].values))

    def forward(self, videos: VideoBatch) -> list[Tensor]:
        return [f(videos.streams[name]) for name, f in zip(self.names, self.parts, strict=True)]
