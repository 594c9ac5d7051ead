"""The memory that a checkpoint's weights take, read from its safetensors headers without torch."""

import math
import re
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from capmill.features.spec import Weights

_FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_DEFAULT_BILLIONS = 2  # of parameters


def compute_weight_bytes(directory: Path, dtype: str) -> int:
    """Floating-point tensors count as `dtype`, or as stored for `auto`. Quantised ones never change."""
    total = 0
    for path in directory.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                stored = tensor.get_dtype()  # such as BF16, F8_E4M3, U8 or BOOL
                size = int(bits[0]) / 8 if (bits := re.search(r"\d+", stored)) else 1
                if stored in ("F32", "BF16", "F16"):
                    size = _FLOAT_BYTES.get(dtype, size)
                total += int(size * math.prod(tensor.get_shape()))
    return total


def estimate_weight_bytes(weights: Weights, dtype: str) -> float:
    """An upper bound for `auto`. Before a download, the size comes from the name, as in `-8B`."""
    dtype = "float32" if dtype == "auto" else dtype
    with suppress(OSError, ValueError, SafetensorError):  # loading reports a damaged checkpoint
        if directory := weights.path or _find_cached_snapshot(weights):
            return compute_weight_bytes(Path(directory), dtype)
    sizes = re.findall(
        r"(\d+(?:\.\d+)?)([bm])(?![a-z])", (weights.hub or "").lower().split("/")[-1]
    )
    billions = [float(number) / (1000 if unit == "m" else 1) for number, unit in sizes]
    return max(billions, default=_DEFAULT_BILLIONS) * 1e9 * _FLOAT_BYTES[dtype]


def _find_cached_snapshot(weights: Weights) -> Path | None:
    from capmill.storage import hub  # most plans need not import the hub's client

    config = hub.try_to_load_from_cache(str(weights.hub), "config.json", revision=weights.revision)
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    return (
        snapshot if all((snapshot / n).exists() for n in hub.list_weight_files(snapshot)) else None
    )
