"""Loading a transformers checkpoint onto one device, or sharded over several GPUs."""

import re
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.utils import logging

from capmill.features.weight_size import compute_weight_bytes
from capmill.models.vlm.stream import ModelStream
from capmill.runtime import gpu_locks
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.runtime.onednn import PrepackedLinear, has_onednn

_WEIGHT_SHARE = 0.85  # of a GPU's memory; the rest is for activations and the KV cache
# Some architectures read other layers' weights directly, which prepacking would break.
_PROJECTION_NAME = re.compile(r"\.([qkvo]_proj|(gate|up|down|out)_proj|fc[12])(\.base_layer)?$")
MEMORY_HINT = (
    "Use a 16-bit `dtype`, a quantised checkpoint or a smaller model, or provide more memory."
)


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU and on MPS, PyTorch raises a plain RuntimeError."""
    has_message = any(text in str(error) for text in ("out of memory", "can't allocate memory"))
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def load_checkpoint(
    stream: ModelStream, device: torch.device, dtype: str, auto_dtype: str
) -> tuple[Any, Any]:
    """Return the processor and the model. Neither the repository's code nor a pickle is run."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    directory, name = stream.directory, stream.weights.hub or stream.directory
    try:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        if config.is_encoder_decoder or not (
            hasattr(processor, "image_processor") and processor.chat_template
        ):
            raise ValueError("it is not a decoder-only model with a chat template for images")
        # Quantised kernels expect the checkpoint's own dtype, which is what `auto` loads.
        if dtype == "auto" and not getattr(config, "quantization_config", None):
            dtype = auto_dtype
        model, report = AutoModelForImageTextToText.from_pretrained(
            directory,
            dtype=dtype,
            **select_placement(device, compute_weight_bytes(directory, dtype)),
            trust_remote_code=False,
            use_safetensors=True,
            use_kernels=False,  # on a GPU, transformers would download and run code from the hub
            output_loading_info=True,
        )
    except Exception as error:  # each architecture and quantiser has its own exception types
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        hint = (
            "capmill takes vision-language models that transformers supports with no code of their "
            "own, and whose weights are safetensors."
        )
        raise CapmillError(
            f"{name} could not be loaded ({reason}). {MEMORY_HINT if is_out_of_memory(error) else hint}"
        ) from error
    if missing := report["missing_keys"]:
        raise CapmillError(f"The weights of {name} lack {format_truncated_list(missing)}.")
    return processor, model.requires_grad_(False)


def prepack_weights(model: Any) -> None:
    """Prepack the standard projections for oneDNN, which speeds up small batches on a CPU."""
    if model.dtype != torch.float16 and has_onednn(model.device, model.dtype):
        for name in [n for n, layer in model.named_modules() if type(layer) is torch.nn.Linear]:
            if _PROJECTION_NAME.search(name):
                model.set_submodule(name, PrepackedLinear(model.get_submodule(name)))


def select_placement(device: torch.device, weight_bytes: int) -> dict[str, Any]:
    """Return `from_pretrained` options: `device` if the weights fit on it, else all visible GPUs."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    if len(gpus) < 2 or weight_bytes <= _WEIGHT_SHARE * torch.cuda.mem_get_info(device)[1]:
        return {"device_map": {"": device}}
    _acquire_sharding_lock()
    limits = {gpu: int(_WEIGHT_SHARE * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}
    if weight_bytes > (capacity := sum(limits.values())):
        raise torch.OutOfMemoryError(
            f"its weights take {weight_bytes / 1e9:.1f} GB, and {len(gpus)} GPUs have "
            f"{capacity / 1e9:.1f} GB available for them"
        )
    return {"device_map": "balanced", "max_memory": limits}


@cache
def _acquire_sharding_lock() -> ExitStack:
    """Serialise the processes that shard over the same GPUs. The lock is held until exit."""
    stack, name = ExitStack(), f"sharded-{torch.cuda.get_device_properties(0).uuid}"
    stack.enter_context(gpu_locks.acquire_any_lock([[name]], gpu_locks.LOCK_DIRECTORY))
    return stack
