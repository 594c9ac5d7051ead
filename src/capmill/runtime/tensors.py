"""Host-device transfers and shape bucketing."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(values: Any, device: torch.device) -> Tensor:
    """Copy asynchronously, except on MPS, where the source may be freed before the copy ends."""
    return torch.as_tensor(values).to(device, non_blocking=device.type != "mps")


def to_host(scores: Tensor, tokens: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Copy both tensors in one transfer, so that a decoding step synchronises once."""
    stacked = torch.stack([scores, tokens.to(scores.dtype)]).cpu().numpy()
    return stacked[0], stacked[1].astype(np.int64)


def round_up_to_bucket(size: int) -> int:
    """Round `size` up to 1, 2, 3, 4, 6, 8, 12, 16, 24..., to limit the number of shapes."""
    return size + -size % (1 << max(size.bit_length() - 2, 0))


def map_tensors(transform: Callable[[Tensor], Any], value: Any) -> Any:
    """Copy nested dataclasses, dicts, lists and tuples, applying `transform` to each tensor."""
    if isinstance(value, Tensor):
        return transform(value)
    if isinstance(value, dict):
        return {key: map_tensors(transform, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(transform, item) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_tensors(transform, vars(value)))
    return value
