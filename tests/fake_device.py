"""A fake GPU: tensors that hold CPU data and report another device.

As with CUDA, mixing them with CPU tensors is an error. Every operation that would synchronise a
GPU is recorded. Importing this module patches PyTorch permanently, through an experimental
interface, so only a subprocess may import it. Autocast is not supported.

    with FakeDeviceMode() as device:
        model.to(DEVICE)
        ...
        assert not device.syncs
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("fakegpu", _Backend())
DEVICE = torch.device("fakegpu", 0)
torch.inference_mode = torch.no_grad  # a tensor subclass cannot make views in the former
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SYNCHRONISING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _compute_lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    """nn.LSTMCell calls a kernel that only real accelerators have."""
    i, f, g, o = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, g


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_thnn_fused_lstm_cell", _compute_lstm_cell, "AutogradPrivateUse1")


class FakeDeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, cpu_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=DEVICE,
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {}, [])

    # With these, Module.to swaps each parameter whole.
    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner, meta, size, stride):
        return FakeDeviceTensor(inner["cpu_tensor"])

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"

    def tolist(self):
        return self.cpu().tolist()


class FakeDeviceMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs = []  # the name of each synchronising operation
        self.operations = 0

    def __enter__(self):
        # torch.tensor(values, device=...) then builds on the host and copies, where we can see it.
        torch._C._set_only_lift_cpu_tensors(True)
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations += not operation.is_view
        return _dispatch(operation, args, kwargs or {}, self.syncs)


def _dispatch(operation, args, kwargs, syncs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    reads_device = any(isinstance(x, FakeDeviceTensor) for x in tensors)
    target = kwargs.get("device")
    ends_on_device = torch.device(target).type == DEVICE.type if target else reads_device
    if not reads_device and not ends_on_device:
        return operation(*args, **kwargs)
    on_host = [x for x in tensors if not isinstance(x, FakeDeviceTensor) and x.ndim]
    if operation is aten._to_copy.default:
        synchronises = reads_device != ends_on_device and not kwargs.get("non_blocking")
    elif operation is aten.copy_.default:
        synchronises = isinstance(args[0], FakeDeviceTensor) != isinstance(
            args[1], FakeDeviceTensor
        ) and not any(args[2:])
    elif operation.overloadpacket in _INDEXING and isinstance(args[0], FakeDeviceTensor):
        synchronises = bool(on_host) or any(
            x is not None and x.dtype == torch.bool for x in args[1]
        )
    elif reads_device and on_host and not target:
        raise RuntimeError(f"{operation} got tensors on two devices.")
    else:
        synchronises = any(tag in operation.tags for tag in _SYNCHRONISING_TAGS)
    if synchronises:
        syncs.append(str(operation))
    plain_args, plain_kwargs = tree_map_only(
        FakeDeviceTensor, lambda x: x.cpu_tensor, (args, kwargs)
    )
    result = operation(*plain_args, **plain_kwargs | ({"device": "cpu"} if target else {}))
    if not ends_on_device or result is None:
        return result
    if operation is aten.copy_.default:
        return args[0]
    result = tree_map_only(torch.Tensor, FakeDeviceTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, result)
