"""Self-critical sequence training (Rennie et al. 2017): policy gradients with CIDEr as the reward.

Each sample's baseline is the mean reward of the clip's other samples (Luo 2020).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capmill.evaluation.metrics.cider import Cider
from capmill.models.base import TrainableModel, TrainingTask
from capmill.runtime.device import autocast
from capmill.runtime.errors import CapmillError
from capmill.text.words import split_words
from capmill.training.trainer import Trainer

# Scored as a word. Otherwise an unfinished "a man is playing a" outscores whole sentences.
_END_MARKER = "</s>"


def check_self_critical_support(model: TrainableModel) -> None:
    if type(model).sample_with_gradients is TrainableModel.sample_with_gradients:
        raise CapmillError(
            f"{type(model).__name__} does not implement `sample_with_gradients`, which "
            "`training.self_critical_epochs` needs. Use a word-level model or `vlm`, or set it to 0."
        )


class CiderAdvantage:
    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        self._cider = Cider([list(map(_split_caption, captions)) for captions in references])

    def __call__(self, clip_indices: Sequence[int], samples: Sequence[Sequence[str]]) -> np.ndarray:
        """Return (clips, samples): each reward less the mean of the clip's other rewards."""
        count = len(samples[0])
        captions = [_split_caption(text) for texts in samples for text in texts]
        rewards = self._cider.score_captions(captions, np.repeat(clip_indices, count).tolist())
        rewards = rewards.reshape(-1, count)
        return (rewards - rewards.mean(1, keepdims=True)) * count / (count - 1)


def _split_caption(text: str) -> list[str]:
    return [*split_words(text), _END_MARKER]


class ClipBatches:
    """An epoch contains each training clip once. A batch is a list of clip indices."""

    def __init__(self, task: TrainingTask) -> None:
        settings, self._seed, self._clip_count = task.training, task.seed, len(task.captions)
        batch_size = settings.self_critical_batch_size or task.network.self_critical_batch_size
        self.steps = math.ceil(self._clip_count / batch_size)
        self.examples = self._clip_count * settings.self_critical_samples

    def batch(self, epoch: int, step: int) -> list[int]:
        order = np.random.default_rng([self._seed, epoch]).permutation(self._clip_count)
        return np.array_split(order, self.steps)[step].tolist()


class SelfCriticalTrainer(Trainer):
    """A step reports the negative of its surrogate objective, which fluctuates around zero."""

    def __init__(self, model: TrainableModel, task: TrainingTask, steps_per_epoch: int) -> None:
        super().__init__(model, task.training, task.precision, task.device, steps_per_epoch)
        self._features, self._compute_advantages = task.features, CiderAdvantage(task.captions)
        # Sampling synchronises with the device, which a CUDA graph cannot.
        self._uses_cuda_graphs, self._backward = False, self._compute_gradients

    def _accumulate_gradients(self, batch: list[int]) -> Tensor:
        self.model.eval()  # the policy is the one that captions, without dropout
        clips = [self._features[index] for index in batch]
        with autocast(self.precision, self.device):
            samples, log_probabilities = self.model.sample_with_gradients(
                clips, self.settings.self_critical_samples
            )
        advantages = torch.from_numpy(self._compute_advantages(batch, samples))
        (loss := -(advantages.to(log_probabilities) * log_probabilities).mean()).backward()
        return loss
