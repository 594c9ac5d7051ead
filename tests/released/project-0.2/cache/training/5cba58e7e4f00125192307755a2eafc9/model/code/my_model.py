import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.models.inputs import VideoBatch
from capmill.models.word_batches import Batch
from capmill.models.word_level import DataSpec, WordModel
from capmill.models.word_search import State
from capmill.settings.base import NetworkSettings
from capmill.text.vocabulary import PAD


class GruSettings(NetworkSettings):
    recipe = {"streams": ["image", "motion"]}  # this model's defaults, shaped like an experiment

    width: int = 256


class Gru(WordModel):
    Settings = GruSettings
    segments = 8  # vectors taken from each stream

    def __init__(self, settings: GruSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        features = sum(stream.input_width for stream in data.streams.values())
        self.project = nn.Linear(features, settings.width)
        self.embedding = nn.Embedding(len(data.vocabulary), settings.width)
        self.gru = nn.GRU(settings.width, settings.width, batch_first=True)
        self.output = nn.Linear(settings.width, len(data.vocabulary))

    def loss(self, batch: Batch) -> Tensor:
        video = self.encode(batch.videos).videos["video"]
        states, _ = self.gru(self.embedding(batch.tokens[:, :-1]) + video)
        logits, targets = self.output(states).flatten(0, 1), batch.tokens[:, 1:].flatten()
        return F.cross_entropy(logits, targets, ignore_index=PAD, label_smoothing=batch.smoothing)

    def encode(self, videos: VideoBatch) -> State:
        video = self.project(torch.cat(self.inputs(videos), -1).mean(1, keepdim=True))
        # Search keeps `videos` once for each video, and reorders `beams` with the beams.
        return State(videos={"video": video}, beams={"hidden": torch.zeros_like(video)})

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        x = self.embedding(tokens) + state.videos["video"]
        _, hidden = self.gru(x.flatten(0, 1)[:, None], state.beams["hidden"].flatten(0, 1)[None])
        return self.output(hidden.view_as(x)), State(state.videos, {"hidden": hidden.view_as(x)})
