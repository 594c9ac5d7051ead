"""The language model's LoRA adapter, stored in PEFT's format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from capmill.features.spec import Weights
from capmill.runtime.errors import CapmillError
from capmill.settings.vlm import LoraSettings

WEIGHTS_FILE = "adapter_model.safetensors"
_KEY_PREFIX = "base_model.model."  # of each tensor name in PEFT's file


class LoraAdapter:
    """Adapts the layers whose names match `pattern`. Adapter weights are always float32."""

    def __init__(self, model: Any, pattern: str, settings: LoraSettings, base: Weights) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # a pretrained model does not need it

        self.model = model
        self.config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=pattern,
            base_model_name_or_path=base.hub,
            revision=base.revision,
        )
        inject_adapter_in_model(self.config, model)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def get_weights(self) -> dict[str, Tensor]:
        """Return references to the weights, keyed by their names in the file."""
        from peft import get_peft_model_state_dict

        state = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {_KEY_PREFIX + name: tensor for name, tensor in state.items()}

    @torch.no_grad()
    def assign_weights(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        current = self.get_weights()
        if _get_shapes(current) != _get_shapes(tensors):
            raise CapmillError(f"{origin} does not fit this model and `network.rank`.")
        for name, tensor in current.items():
            tensor.copy_(tensors[name])

    def load(self, directory: Path) -> None:
        self.assign_weights(load_file(directory / WEIGHTS_FILE), str(directory / WEIGHTS_FILE))

    def save(self, directory: Path) -> None:
        tensors = {name: tensor.cpu() for name, tensor in self.get_weights().items()}
        (directory / WEIGHTS_FILE).write_bytes(save(tensors, {"format": "pt"}))
        self.config.save_pretrained(directory)


def _get_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
