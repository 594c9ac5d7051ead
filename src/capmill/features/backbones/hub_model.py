"""Loading a transformers model from a snapshot of its hub repository."""

import json
from pathlib import Path
from typing import Any

from capmill.runtime.errors import CapmillError, format_truncated_list


def load_pretrained(model_class: Any, directory: Path) -> Any:
    """`model_class` may be one tower of the published model. Missing weights raise an error."""
    from transformers.utils import logging  # slow to import, and SmolVLM does not need it

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model, loading_info = model_class.from_pretrained(
        directory, use_kernels=False, output_loading_info=True
    )
    if missing := loading_info["missing_keys"]:
        raise CapmillError(f"The weights in {directory} lack {format_truncated_list(missing)}.")
    return model.eval().requires_grad_(False)


def read_normalisation(directory: Path) -> tuple[tuple[float, ...], tuple[float, ...]]:
    config = json.loads((directory / "preprocessor_config.json").read_bytes())
    return tuple(config["image_mean"]), tuple(config["image_std"])
