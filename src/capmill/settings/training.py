"""The training loop. Each model's own defaults are in its `recipe`."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from capmill.settings.base import DEFAULT_EPOCHS, Fraction, NetworkSettings, Settings
from capmill.settings.features import Precision


class TrainingSettings(Settings):
    sparse_keys = (
        "metric",
        "self_critical_epochs",
        "self_critical_samples",
        "self_critical_batch_size",
        "self_critical_rate",
    )

    epochs: NonNegativeInt | Literal["auto"] = "auto"  # 0 uses a pretrained model unchanged
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 5e-4
    decay: float = Field(1.0, gt=0, le=1)  # of the learning rate, per epoch
    least_learning_rate: NonNegativeFloat = 0
    weight_decay: NonNegativeFloat = 0  # coupled L2, as in Adam and unlike AdamW
    clip_value: PositiveFloat | None = None
    clip_norm: PositiveFloat | None = None
    label_smoothing: Fraction = 0
    averaging: NonNegativeFloat = 0  # the horizon of the weights' EMA, in epochs
    validation_beam: PositiveInt = 5
    precision: Precision = "auto"
    start_from: str | None = None  # a model folder, to fine-tune
    glove: str | None = None  # a text file of word vectors that initialise the embeddings
    metric: Literal["auto", "CIDEr", "METEOR"] = "auto"  # on validation, to choose the epoch
    self_critical_epochs: NonNegativeInt = 0  # after `epochs`, with CIDEr as the reward
    self_critical_samples: int = Field(5, ge=2, le=100)  # of each clip
    self_critical_batch_size: PositiveInt | None = None  # clips; None for the model's default
    self_critical_rate: PositiveFloat = 0.1  # as a fraction of `learning_rate`

    def get_epoch_count(self, network: NetworkSettings, captions: int) -> int:
        return network.choose_epoch_count(captions) if self.epochs == "auto" else self.epochs

    def compute_learning_rate(self, epoch: int, epochs: int) -> float:
        """`epoch` is zero-based. With `epochs: auto`, the decay is scaled to the epoch count."""
        scale = epochs / DEFAULT_EPOCHS if self.epochs == "auto" else 1
        minimum = min(self.least_learning_rate, self.learning_rate)
        return max(self.learning_rate * self.decay ** (epoch / scale), minimum)
