"""The base class of vision-language models that run locally, pretrained or with a LoRA adapter."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from capmill.features.bank import ClipFeatures
from capmill.models.base import Batches, TrainableModel, TrainingTask
from capmill.models.card import ModelCard
from capmill.models.outputs import Candidate
from capmill.models.vlm import decoding
from capmill.models.vlm.adapter import LoraAdapter
from capmill.models.vlm.batches import CaptionTokens, GroupBatches
from capmill.models.vlm.readme import render_readme
from capmill.models.vlm.repetition import RepeatLimit, choose_max_repeat
from capmill.models.vlm.sentences import (
    format_sentence,
    remove_repeated_sentences,
    remove_trailing_fragment,
)
from capmill.models.vlm.stream import ModelStream
from capmill.runtime.errors import CapmillError
from capmill.settings.training import TrainingSettings
from capmill.settings.vlm import MAX_TOKENS
from capmill.storage.files import Json


class CaptionTokenizer(Protocol):
    def encode_captions(self, captions: Sequence[str]) -> list[list[int]]: ...

    def decode_tokens(self, tokens: Sequence[int]) -> str: ...

    def starts_word(self, token: int) -> bool: ...


class LoraModel(TrainableModel):
    conversation: CaptionTokenizer
    end_tokens: tuple[int, ...]

    def __init__(
        self, settings: Any, stream: ModelStream, device: torch.device, precision: str
    ) -> None:
        super().__init__()
        self.settings, self.stream = settings, stream
        self.adapter: LoraAdapter | None = None
        self.token_limit: int = settings.get_token_limit()
        self.max_repeat: int | None = settings.get_max_repeat()
        self.smoothing = 0.0
        self.early_end: decoding.EarlyEnd | None = None
        self.training_counts = (0, 0)  # clips and captions

    @abstractmethod
    def _create_adapter(self) -> LoraAdapter: ...

    @abstractmethod
    def _pack_batch(self, clips: Sequence[ClipFeatures], answers: CaptionTokens) -> Any: ...

    @abstractmethod
    def _get_row_limit(self) -> int:
        """Return the maximum number of hypotheses per decoding step."""

    @abstractmethod
    def _prefill_caches(
        self, clips: Sequence[ClipFeatures], rows_per_clip: int
    ) -> Iterator[decoding.DecodingCache]:
        """Yield one KV cache per group of clips, sized for `rows_per_clip` hypotheses each."""

    @classmethod
    def load(cls, card: ModelCard, directory: Path | None, device: torch.device) -> Self:
        settings = cls.Settings.parse(card.network, "network")
        stream = ModelStream(card.locate_streams(directory) if directory else card.streams)
        model = cls(settings, stream, device, stream.select_precision(device))
        if card.training:
            assert directory
            with torch.random.fork_rng([]):
                model.adapter = model._create_adapter()
            model.adapter.load(directory)
            trained_limit = min(card.state["token_limit"], MAX_TOKENS)
            model.token_limit = model.settings.get_token_limit(trained_limit)
            model.max_repeat = model.settings.get_max_repeat(card.state.get("max_repeat"))
            model.training_counts = (card.state["clips"], card.state["captions"])
        return model.eval()

    @classmethod
    def create(cls, task: TrainingTask) -> Self:
        model = cls(task.network, ModelStream(task.streams), task.device, task.precision)
        model.adapter = model._create_adapter()
        model.smoothing = task.training.label_smoothing
        lengths = np.array([len(answer) for clip in model._encode_targets(task) for answer in clip])
        model.training_counts = (len(task.captions), len(lengths))
        model.token_limit = task.network.get_token_limit(min(int(lengths.max() * 1.5), MAX_TOKENS))
        captions = [text for texts in task.captions for text in texts]
        model.max_repeat = task.network.get_max_repeat(choose_max_repeat(captions))
        if truncated_count := int((lengths > model.token_limit).sum()):
            model.notes = [
                f"{truncated_count:,} of {len(lengths):,} training captions are longer than "
                f"{model.token_limit:,} tokens and were truncated."
            ]
        if task.starting_model is not None:
            model._copy_adapter(task.starting_model)
        return model

    def _copy_adapter(self, source: TrainableModel) -> None:
        if not isinstance(source, LoraModel) or _get_signature(source) != _get_signature(self):
            raise CapmillError(
                f"`training.start_from` must name a `{self.settings.family}` model with the same "
                "pretrained weights, `network.rank` and `network.alpha` as this one."
            )
        if self.adapter and source.adapter:
            self.adapter.assign_weights(
                source.adapter.get_weights(), "The model of `training.start_from`"
            )

    def _encode_targets(self, task: TrainingTask) -> list[list[list[int]]]:
        return [self.conversation.encode_captions(captions) for captions in task.captions]

    def batches(self, task: TrainingTask) -> Batches:
        targets = [[x[: self.token_limit] for x in clip] for clip in self._encode_targets(task)]
        return GroupBatches(task, targets, self._pack_batch)

    def optimizer(self, settings: TrainingSettings) -> torch.optim.Optimizer:
        trainable = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.AdamW(
            trainable, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    def learning_rate(self, settings: TrainingSettings, epoch: float, epochs: int) -> float:
        """Linear warmup from a tenth of the peak rate, then linear decay."""
        progress, warmup = epoch / epochs, self.settings.warmup
        if progress < warmup:
            return settings.learning_rate * (0.1 + 0.9 * progress / warmup)
        min_rate = min(settings.least_learning_rate, settings.learning_rate)
        return max(settings.learning_rate * (1 - progress) / (1 - warmup), min_rate)

    def learned_state(self) -> dict[str, Tensor]:
        return self.adapter.get_weights() if self.adapter else {}

    def save(self, directory: Path) -> Json:
        if not self.adapter:
            return {}
        self.adapter.save(directory)
        clips, captions = self.training_counts
        text = render_readme(self.stream.source, self.settings, clips, captions)
        (directory / "README.md").write_text(text, encoding="utf-8")
        state = {"token_limit": self.token_limit, "clips": clips, "captions": captions}
        return state | ({"max_repeat": self.max_repeat} if self.max_repeat else {})

    def _build_stop_criterion(self) -> decoding.StopCriterion:
        starts_word = self.conversation.starts_word
        limit = RepeatLimit(self.max_repeat, starts_word) if self.max_repeat else None
        return decoding.StopCriterion(self.end_tokens, self.token_limit, self.early_end, limit)

    @torch.inference_mode()
    def search(self, clips: Sequence[ClipFeatures], beam: int) -> list[list[Candidate]]:
        stop = self._build_stop_criterion()
        return [
            self._decode_candidates(hypotheses)
            for cache in self._prefill_caches(clips, beam)
            for hypotheses in decoding.run_beam_search(cache, beam, stop)
        ]

    @torch.inference_mode()
    def sample(
        self, clips: Sequence[ClipFeatures], count: int, temperature: float
    ) -> list[list[Candidate]]:
        stop = self._build_stop_criterion()
        uniforms = decoding.draw_uniforms(count, self.token_limit)
        results: list[list[Candidate]] = [[] for _ in clips]
        size = self._get_row_limit()
        for chunk in (uniforms[start : start + size] for start in range(0, count, size)):
            caches = self._prefill_caches(clips, len(chunk))
            sampled = (
                h for c in caches for h in decoding.sample_hypotheses(c, chunk, temperature, stop)
            )
            for candidates, hypotheses in zip(results, sampled, strict=True):
                candidates += self._decode_candidates(hypotheses)
        return results

    def _decode_candidates(self, hypotheses: Sequence[decoding.Hypothesis]) -> list[Candidate]:
        candidates = []
        for hypothesis in hypotheses:
            is_complete = hypothesis.tokens[-1] in self.end_tokens
            text = self.conversation.decode_tokens(hypothesis.tokens[: -1 if is_complete else None])
            text = text if is_complete else remove_trailing_fragment(text)
            text = remove_repeated_sentences(text)
            text = text if self.adapter else format_sentence(text)
            candidates.append(Candidate(text, hypothesis.log_probability))
        return candidates


def _get_signature(model: LoraModel) -> tuple[object, ...]:
    """Return the values that must match for an adapter to transfer between two models."""
    weights, settings = model.stream.weights, model.settings
    return weights.hub, weights.revision, weights.sha256, settings.rank, settings.alpha
