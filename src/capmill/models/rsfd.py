"""AR-B and RSFD (Zhong et al. 2023): highway encoders and a one-layer Transformer decoder.

RSFD is AR-B with frequency-aware diffusion (FAD) and the divergent semantic supervisor (DSS).
The decoder runs on packed sequences; only attention uses a padded grid.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capmill.models.inputs import VideoBatch
from capmill.models.word_batches import Batch
from capmill.models.word_layers import Attention, Packing, WordLoss
from capmill.models.word_level import DataSpec, WordModel
from capmill.models.word_search import State
from capmill.runtime.tensors import round_up_to_bucket
from capmill.settings.rsfd import RsfdSettings
from capmill.storage.migrations import migrate_rsfd_weights
from capmill.text.frequency import HFT, LFT
from capmill.text.vocabulary import PAD

_LABEL_DROPOUT = 0.1  # trains the unknown category, which unlabelled videos use


class HighwayEncoder(nn.Module):
    """Equation 1."""

    def __init__(self, features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.gate = nn.Linear(width, width)
        self.transform = nn.Linear(width, width)
        self.tanh = nn.Tanh()
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.hidden(x)
        transformed, gate = self.tanh(self.transform(h).float()), self.gate(h).float().sigmoid()
        mixed = torch.lerp(transformed, h.float(), gate)
        return self.norm(self.dropout(mixed).flatten(0, 1)).view_as(mixed)


class Diffusion(nn.Module):
    """FAD: each low-frequency token (LFT) adds its embedding to a high-frequency one's (HFT)."""

    rare: Tensor
    frequent: Tensor
    rank: Tensor

    def __init__(self, classes: list[int]) -> None:
        super().__init__()
        rare, frequent = (torch.tensor(classes).eq(c).nonzero()[:, 0] for c in (LFT, HFT))
        # Each token's index among the HFTs; len(frequent) for any other token.
        rank = torch.full((len(classes),), len(frequent))
        rank[frequent] = torch.arange(len(frequent))
        for name, tokens in {"rare": rare, "frequent": frequent, "rank": rank}.items():
            self.register_buffer(name, tokens, persistent=False)

    def forward(self, table: Tensor, tokens: Tensor) -> Tensor:
        """Equations 12 and 13: the rows of the diffused table (vocabulary, width) for tokens (n,)."""
        # One lookup for all three, because each lookup's gradient is as large as the table.
        ids = [tokens, self.rare, self.frequent]
        rows, noise, frequent = F.embedding(torch.cat(ids), table).split([len(x) for x in ids])
        with torch.autocast(table.device.type, enabled=False):
            frequent = F.normalize(frequent)
            nearest = self.find_nearest_frequent(noise, frequent)
            products = (noise * frequent.index_select(0, nearest)).sum(1)
            strength = (products / noise.norm(dim=1).clamp(min=1e-12)).exp()
            totals = strength.new_zeros(len(frequent)).index_add(0, nearest, strength)
            alpha = strength / totals.index_select(0, nearest)
            added = noise.new_zeros(len(frequent) + 1, noise.shape[1])
            added = added.index_add(0, nearest, alpha[:, None] * noise)
        return rows + added.index_select(0, self.rank[tokens])

    @staticmethod
    def find_nearest_frequent(rare: Tensor, frequent: Tensor) -> Tensor:
        """Equations 10 and 11: for each LFT's embedding, the unit vector with the highest cosine."""
        # An LFT's own length scales all its cosines alike, so it need not be normalised.
        return (rare.detach() @ frequent.detach().T).argmax(1)


