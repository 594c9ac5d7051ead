"""VMSG and its ablations."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from capmill.settings.base import Fraction, ModelCost, NetworkSettings


class VmsgSettings(NetworkSettings):
    family = "vmsg"
    recipe = {
        "streams": ["image", "motion", "category", "audio"],
        "training": {"batch_size": 100, "clip_norm": 5},
    }

    segments: PositiveInt = 30  # at most; fewer where the features have fewer points
    embedding: PositiveInt = 300
    visual_width: PositiveInt = 300  # of each 2D or 3D stream
    side_width: PositiveInt = 64  # of the category and of the audio
    width: PositiveInt = 512  # of the LSTM, the aligner and the semantic attention
    dropout: Fraction = 0.5
    phrase_dropout: Fraction = 0.1
    aligner: bool = True  # off: no phrases, and the LSTM attends to the frames
    suppressor: bool = True
    tau: PositiveFloat = 0.2
    semantic_attention: bool = True  # off: the mean of the groups
    contrastive: bool = True
    contrastive_weight: NonNegativeFloat = 0.16

    def cost(self) -> ModelCost:
        size = (self.width / 512) ** 2
        return ModelCost(training_gflops=2.0 * size, disk_mb=100 * size, shares_gpu=size <= 1)

    @model_validator(mode="after")
    def _validate_aligner(self) -> Self:
        if not self.aligner and (self.suppressor or self.contrastive):
            raise ValueError("`suppressor` and `contrastive` need the `aligner`; disable them too.")
        return self
