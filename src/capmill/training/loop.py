"""The training loop that every model shares. It keeps the epoch with the best validation score."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from capmill.features.bank import ClipFeatures
from capmill.models.base import Batches, TrainableModel, TrainingTask
from capmill.models.card import Epoch
from capmill.runtime.device import release_freed_memory
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import Progress, log
from capmill.training.checkpoint import Checkpoint
from capmill.training.self_critical import (
    ClipBatches,
    SelfCriticalTrainer,
    check_self_critical_support,
)
from capmill.training.trainer import Trainer, assign_weights, copy_to_cpu
from capmill.training.validation import (
    ValidationCider,
    compute_validation_meteor,
    generate_best_captions,
    resolve_metric,
)


@dataclass(frozen=True)
class TrainingOutcome:
    model: TrainableModel  # in eval mode, with the best epoch's weights
    history: list[Epoch]
    best_epoch: int  # counted from 1


@dataclass
class _LoopState:
    """Training progress, as stored in a checkpoint."""

    history: list[Epoch] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # per step of the current epoch
    seconds: float = 0.0  # spent on that epoch
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"history": [epoch.model_dump() for epoch in self.history]}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), history=[Epoch(**epoch) for epoch in values["history"]])


class _LossBuffer:
    """An epoch's losses, copied to the CPU asynchronously so that no step synchronises."""

    def __init__(self, previous: list[float], steps: int, device: torch.device, epoch: int) -> None:
        self._host = torch.zeros(steps, pin_memory=device.type == "cuda")
        self._values = self._host.numpy()  # 0 until the copy completes
        self._values[: len(previous)] = previous
        self._count, self._epoch, self._last = len(previous), epoch, torch.zeros(())

    def add(self, loss: Tensor) -> None:
        self._last = loss.float()
        self._host[self._count].copy_(self._last, non_blocking=True)
        self._count += 1
        self._check_finite()

    def synchronise(self) -> list[float]:
        self._last.item()  # synchronises the stream, which completes every copy
        self._check_finite()
        return self._values[: self._count].tolist()

    def _check_finite(self) -> None:
        for step in np.flatnonzero(~np.isfinite(self._values[: self._count])):
            raise CapmillError(
                f"The loss became {self._values[step]} at step {step + 1} of epoch {self._epoch}. "
                "Lower `training.learning_rate`, or set `training.precision: float32`."
            )


@dataclass(frozen=True)
class _Phase:
    """Consecutive epochs with one objective. It starts from the best weights so far."""

    label: str
    epochs: range
    batches: Batches
    create_trainer: Callable[[], Trainer]
    get_learning_rate: Callable[[float], float]  # of a fractional epoch


def _list_phases(model: TrainableModel, task: TrainingTask) -> list[_Phase]:
    settings, batches = task.training, model.batches(task)
    count = settings.get_epoch_count(task.network, sum(map(len, task.captions)))
    supervised = _Phase(
        "training",
        range(count),
        batches,
        lambda: Trainer(model, settings, task.precision, task.device, batches.steps),
        lambda epoch: model.learning_rate(settings, epoch, count),
    )
    if not settings.self_critical_epochs:
        return [supervised]
    check_self_critical_support(model)
    clip_batches = ClipBatches(task)
    self_critical = _Phase(
        "self-critical training",
        range(count, count + settings.self_critical_epochs),
        clip_batches,
        lambda: SelfCriticalTrainer(model, task, clip_batches.steps),
        lambda epoch: settings.learning_rate * settings.self_critical_rate,
    )
    return [supervised, self_critical]


def train_model(
    model_class: type[TrainableModel],
    task: TrainingTask,
    validation_clips: Sequence[ClipFeatures],
    references: Sequence[Sequence[str]],
    checkpoint: Checkpoint,
    on_epoch: Callable[[Epoch], None],
) -> TrainingOutcome:
    """Train, resuming from `checkpoint` if it exists. `on_epoch` also receives resumed epochs."""
    torch.manual_seed(task.seed)
    model, settings = model_class.create(task), task.training
    for note in model.notes:
        log.warning(note)
    phases = _list_phases(model, task)
    scorers: dict[str, Callable[[Sequence[str]], float]] = {
        "cider": ValidationCider(references, task.vocabulary.words)
    }
    if resolve_metric(settings, references) == "METEOR":
        scorers["meteor"] = partial(compute_validation_meteor, references)

    def compute_validation_scores() -> dict[str, float]:
        captions = generate_best_captions(model, validation_clips, settings.validation_beam)
        return {name: compute_score(captions) for name, compute_score in scorers.items()}

    loop = _Loop(task, checkpoint, compute_validation_scores, on_epoch, phases[-1].epochs.stop)
    for phase in phases:
        if len(loop.state.history) < phase.epochs.stop:
            loop.run_phase(phase)
        assign_weights(model.learned_state(), loop.state.best_weights)
    model.zero_grad()
    return TrainingOutcome(model.eval(), loop.state.history, loop.state.best_epoch)


