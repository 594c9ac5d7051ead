"""One training step: loss, gradients, optimiser update and weight EMA.

A step never synchronises with the device.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from capmill.models.base import TrainableModel
from capmill.runtime.cuda_graphs import CudaGraphRunner, should_use_cuda_graphs
from capmill.runtime.device import autocast, use_deterministic_attention
from capmill.settings.machine import Machine
from capmill.settings.training import TrainingSettings

StateDict = Mapping[str, Tensor]


def copy_to_cpu(weights: StateDict) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in weights.items()}


@torch.no_grad()
def assign_weights(targets: StateDict, values: StateDict) -> None:
    for name, value in values.items():
        targets[name].copy_(value)


class Trainer:
    def __init__(
        self,
        model: TrainableModel,
        settings: TrainingSettings,
        precision: str,
        device: torch.device,
        steps_per_epoch: int,
    ) -> None:
        self.model, self.settings, self.precision, self.device = model, settings, precision, device
        self.optimizer = model.optimizer(settings)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.weights = model.learned_state()
        # The exponential moving average of the weights, used for validation and for the result.
        self.ema = {
            name: value.detach().clone()
            for name, value in self.weights.items()
            if settings.averaging and value.is_floating_point()
        }
        self._ema_horizon = max(settings.averaging * steps_per_epoch, 1)
        self.steps = 0
        self._uses_cuda_graphs = should_use_cuda_graphs(
            model, device, Machine.from_environment().cuda_graphs
        )
        compute = self._compute_gradients
        self._backward = CudaGraphRunner(compute) if self._uses_cuda_graphs else compute

    def step(self, batch: Any, learning_rate: float) -> Tensor:
        """Return the loss as a device tensor."""
        loss = self._backward(batch)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.steps += 1
        if self.ema:
            self._update_ema()
        return loss

    def _compute_gradients(self, batch: Any) -> Tensor:
        # A CUDA graph writes to the gradient buffers that it captured, so they must persist.
        self.optimizer.zero_grad(set_to_none=not self._uses_cuda_graphs)
        # Gradient checkpointing repeats the forward pass, which must select the same kernel.
        with use_deterministic_attention(self.device):
            loss = self._accumulate_gradients(batch)
        if self.settings.clip_value:
            nn.utils.clip_grad_value_(self.parameters, self.settings.clip_value)
        if self.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_norm)
        return loss.detach()

    def _accumulate_gradients(self, batch: Any) -> Tensor:
        return self.model.train().accumulate_gradients(batch, self._compute_loss)

    def _compute_loss(self, batch: Any) -> Tensor:
        with autocast(self.precision, self.device):
            return self.model.loss(batch)

    def _update_ema(self) -> None:
        # The horizon warms up as a quarter of the step count, so the initial weights decay fast.
        update = get_ema_multi_avg_fn(decay=1 - 1 / min(self._ema_horizon, 1 + self.steps / 4))
        update([*self.ema.values()], [self.weights[name] for name in self.ema], self.steps)

    @contextmanager
    def use_eval_weights(self) -> Iterator[None]:
        """Put the model in eval mode, and load the EMA weights, if any, until exit."""
        current = {name: self.weights[name].detach().clone() for name in self.ema}
        assign_weights(self.weights, self.ema)
        self.model.eval()
        try:
            yield
        finally:
            assign_weights(self.weights, current)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": {name: value.detach() for name, value in self.weights.items()},
            "ema": self.ema,
            "optimizer": self.optimizer.state_dict(),
            "steps": self.steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assign_weights(self.weights, state["weights"])
        assign_weights(self.ema, state["ema"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]
