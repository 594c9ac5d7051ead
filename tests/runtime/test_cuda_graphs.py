"""`Replayed`, against eager execution: with a fake CUDA graph on the CPU, and on a GPU if present."""

from contextlib import contextmanager

import pytest
import torch
from networks import VARIANTS, make_random_batch, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from capmill.runtime import cuda_graphs
from capmill.runtime.cuda_graphs import CudaGraphRunner
from capmill.runtime.tensors import map_tensors
from capmill.settings.training import TrainingSettings
from capmill.training import trainer


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, capture has no effect, and replay reruns operators on static buffers."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, "host read during capture"
        kwargs = kwargs or {}
        if operator.is_view or operator.namespace != "aten":  # launches no kernel
            return operator(*args, **kwargs)
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.overwritten += [(x.detach(), x.clone()) for x in inputs if x.is_contiguous()]
        buffers = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        outputs = operator(*args, **kwargs)
        static_outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
        self.operations.append((operator, *buffers, static_outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.operations:
            results = tree_leaves(operator(*args, **kwargs))
            for buffer, result in zip(tree_leaves(outputs), results, strict=True):
                if buffer is not None:
                    buffer.copy_(result)


@contextmanager
def capture_fake_graph(graph, pool, capture_error_mode):
    with graph:
        yield
    for buffer, original in reversed(graph.overwritten):
        buffer.data.copy_(original)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
        monkeypatch.setattr(torch.cuda, "graph", capture_fake_graph)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        # The CPU's one_hot reads its input to validate it; CUDA's does not.
        monkeypatch.setattr(torch.nn.functional, "one_hot", lambda x, size: torch.eye(size)[x])
    elif not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")
    return torch.device(request.param)


def test_replay_reads_new_inputs_and_keeps_earlier_outputs_without_running_python(device):
    calls, total = [], torch.zeros((), device=device)

    def scale_and_accumulate(inputs, factor):
        calls.append(factor)
        total.add_(inputs["x"].sum())
        return [inputs["x"] * factor + inputs["y"]]

    replayed = CudaGraphRunner(scale_and_accumulate)
    inputs = [torch.full((2,), float(value), device=device) for value in range(1, 5)]
    outputs = [replayed({"x": x, "y": 10 * x}, 2)[0] for x in inputs]
    assert [output.tolist() for output in outputs] == [[12, 12], [24, 24], [36, 36], [48, 48]]
    assert [x[0].item() for x in inputs] == [1, 2, 3, 4]
    assert total.item() == 20 and len(calls) == 2


def test_each_shape_dtype_and_constant_has_its_own_graph_up_to_the_limit(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 3)
    calls = []
    replayed = CudaGraphRunner(lambda x, factor: calls.append(factor) or x * factor)
    cases = [(2, torch.int32, 2), (3, torch.int32, 2), (2, torch.int64, 2), (2, torch.int32, 5)]
    for value in range(4):
        for size, dtype, factor in cases:
            x = torch.full((size,), value, dtype=dtype, device=device)
            torch.testing.assert_close(replayed(x, factor), x * factor)
    assert (calls.count(2), calls.count(5)) == (3 * 2, 4)


@pytest.mark.parametrize(("name", "network"), [VARIANTS[0], VARIANTS[4]])
def test_replayed_training_equals_eager_training(device, monkeypatch, name, network):
    def run_steps(use_graphs):
        monkeypatch.setattr(trainer, "should_use_cuda_graphs", lambda *_: use_graphs)
        model, losses = tiny_model(name, stock_layers=True, **network).to(device), []
        steps = trainer.Trainer(model, TrainingSettings(clip_norm=5), "float32", device, 1)
        for lengths in [(7, 6, 5, 3, 1), (3, 2), (6, 6, 5, 5, 1), (3, 2)] * 2:
            batch = map_tensors(
                lambda x: x.to(device), make_random_batch(model, lengths, bucketed=True)
            )
            losses.append(steps.step(batch, 1e-3))
        return losses, model.output.weight

    torch.testing.assert_close(run_steps(True), run_steps(False), rtol=1e-4, atol=1e-4)
