from torch import Tensor

from capmill.models.rsfd import Rsfd
from capmill.models.word_batches import Batch
from capmill.settings.rsfd import RsfdSettings


class TidySettings(RsfdSettings):
    penalty: float = 0.01


class Tidy(Rsfd):
    Settings = TidySettings

    def loss(self, batch: Batch) -> Tensor:
        size = self.embedding.weight.square().mean()
        return super().loss(batch) + self.settings.penalty * size
