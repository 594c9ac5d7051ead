"""CPU-optimised subclasses of `torch.nn` layers, substituted after a network is built."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from capmill.runtime.onednn import apply_linear


class Dropout(nn.Dropout):
    """Dropout from 16 random bits per element. `nn.Dropout` is ten times slower on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1):
            return super().forward(x)
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64, device=x.device)
        samples = bits.random_(-(2**63), None).view(torch.int16)[: x.numel()].view(x.shape)
        # Computes `samples >= threshold` arithmetically, because comparisons do not vectorise.
        threshold = round(self.p * 2**16) - 2**15
        scale = samples.float().sub_(threshold - 1).clamp_(0, 1).mul_(1 / (1 - self.p))
        return x * scale.to(x.dtype)


class Linear(nn.Linear):
    """Uses oneDNN for large products, and pads the row count to limit its kernel cache."""

    def forward(self, x: Tensor) -> Tensor:
        if _should_use_onednn(x, self.weight):
            return _apply_onednn_linear(x, self.weight, self.bias)
        if x.ndim == 2 and (padding := count_padding_rows(len(x), x.device)):
            return super().forward(nn.functional.pad(x, (0, 0, 0, padding)))[: len(x)]
        return super().forward(x)


class LstmCell(nn.LSTMCell):
    """Uses oneDNN for large products in inference."""

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if state is None or not _should_use_onednn(x, self.weight_ih):
            return super().forward(x, state)
        gates = _apply_onednn_linear(x, self.weight_ih, self.bias_ih)
        gates += _apply_onednn_linear(state[0], self.weight_hh, self.bias_hh)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * tanh(candidate)
        return output_gate.sigmoid() * tanh(cell), cell


class Tanh(nn.Tanh):
    def forward(self, x: Tensor) -> Tensor:
        return tanh(x)


CPU_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Dropout: Dropout,
    nn.Linear: Linear,
    nn.LSTMCell: LstmCell,
    nn.Tanh: Tanh,
}


def replace_layers(
    network: nn.Module, subclasses: Mapping[type[nn.Module], type[nn.Module]]
) -> None:
    """Replace each submodule whose exact type is a key by an instance of that key's subclass.

    The two share their attributes, so parameter names, hooks and references to the original hold.
    """
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if name and (subclass := subclasses.get(type(layer))):
            replacement = object.__new__(subclass)
            replacement.__dict__ = vars(layer)
            network.set_submodule(name, replacement)


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    """True for large float32 products in inference, where the default is twice as slow on AMD."""
    return (
        not torch.is_grad_enabled()
        and x.device.type == "cpu"
        and get_autocast_dtype(x.device) is None
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and x.numel() * len(weight) >= 1 << 23
    )


def _apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.flatten(0, -2)
    padded = nn.functional.pad(rows, (0, 0, 0, _compute_padding(len(rows))))
    return apply_linear(padded, weight, bias)[: len(rows)].unflatten(0, x.shape[:-1])


def count_padding_rows(row_count: int, device: torch.device) -> int:
    """Return the number of padding rows under CPU autocast, which multiplies through oneDNN."""
    return _compute_padding(row_count) if device.type == "cpu" and get_autocast_dtype(device) else 0


def _compute_padding(row_count: int) -> int:
    """Return at most 6% of `row_count`. oneDNN compiles and caches one kernel per shape."""
    return -row_count % (1 << max(row_count.bit_length() - 5, 0))


def tanh(x: Tensor) -> Tensor:
    """Compute tanh from the sigmoid, which is several times faster on some CPUs."""
    return 2 * torch.sigmoid(2 * x.float()) - 1


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the autocast dtype, or None if autocast is disabled."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
