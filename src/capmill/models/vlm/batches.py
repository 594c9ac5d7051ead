"""Fine-tuning batches. One forward pass over a clip serves a group of its captions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from capmill.features.bank import ClipFeatures
from capmill.models.base import TrainingTask

CaptionTokens = Sequence[Sequence[Sequence[int]]]  # each clip's captions, as tokens
PackFunction = Callable[[Sequence[ClipFeatures], CaptionTokens], Any]

_TOKENS_PER_GROUP = 512  # approximate; bounds a step's memory when captions are long


class GroupBatches:
    """Each epoch partitions every clip's captions into groups. A step takes `batch_size` groups."""

    def __init__(
        self, task: TrainingTask, answers: Sequence[Sequence[list[int]]], pack: PackFunction
    ) -> None:
        self.task, self.answers, self.pack = task, answers, pack
        self.groups = [
            (clip, group, count)
            for clip, captions in enumerate(answers)
            for count in [_count_groups(captions, task.network.captions_per_clip)]
            for group in range(count)
        ]
        self.examples = sum(map(len, answers))
        self.steps = math.ceil(len(self.groups) / task.training.batch_size)

    def batch(self, epoch: int, step: int) -> Any:
        seed, size = self.task.seed, self.task.training.batch_size
        order = np.random.default_rng([seed, epoch, 0]).permutation(len(self.groups))
        clips, answers = [], []
        for clip, group, count in (self.groups[i] for i in order[step * size : (step + 1) * size]):
            captions = self.answers[clip]
            shuffled = np.random.default_rng([seed, epoch, 1 + clip]).permutation(len(captions))
            clips.append(self.task.features[clip])
            answers.append([captions[i] for i in shuffled[group::count]])
        return self.pack(clips, answers)


def _count_groups(captions: Sequence[list[int]], max_captions: int) -> int:
    group_count = max(len(captions) / max_captions, sum(map(len, captions)) / _TOKENS_PER_GROUP)
    return min(math.ceil(group_count), len(captions))
