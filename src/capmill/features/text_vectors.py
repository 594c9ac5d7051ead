"""Captions as vectors, in the space of an image-text backbone's frames."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from capmill.features.spec import FeatureSpec
from capmill.features.weights import locate_weights
from capmill.runtime.device import acquire_device, adapt_precision, retain_freed_memory
from capmill.runtime.progress import Progress
from capmill.settings.machine import Machine
from capmill.settings.registry import load_backbone_class

_BATCH_SIZE = 32


def load_text_encoder(spec: FeatureSpec, device: torch.device) -> Any:
    assert spec.weights
    precision = adapt_precision(spec.precision, device)
    return load_backbone_class(spec.backbone).Text(locate_weights(spec.weights), device, precision)


def embed_texts(texts: Iterable[str], spec: FeatureSpec, threads: int) -> dict[str, np.ndarray]:
    """Return the embedding of each distinct text."""
    distinct, vectors = sorted(set(texts)), dict[str, np.ndarray]()
    progress = Progress("embedding", "captions", len(distinct))
    torch.set_num_threads(threads)
    retain_freed_memory()
    with acquire_device(Machine.from_environment().device) as device, torch.inference_mode():
        embed = load_text_encoder(spec, device)
        for start in range(0, len(distinct), _BATCH_SIZE):
            batch = distinct[start : start + _BATCH_SIZE]
            vectors.update(zip(batch, embed(batch).half().cpu().numpy(), strict=True))
            progress.advance(len(batch))
    return vectors
