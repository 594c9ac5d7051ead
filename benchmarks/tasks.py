"""Training tasks at the papers' sizes, for the benchmarks and the GPU check."""

from collections.abc import Sequence

import numpy as np
import torch

from capmill.features.bank import FeatureBank
from capmill.features.spec import FeatureSpec
from capmill.models.base import TrainingTask
from capmill.plan.experiments.resolver import get_builtin_resolver
from capmill.text.vocabulary import build_vocabulary

_POINTS = 30
_WIDTHS = {"vectors": 2048, "category": 1, "sound": 69}


def make_paper_task(
    name: str, captions: Sequence[Sequence[str]], clips: int, device: torch.device, precision: str
) -> TrainingTask:
    """A shipped experiment on the first `clips` of these clips, with the vocabulary of all.

    Speed does not depend on the features' values, so they are random.
    """
    experiment, rng = get_builtin_resolver().resolve_model("msrvtt", name), np.random.default_rng(0)
    kinds = {key: stream.kind or "vectors" for key, stream in experiment.streams.items()}
    features = {
        key: rng.random((clips, _POINTS, _WIDTHS[kind]), np.float32).astype(np.float16)
        for key, kind in kinds.items()
    }
    return TrainingTask(
        network=experiment.network,
        training=experiment.training,
        seed=0,
        streams={key: FeatureSpec(points=_POINTS, kind=kind) for key, kind in kinds.items()},
        features=FeatureBank(features, [None] * clips),
        captions=captions[:clips],
        vocabulary=build_vocabulary(captions, **experiment.text.to_dict())[0],
        starting_model=None,
        device=device,
        precision=precision,
    )
