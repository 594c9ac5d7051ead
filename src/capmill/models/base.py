"""The model interface: clips are the input, and candidate captions, as text, are the output.

Tokens are internal to a model, which owns its tokenizer, batches, optimiser and saved files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from capmill.features.bank import ClipFeatures, FeatureBank
from capmill.features.spec import FeatureSpec
from capmill.models.card import ModelCard
from capmill.models.outputs import Candidate, Generation, Word
from capmill.runtime.errors import CapmillError
from capmill.settings.base import NetworkSettings
from capmill.settings.inference import ServerOptions
from capmill.settings.search import SearchSettings
from capmill.settings.training import TrainingSettings
from capmill.storage.files import Json
from capmill.text.vocabulary import Vocabulary


class CaptionModel(ABC):
    Settings: ClassVar[type[NetworkSettings]]  # an experiment's `network` section
    batch_size: int = 64  # the preferred number of clips in one `generate` call
    is_thread_safe = False  # whether several searches may run concurrently
    concurrency: int | None = None  # batches in flight, for a remote model

    def open_session(
        self, options: ServerOptions, reply_log: Path | None
    ) -> AbstractContextManager[None]:
        """The context of a run's `generate` calls. A served model connects here."""
        return nullcontext()

    @classmethod
    @abstractmethod
    def load(cls, card: ModelCard, directory: Path | None, device: torch.device) -> Self:
        """Load for inference. A card without `training` is pretrained, and needs no `directory`."""

    def generate(self, clips: Sequence[ClipFeatures], settings: SearchSettings) -> list[Generation]:
        """The entry point of inference. Override it, or else `search` and `sample`."""
        beams = self.search(clips, settings.beam)
        if not all(beams):
            raise CapmillError("The model gives no caption a finite probability. Train it again.")
        if not settings.sample_count:
            return [Generation(candidates) for candidates in beams]
        samples = self.sample(clips, settings.sample_count, settings.temperature)
        return [Generation(*pair) for pair in zip(beams, samples, strict=True)]

    def search(self, clips: Sequence[ClipFeatures], beam: int) -> list[list[Candidate]]:
        """Return each clip's beam search candidates, best first. A `beam` of 1 is greedy."""
        raise NotImplementedError

    def sample(
        self, clips: Sequence[ClipFeatures], count: int, temperature: float
    ) -> list[list[Candidate]]:
        """Return `count` samples for each clip, with repeats, independent of the other clips."""
        raise NotImplementedError

    def explain(
        self, clips: Sequence[ClipFeatures], captions: Sequence[str]
    ) -> list[list[Word]] | None:
        """Return the per-word details of each clip's caption, or None if unsupported."""
        return None


@dataclass(frozen=True)
class TrainingTask:
    """The inputs of one training run."""

    network: Any  # an instance of the model's `Settings`
    training: TrainingSettings
    seed: int
    streams: Mapping[str, FeatureSpec]
    features: FeatureBank  # of the training clips
    captions: Sequence[Sequence[str]]  # of each of those clips
    vocabulary: Vocabulary  # of those captions, for a model that has no tokenizer of its own
    starting_model: "TrainableModel | None"  # loaded from `training.start_from`
    device: torch.device
    precision: str  # float32 or bfloat16


class Batches(Protocol):
    """Each batch depends only on (seed, epoch, step), so a checkpoint needs no RNG state."""

    steps: int  # in an epoch
    examples: int  # captions in an epoch

    def batch(self, epoch: int, step: int) -> Any:
        """Return the argument of the model's `loss`, on its device."""


class TrainableModel(CaptionModel, nn.Module):
    """The training loop calls `train()` before a step, and `eval()` before a search or a save."""

    # Details of the setup in `create`, which are copied into the result.
    notes: Sequence[str] = ()
    facts: Mapping[str, str | bool] = {}

    @classmethod
    @abstractmethod
    def create(cls, task: TrainingTask) -> Self:
        """Build the initial model on the task's device. torch is already seeded."""

    @abstractmethod
    def batches(self, task: TrainingTask) -> Batches: ...

    @abstractmethod
    def loss(self, batch: Any) -> Tensor:
        """Return the objective. It runs under the task's autocast, with a per-step seed."""

    def accumulate_gradients(self, batch: Any, compute_loss: Callable[[Any], Tensor]) -> Tensor:
        """Backpropagate one step's `batch`, and return its loss. Override it to use micro-batches.

        `compute_loss` calls `loss` under the task's autocast.
        """
        (loss := compute_loss(batch)).backward()
        return loss

    def sample_with_gradients(
        self, clips: Sequence[ClipFeatures], count: int
    ) -> tuple[list[list[str]], Tensor]:
        """For self-critical training: `count` captions of each clip, drawn with torch's generator.

        Return them with their differentiable log-probabilities (clips, count).
        """
        raise NotImplementedError

    @abstractmethod
    def optimizer(self, settings: TrainingSettings) -> torch.optim.Optimizer: ...

    @abstractmethod
    def learning_rate(self, settings: TrainingSettings, epoch: float, epochs: int) -> float:
        """Return the rate for the step that starts at the fractional `epoch`."""

    @abstractmethod
    def learned_state(self) -> dict[str, Tensor]:
        """Return the trainable tensors, not copies. The loop saves, averages and restores them."""

    @abstractmethod
    def save(self, directory: Path) -> Json:
        """Write the model's files, without pickles, and return the card's `state`."""
