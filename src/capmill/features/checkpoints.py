"""Strict loading of published checkpoints."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from capmill.runtime.errors import CapmillError, format_truncated_list


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a safetensors or PyTorch file, without executing code from it."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state.get("model_state", state))
        return {key.removeprefix("module."): value.contiguous() for key, value in state.items()}
    except Exception as error:  # pickle, zip and safetensors raise their own exception types
        raise CapmillError(
            f"{path} is not a checkpoint of plain tensors ({type(error).__name__}). "
            "Download it again."
        ) from error


def load_whole(network: nn.Module, state: Mapping[str, Tensor], name: str) -> None:
    """Assign `state` to `network`, which may be on the meta device. All keys must match."""
    expected = network.state_dict()
    # Checkpoints from before PyTorch 0.4.1 lack this counter, which only training uses.
    counters = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")}
    state = counters | dict(state)
    mismatches = {
        "missing keys": [key for key in expected if key not in state],
        "unexpected keys": [key for key in state if key not in expected],
        "wrong shapes": [k for k, v in expected.items() if state.get(k, v).shape != v.shape],
    }
    if details := "; ".join(
        f"{kind} {format_truncated_list(v, 3)}" for kind, v in mismatches.items() if v
    ):
        raise CapmillError(f"The checkpoint does not fit {name}: {details}. Check the file.")
    network.load_state_dict(
        {key: value.to(expected[key].dtype) for key, value in state.items()}, assign=True
    )
