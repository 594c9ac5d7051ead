"""CUDA graphs: capture a function's kernels once, then replay them with a single launch.

capmill's networks are small, so kernel launch overhead dominates their GPU time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from capmill.runtime.tensors import map_tensors

_MAX_GRAPHS = 64  # per function; further signatures run eagerly


def should_use_cuda_graphs(owner: Any, device: torch.device, is_enabled: bool) -> bool:
    """Whether `is_enabled`, `device` is a CUDA GPU and the exact class of `owner` defines `replayable`.

    Replay skips all Python code. A subclass may have side effects or data-dependent control flow,
    so `replayable` is not inherited.
    """
    is_replayable = "replayable" in vars(type(owner)) and owner.replayable
    return is_enabled and device.type == "cuda" and is_replayable


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class CudaGraphRunner:
    """Wraps a function whose kernels depend only on the shapes and dtypes of its arguments.

    For each signature, the first call runs eagerly, the second captures a graph, and later calls
    replay it. Not thread-safe.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._seen_signatures: set[str] = set()
        self._graphs: dict[str, _CapturedGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()  # shared, as graphs never run concurrently

    def __call__(self, *arguments: Any) -> Any:
        signature = repr(map_tensors(lambda x: (x.shape, x.dtype), arguments))
        if signature not in self._graphs:
            if signature not in self._seen_signatures or len(self._graphs) == _MAX_GRAPHS:
                self._seen_signatures.add(signature)
                return self.function(*arguments)
            self._graphs[signature] = self._capture(arguments)
        captured = self._graphs[signature]
        for buffer, tensor in zip(captured.inputs, _collect_tensors(arguments), strict=True):
            buffer.copy_(tensor)
        captured.graph.replay()
        return map_tensors(Tensor.clone, captured.outputs)

    def _capture(self, arguments: tuple[Any, ...]) -> _CapturedGraph:
        graph, buffers = torch.cuda.CUDAGraph(), map_tensors(Tensor.clone, arguments)
        # Other threads may call CUDA during capture, to pin memory or to decode.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = self.function(*buffers)
        return _CapturedGraph(graph, _collect_tensors(buffers), outputs)


def _collect_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors
