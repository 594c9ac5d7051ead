"""VMSG (Yang et al.): an LSTM that attends to groups of a phrase and its matching frames.

Phrases and alignments do not depend on the LSTM, so training computes them for all prefixes in
parallel. A group's frames are a weighted sum, so only the weights alpha are stored.
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from capmill.models.inputs import VideoBatch
from capmill.models.outputs import Group
from capmill.models.phrases import PhraseEncoder, Phrases, build_prefix_mask
from capmill.models.word_batches import Batch
from capmill.models.word_layers import AdditiveScores, Packing, WordLoss
from capmill.models.word_level import DataSpec, WordModel
from capmill.models.word_search import State
from capmill.runtime.tensors import round_up_to_bucket
from capmill.settings.vmsg import VmsgSettings
from capmill.storage.migrations import migrate_vmsg_weights
from capmill.text.vocabulary import PAD


@dataclass(frozen=True)
class SemanticGroups:
    """The semantic groups of one step. Each field has shape (videos, beams, positions, ...)."""

    kept: Tensor  # True where not suppressed
    phrases: Tensor
    alpha: Tensor  # each phrase's attention over the frames
    keys: Tensor  # the phrase's part of U' s; empty without semantic attention


@dataclass(frozen=True)
class VmsgLayout:
    running: list[int]  # active captions per step; captions are sorted longest first
    targets: Tensor  # of the active captions, in step-major order
    weights: Tensor  # of the targets: they sum to 1, and are 0 past a caption's end
    members: Tensor  # (captions, steps, positions): the words in each step's prefix
    packing: Packing  # of the members
    by_step: Tensor  # flat indices into `members`, in step-major order


def compute_contrastive_loss(scores: Tensor, positive_count: int, mask: Tensor) -> Tensor:
    """Equation 9: the mean over the phrases in `mask` of -log of the attention on positive frames.

    scores (phrases, frames), with the `positive_count` positive frames first; mask (phrases,).
    """
    losses = scores.logsumexp(1) - scores[:, :positive_count].logsumexp(1)
    return (losses * mask).sum() / mask.sum()


class Vmsg(WordModel):
    Settings = VmsgSettings
    replayable = True
    settings: VmsgSettings

    def __init__(self, settings: VmsgSettings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self.segments = min(settings.segments, data.points)
        self.wants_negatives = settings.contrastive
        hidden, embedding, streams = settings.width, settings.embedding, data.streams.values()
        widths = [
            settings.visual_width if s.kind == "vectors" else settings.side_width for s in streams
        ]
        self.projections = nn.ModuleList(
            nn.Linear(s.input_width, width) for s, width in zip(streams, widths, strict=True)
        )
        frame = sum(widths)
        self.embedding = nn.Embedding(len(data.vocabulary), embedding)
        if settings.aligner:
            tau = settings.tau if settings.suppressor else None
            self.phrases = PhraseEncoder(
                embedding, data.vocabulary.max_words, settings.phrase_dropout, tau
            )
            self.align_phrase = nn.Linear(embedding, hidden, bias=False)
            self.align_frame = nn.Linear(frame, hidden)
            self.align_score = AdditiveScores(hidden)
        if settings.semantic_attention:
            if settings.aligner:
                self.attend_phrase = nn.Linear(embedding, hidden, bias=False)
            self.attend_frame = nn.Linear(frame, hidden)
            self.attend_state = nn.Linear(hidden, hidden, bias=False)
            self.attend_score = nn.Linear(hidden, 1, bias=False)
            self.tanh = nn.Tanh()
        self.lstm = nn.LSTMCell(frame + embedding * (2 if settings.aligner else 1), hidden)
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(hidden, len(data.vocabulary))
        self.word_loss = WordLoss()

    def forward(
        self,
        video: dict[str, Tensor],
        groups: SemanticGroups | None,
        word: Tensor,
        hidden: Tensor,
        cell: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Equations 3 to 5: one LSTM step on (videos, beams, width). Returns hidden, cell and beta.

        Without the aligner, `groups` is None and attention is over the frames.
        """
        beta = self._compute_semantic_attention(video, groups, hidden)
        if groups is None:
            context = [beta @ video["frames"]]
        else:
            phrase, alpha = ((beta[..., None] * x).sum(2) for x in (groups.phrases, groups.alpha))
            context = [phrase, alpha @ video["frames"]]
        x = torch.cat([*context, word], -1)
        state = self.lstm(x.flatten(0, 1), (hidden.flatten(0, 1), cell.flatten(0, 1)))
        return state[0].view_as(hidden), state[1].view_as(cell), beta

    def _compute_semantic_attention(
        self, video: dict[str, Tensor], groups: SemanticGroups | None, hidden: Tensor
    ) -> Tensor:
        """Return beta (videos, beams, groups or frames); uniform without semantic attention."""
        if not self.settings.semantic_attention:
            shape = (*hidden.shape[:2], self.segments) if groups is None else groups.kept.shape
            scores = torch.zeros(shape, device=hidden.device)
        else:
            keys = video["attend"][:, None]
            if groups is not None:
                # U' s is linear in the frames, so alpha mixes their projections.
                frame_keys = groups.alpha.flatten(1, 2) @ video["attend"]
                keys = groups.keys + frame_keys.view_as(groups.keys)
            activations = self.tanh(self.attend_state(hidden)[:, :, None] + keys)
            scores = (activations * self.attend_score.weight[0]).sum(-1)
        return (scores if groups is None else scores.where(groups.kept, -torch.inf)).softmax(-1)

    def encode_frames(self, videos: VideoBatch) -> Tensor:
        """The multimodal frame vectors v (videos, frames, width)."""
        pairs = zip(self.projections, self.inputs(videos), strict=True)
        return self.dropout(torch.cat([project(x) for project, x in pairs], -1))

    def _encode_video(self, videos: VideoBatch) -> dict[str, Tensor]:
        """Return the frames and their projections for the aligner and the semantic attention."""
        video = {"frames": self.encode_frames(videos)}
        if self.settings.aligner:
            video["align"] = self.align_frame(video["frames"])
        if self.settings.semantic_attention:
            video["attend"] = self.attend_frame(video["frames"])
        return video

    def align_phrases(self, phrases: Phrases, frames: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The semantic aligner: e_ij = u . tanh(W p_i + U v_j + b), within each video.

        frames: U v + b (videos, frames, hidden), optionally followed by a negative's frames.
        Returns e, and the phrases, alpha and keys of `SemanticGroups`, all as packed rows.
        """
        vectors, cells_per_video = phrases.vectors, phrases.keep_mask.numel() // len(frames)
        videos = phrases.packing.cell_indices // cells_per_video
        scores = self.align_score(self.align_phrase(vectors), frames, videos)
        keys = self.attend_phrase(vectors) if self.settings.semantic_attention else vectors[:, :0]
        return scores, [vectors, scores[:, : self.segments].softmax(1), keys]

    # Training

    def layout(self, tokens: Tensor, bucketed: bool) -> VmsgLayout:
        targets = tokens[:, 1:]
        is_token, steps = targets != PAD, torch.arange(targets.shape[1])
        # On a GPU, finished captions stay in the batch, so every step has the same shape.
        is_active = torch.ones_like(is_token) if bucketed else is_token
        members = build_prefix_mask(steps, len(steps)) & is_token[..., None]
        cells = torch.arange(members.numel()).view(members.shape).transpose(0, 1)
        return VmsgLayout(
            running=is_active.sum(0).tolist(),
            targets=targets.T[is_active.T],
            weights=is_token.T[is_active.T] / is_token.sum(),
            members=members,
            packing=Packing.from_mask(
                members, round_up_to_bucket(int(members.sum())) if bucketed else None
            ),
            by_step=cells[is_active.T[..., None] & (steps <= steps[:, None, None])],
        )

    def loss(self, batch: Batch) -> Tensor:
        """Equation 7: mean cross-entropy per token, plus mean contrastive loss per phrase."""
        layout, video = batch.layout, self._encode_video(batch.videos)
        words = self.embedding(batch.tokens[:, :-1])
        by_step: list[SemanticGroups | None] = [None] * len(layout.running)
        contrast: Tensor | float = 0.0
        if self.settings.aligner:
            phrases = self.phrases(words, layout.members, layout.packing)
            frames = video.pop("align")
            if batch.negatives is not None:
                negative_frames = self.align_frame(self.encode_frames(batch.negatives))
                frames = torch.cat([frames, negative_frames], 1)
            scores, parts = self.align_phrases(phrases, frames)
            by_step = [*_split_steps(phrases, parts, layout)]
            if batch.negatives is not None:
                mask = phrases.packing.pack(phrases.keep_mask) & phrases.packing.valid_mask
                contrast = compute_contrastive_loss(scores, self.segments, mask)
        hidden = cell = words.new_zeros(len(words), 1, self.settings.width)
        states = []
        for rows, word, groups in zip(layout.running, words.unbind(1), by_step, strict=True):
            video = {name: values[:rows] for name, values in video.items()}
            hidden, cell, _ = self(video, groups, word[:rows, None], hidden[:rows], cell[:rows])
            states.append(hidden[:, 0])
        outputs = self.dropout(torch.cat(states))
        loss = self.word_loss(outputs, self.output, layout.targets, layout.weights, batch.smoothing)
        return loss + self.settings.contrastive_weight * contrast

    # Search

    def encode(self, videos: VideoBatch) -> State:
        zeros = torch.zeros(len(videos), 1, self.settings.width, device=self.device)
        beams = {"hidden": zeros, "cell": zeros, "tokens": zeros[..., :0].long()}
        return State(self._encode_video(videos), beams)

    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        video, beams = state.videos, state.beams
        prefix = torch.cat([beams["tokens"], tokens[..., None]], -1)
        words, groups, attention_maps = self.embedding(prefix), None, {}
        if self.settings.aligner:
            length = prefix.shape[-1]
            last = torch.arange(length - 1, length, device=tokens.device)
            members = build_prefix_mask(last, length).expand(tokens.numel(), 1, length)
            packing = Packing.from_shape(members.shape, tokens.device)
            phrases = self.phrases(words.flatten(0, 1), members, packing)
            parts = map(phrases.packing.unpack, self.align_phrases(phrases, video["align"])[1])
            fields = (x[:, 0].unflatten(0, tokens.shape) for x in [phrases.keep_mask, *parts])
            groups = SemanticGroups(*fields)
        hidden, cell, beta = self(video, groups, words[:, :, -1], beams["hidden"], beams["cell"])
        if groups is not None:
            attention_maps = {"kept": groups.kept, "beta": beta, "alpha": groups.alpha}
            attention_maps["words"] = phrases.attention
        beams = {"hidden": hidden, "cell": cell, "tokens": prefix}
        return self.output(hidden), State(video, beams, attention_maps)

    def groups(self, state: State, caption_words: list[list[str]]) -> list[list[Group]] | None:
        if not (maps := state.shown):
            return None
        parts = [maps["kept"][..., None], maps["beta"][..., None], maps["alpha"], maps["words"]]
        table = torch.cat([part[:, 0].float() for part in parts], -1).cpu().numpy()
        kept = table[..., 0] > 0
        weights, attention = np.split(table[kept][:, 1:], [1 + self.segments], axis=1)
        # A phrase's text is the words with at least half of its maximum attention weight.
        is_salient = attention >= attention.max(1, keepdims=True) / 2
        groups: list[list[Group]] = [[] for _ in caption_words]
        rows = zip(is_salient.tolist(), weights.astype(float).round(3).tolist(), strict=True)
        for video, (word_mask, (beta, *alpha)) in zip(kept.nonzero()[0], rows, strict=True):
            phrase = " ".join(compress(caption_words[video], word_mask))
            groups[video].append(Group(phrase=phrase, weight=beta, frames=alpha))
        return groups

    def migrate_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return migrate_vmsg_weights(weights, self.settings.semantic_attention)


def _split_steps(phrases: Phrases, parts: list[Tensor], layout: VmsgLayout) -> list[SemanticGroups]:
    """Split the packed rows of all prefixes by step."""
    shapes = [(rows, 1, step + 1) for step, rows in enumerate(layout.running)]
    # A finished caption has no phrase, and a fully masked softmax gives NaN.
    kept = phrases.keep_mask | ~phrases.keep_mask.any(-1, keepdim=True)
    rows = phrases.packing.row_indices.flatten()[layout.by_step]
    cells = [kept.flatten()[layout.by_step], *(part.index_select(0, rows) for part in parts)]
    splits = [x.split([rows * positions for rows, _, positions in shapes]) for x in cells]
    return [
        SemanticGroups(*(split[step].unflatten(0, shape) for split in splits))
        for step, shape in enumerate(shapes)
    ]
