"""AR-B and RSFD."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from capmill.settings.base import Fraction, ModelCost, NetworkSettings


class RsfdSettings(NetworkSettings):
    family = "rsfd"
    recipe = {
        "streams": ["image", "motion"],
        "training": {
            "decay": 0.9,
            "least_learning_rate": 5e-5,
            "weight_decay": 5e-4,
            "clip_value": 5,
        },
    }

    width: PositiveInt = 512
    heads: PositiveInt = 8
    feed_forward: PositiveInt = 2048
    dropout: Fraction = 0.5
    segments: PositiveInt = 8
    layer_norm: bool = False  # after each sub-layer, as in the paper's text
    category_labels: bool = False  # add the annotations' category to each decoder input
    fad: bool = True
    fad_at_inference: bool = True
    dss: bool = True
    window: int = Field(5, ge=3)
    dss_weight: NonNegativeFloat = 0.07  # the paper's lambda

    def cost(self) -> ModelCost:
        size = (self.width / 512) ** 2
        return ModelCost(training_gflops=1.5 * size, disk_mb=100 * size, shares_gpu=size <= 1)

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if self.width % self.heads:
            raise ValueError("`width` must be a multiple of `heads`.")
        if self.window % 2 == 0:
            raise ValueError("`window` must be odd.")
        return self
