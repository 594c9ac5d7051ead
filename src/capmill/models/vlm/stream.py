"""The input stream of a pretrained model, which also identifies the model's weights."""

from collections.abc import Mapping
from pathlib import Path

import torch

from capmill.features.spec import FeatureSpec, Weights
from capmill.features.weights import locate_weights
from capmill.runtime.device import adapt_precision
from capmill.runtime.errors import CapmillError


class ModelStream:
    def __init__(self, streams: Mapping[str, FeatureSpec]) -> None:
        """`streams` may include other kinds, which decoding uses for nearest neighbours."""
        names = [name for name, source in streams.items() if source.kind in ("tokens", "pixels")]
        weights = streams[names[0]].weights if len(names) == 1 else None
        if not weights or not (directory := locate_weights(weights)):
            raise CapmillError(
                "A vision-language model reads exactly one stream from its own backbone, such as "
                f"`frames`. This one was given {', '.join(streams)}."
            )
        self.name, self.source = names[0], streams[names[0]]
        self.weights: Weights = weights
        self.directory: Path = directory

    def select_precision(self, device: torch.device) -> str:
        """Return the stream's precision, or the nearest that `device` supports."""
        return adapt_precision(self.source.precision, device)