class _Loop:
    def __init__(
        self,
        task: TrainingTask,
        checkpoint: Checkpoint,
        compute_scores: Callable[[], dict[str, float]],
        on_epoch: Callable[[Epoch], None],
        epoch_count: int,
    ) -> None:
        self.task, self.checkpoint, self.epoch_count = task, checkpoint, epoch_count
        self.compute_scores, self.on_epoch = compute_scores, on_epoch
        self.state, self._saved_trainer = _LoopState(), None
        if saved := checkpoint.load():
            self.state, self._saved_trainer = _LoopState.from_dict(saved["loop"]), saved["trainer"]
            epoch, step = len(self.state.history) + 1, len(self.state.losses) + 1
            log.info(f"Resuming at epoch {epoch}, step {step}")
        for record in self.state.history:
            on_epoch(record)

    def run_phase(self, phase: _Phase) -> None:
        state, batches, trainer = self.state, phase.batches, phase.create_trainer()
        # A checkpoint from the end of the previous phase holds that phase's trainer.
        if self._saved_trainer and (state.losses or len(state.history) > phase.epochs.start):
            trainer.load_state_dict(self._saved_trainer)
        self._saved_trainer = None
        total = len(phase.epochs) * batches.examples
        progress = Progress(phase.label, "captions", total, _count_examples(trainer, batches))
        for epoch in range(len(state.history), phase.epochs.stop):
            loss, seconds = self._train_epoch(phase, trainer, epoch, progress)
            with trainer.use_eval_weights():
                record = Epoch(
                    epoch=epoch + 1,
                    loss=loss,
                    learning_rate=phase.get_learning_rate(
                        epoch + (batches.steps - 1) / batches.steps
                    ),
                    seconds=seconds,
                    **self.compute_scores(),
                )
                if all(record.score >= previous.score for previous in state.history):
                    state.best_weights, state.best_epoch = copy_to_cpu(trainer.weights), epoch + 1
            state.history.append(record)
            state.losses, state.seconds = [], 0.0
            self.on_epoch(record)
            progress.log_message(
                f"epoch {epoch + 1} of {self.epoch_count}, loss {loss:.3f}, "
                f"validation {record.metric} {record.score:.1f}"
            )
            if self.checkpoint.is_due(epoch_ended=True):
                self._save_checkpoint(trainer)
            release_freed_memory()

    def _train_epoch(
        self, phase: _Phase, trainer: Trainer, epoch: int, progress: Progress
    ) -> tuple[float, float]:
        """Return the mean loss and the seconds taken."""
        state, batches, seed = self.state, phase.batches, self.task.seed
        losses = _LossBuffer(state.losses, batches.steps, self.task.device, epoch + 1)
        start_time = time.monotonic() - state.seconds
        for step in range(len(state.losses), batches.steps):
            batch, previous_count = batches.batch(epoch, step), _count_examples(trainer, batches)
            # Seeding each step means that a checkpoint needs no RNG state.
            torch.manual_seed(np.random.default_rng([seed, epoch, step, 2]).integers(2**62))
            losses.add(trainer.step(batch, phase.get_learning_rate(epoch + step / batches.steps)))
            progress.advance(_count_examples(trainer, batches) - previous_count)
            if self.checkpoint.is_due(epoch_ended=False):
                state.losses, state.seconds = losses.synchronise(), time.monotonic() - start_time
                self._save_checkpoint(trainer)
        return sum(losses.synchronise()) / batches.steps, time.monotonic() - start_time

    def _save_checkpoint(self, trainer: Trainer) -> None:
        self.checkpoint.save({"loop": self.state.to_dict(), "trainer": trainer.state_dict()})


def _count_examples(trainer: Trainer, batches: Batches) -> int:
    return trainer.steps * batches.examples // batches.steps
