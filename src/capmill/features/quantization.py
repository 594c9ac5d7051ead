"""Converting a pretrained network's linear layers to int8, with a cache of the converted layers."""

import re
from contextlib import suppress
from pathlib import Path

from torch import nn

from capmill.runtime.int8 import GRAPH_VERSION, Int8Linear, build_linear_graph
from capmill.storage.files import compute_digest, compute_stat_digest, write_atomically


def quantize_network(network: nn.Module, pattern: str, weights: Path, weight_bits: int = 7) -> None:
    """Replace the linear layers whose names match `pattern`. `weights` is where they came from."""
    from huggingface_hub import constants

    files = sorted(weights.glob("[!.]*")) if weights.is_dir() else [weights]
    key = compute_digest(
        [GRAPH_VERSION, weight_bits, type(network).__name__, compute_stat_digest(files)]
    )
    directory = Path(constants.HF_ASSETS_CACHE, "capmill/int8", key)
    for name in [name for name, layer in network.named_modules() if type(layer) is nn.Linear]:
        if re.fullmatch(pattern, name):
            parent = network.get_submodule(name.rpartition(".")[0])
            # PyTorch's GELU would take as long as the product before it.
            with_gelu = name.endswith(".fc1") and parent.config.hidden_act == "gelu_pytorch_tanh"  # type: ignore[union-attr]
            if with_gelu:
                parent.activation_fn = nn.Identity()
            path = directory / f"{name.removesuffix('.base_layer')}.onnx"
            layer = _load_layer(network.get_submodule(name), with_gelu, weight_bits, path)
            network.set_submodule(name, layer)


def _load_layer(layer: nn.Module, with_gelu: bool, weight_bits: int, path: Path) -> Int8Linear:
    assert isinstance(layer, nn.Linear)
    with suppress(Exception):  # missing or truncated; ONNX Runtime's errors share no base class
        return Int8Linear(path)
    graph = build_linear_graph(layer, with_gelu, weight_bits)
    try:
        with write_atomically(path) as partial:
            partial.write_bytes(graph)
    except OSError:  # the cache may be read-only or full
        return Int8Linear(graph)
    return Int8Linear(path)  # a session from bytes would keep a copy of them