class DivergentSupervisor(nn.Module):
    """DSS, equations 14 to 18: each head predicts the word at some offset from the next one."""

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.offsets = [offset for offset in range(-(window // 2), window // 2 + 1) if offset]
        self.heads = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in self.offsets)

    def forward(self, states: Tensor, rows: list[Tensor]) -> list[Tensor]:
        """Apply each head to its `rows` of `states` (n, width): those that have a target."""
        return [head(states.index_select(0, i)) for head, i in zip(self.heads, rows, strict=True)]


@dataclass(frozen=True)
class RsfdLayout:
    packing: Packing  # of the grid (captions, positions) of the tokens that have a next one
    head_rows: list[Tensor]  # the packed rows that each head of DSS reads
    targets: Tensor  # for the packed rows, and then for each head's rows
    weights: Tensor  # of those targets: 1, then lambda, and 0 for padding rows


class Rsfd(WordModel):
    Settings = RsfdSettings
    jitter = True
    replayable = True
    settings: RsfdSettings
    table: Tensor

    def __init__(self, settings: RsfdSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        width, vocabulary = settings.width, data.vocabulary
        self.segments = settings.segments
        self.encoders = nn.ModuleList(
            HighwayEncoder(stream.input_width, width, settings.dropout)
            for stream in data.streams.values()
        )
        self.embedding = nn.Embedding(len(vocabulary), width)
        self.positions = nn.Embedding(vocabulary.max_words + 1, width)
        self.category_embedding = (
            nn.Embedding(len(data.categories) + 1, width) if settings.category_labels else None
        )
        self.input_norm = nn.LayerNorm(width)
        self.attention = Attention(settings.heads)
        self.self_in, self.self_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.cross_query, self.cross_out = nn.Linear(width, width), nn.Linear(width, width)
        self.cross_in = nn.Linear(width, 2 * width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, settings.feed_forward),
            nn.GELU(),
            nn.Linear(settings.feed_forward, width),
        )
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) if settings.layer_norm else nn.Identity() for _ in range(3)
        )
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(width, len(vocabulary), bias=False)
        self.word_loss = WordLoss()
        self.supervisor = DivergentSupervisor(width, settings.window) if settings.dss else None
        classes = {"low-frequency": LFT, "high-frequency": HFT}
        missing = [name for name, class_id in classes.items() if class_id not in vocabulary.classes]
        self.diffusion = Diffusion(vocabulary.classes) if settings.fad and not missing else None
        if settings.fad and missing:
            self.notes = [f"No word is {missing[0]}, so frequency-aware diffusion has no effect."]
        # The embedding table for decoding, computed by `eval()`.
        self.register_buffer("table", torch.empty(0, width), persistent=False)

    def forward(
        self, x: Tensor, memory: Tensor, packing: Packing, past: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Equations 2 to 5: D_t (n, width) for the embedded tokens x (n, width).

        `packing` maps the tokens to (videos, beams, positions). Training passes whole captions.
        Decoding passes one position and the KV cache `past` (videos, beams, length, 2 * width),
        which is returned extended. `memory` holds the keys and values of each video's frames.
        """
        width, grid = self.settings.width, packing.row_indices.shape
        x = self.dropout(self.input_norm(x))

        query, key_values = packing.unpack(self.self_in(x)).split([width, 2 * width], -1)
        key_values = key_values if past is None else torch.cat([past, key_values], 2)
        keys, values = key_values.flatten(0, 1).chunk(2, -1)
        words = self.attention(query.flatten(0, 1), keys, values, causal=past is None)
        x = self.norms[0](x + self.dropout(self.self_out(packing.pack(words.view(*grid, width)))))

        # All beams of a video form one query sequence, so `memory` is not copied per beam.
        query = packing.unpack(self.cross_query(x)).flatten(1, 2)
        frames = self.attention(query, *memory.chunk(2, -1))
        x = self.norms[1](x + self.dropout(self.cross_out(packing.pack(frames.view(*grid, width)))))

        return self.dropout(self.norms[2](x + self.dropout(self.feed_forward(x)))), key_values

    def encode_memory(self, videos: VideoBatch) -> Tensor:
        """Return keys and values (videos, frames, 2 * width), with streams concatenated in time."""
        encoded = [encode(x) for encode, x in zip(self.encoders, self.inputs(videos), strict=True)]
        return self.cross_in(torch.cat(encoded, 1))

    # Training

    def layout(self, tokens: Tensor, bucketed: bool) -> RsfdLayout:
        targets = tokens[:, None, 1:]
        rows = round_up_to_bucket(int((targets != PAD).sum())) if bucketed else None
        packing = Packing.from_mask(targets != PAD, rows)
        head_rows, token_ids, weights = [], [packing.pack(targets)], [packing.valid_mask.float()]
        for offset in self.supervisor.offsets if self.supervisor else ():
            margin = abs(offset)
            padded = F.pad(targets, (margin, margin), value=PAD)
            shifted = packing.pack(padded.narrow(-1, margin + offset, targets.shape[-1]))
            valid = Packing.from_mask((shifted != PAD) & packing.valid_mask, rows)
            head_rows.append(valid.cell_indices)
            token_ids.append(valid.pack(shifted))
            weights.append(self.settings.dss_weight * valid.valid_mask)
        return RsfdLayout(packing, head_rows, torch.cat(token_ids), torch.cat(weights))

    def states(self, batch: Batch) -> Tensor:
        """D_t (n, width) for each packed token of the batch."""
        packing, tokens = batch.layout.packing, batch.tokens[:, None, :-1]
        length = tokens.shape[-1]
        x = self._embed_tokens(packing.pack(tokens)) + self.positions(packing.cell_indices % length)
        if self.category_embedding is not None:
            labels = batch.videos.labels
            if self.training:
                labels = labels * (torch.rand(len(labels), device=labels.device) >= _LABEL_DROPOUT)
            x = x + self.category_embedding(labels[packing.cell_indices // length])
        return self(x, self.encode_memory(batch.videos), packing)[0]

    def loss(self, batch: Batch) -> Tensor:
        """Equation 19, summed over tokens and averaged over captions."""
        states, layout = self.states(batch), batch.layout
        if self.supervisor is not None:
            states = torch.cat([states, *self.supervisor(states, layout.head_rows)])
        weights = layout.weights / len(batch.tokens)
        return self.word_loss(states, self.output, layout.targets, weights, batch.smoothing)

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        if self.diffusion is None:
            return self.embedding(tokens)
        return self.diffusion(self.embedding.weight, tokens)

    # Search

    def train(self, mode: bool = True) -> Self:
        """Entering eval mode applies FAD to `table` once, so that decoding steps skip it."""
        if not mode:
            self.table = self.embedding.weight.detach()
            if self.diffusion is not None and self.settings.fad_at_inference:
                all_tokens = torch.arange(len(self.table), device=self.device)
                self.table = self.diffusion(self.table, all_tokens)
        return super().train(mode)

    def encode(self, videos: VideoBatch) -> State:
        shared = {"memory": self.encode_memory(videos)}
        if self.category_embedding is not None:
            shared["category"] = self.category_embedding(videos.labels)[:, None]
        past = shared["memory"].new_zeros(len(videos), 1, 0, 2 * self.settings.width)
        return State(shared, {"past": past})

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        past = state.beams["past"]
        x = F.embedding(tokens, self.table) + self.positions.weight[past.shape[2]]
        x = x + state.videos.get("category", 0)
        packing = Packing.from_shape((*tokens.shape, 1), tokens.device)
        states, past = self(x.flatten(0, 1), state.videos["memory"], packing, past)
        return self.output(states).unflatten(0, tokens.shape), State(state.videos, {"past": past})

    @classmethod
    def uses_categories(cls, settings: RsfdSettings) -> bool:
        return settings.category_labels

    def migrate_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return migrate_rsfd_weights(weights)
