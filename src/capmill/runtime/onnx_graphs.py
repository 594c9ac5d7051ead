"""Building small ONNX graphs, and loading them into ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Step(NamedTuple):
    operator: str  # a standard operator's name, or "domain/name"
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, Any] = {}


def serialise_graph(
    steps: Sequence[Step], constants: Mapping[str, Any], input_types: Mapping[str, type]
) -> bytes:
    """Return an ONNX model whose float32 output "y" is that of the last step."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node(operator, step.inputs, step.outputs, domain=domain, **step.attributes)
        for step in steps
        for domain, _, operator in [step.operator.rpartition("/")]
    ]
    nodes[-1].output[0] = "y"
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in input_types.items()
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    initializers = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "layer", inputs, [output], initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def create_session(graph: bytes | Path) -> Any:
    """Each run of the session uses one CPU thread, and runs may overlap."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # one arena per layer
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
