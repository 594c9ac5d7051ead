"""SmolVLM2 on stored visual tokens, either pretrained or fine-tuned with LoRA."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from capmill.features.bank import ClipFeatures
from capmill.models.card import ModelCard
from capmill.models.outputs import Generation, Word
from capmill.models.vlm import decoding
from capmill.models.vlm.adapter import LoraAdapter
from capmill.models.vlm.batches import CaptionTokens
from capmill.models.vlm.kv_cache import PrefixKVCache
from capmill.models.vlm.language import LanguageModel
from capmill.models.vlm.lora_model import LoraModel
from capmill.models.vlm.packing import (
    PackedBatch,
    compute_log_probabilities,
    pack_captions,
)
from capmill.models.vlm.stream import ModelStream
from capmill.models.vlm.tokenizer import ChatTokenizer
from capmill.runtime.device import get_batch_multiplier
from capmill.runtime.errors import CapmillError
from capmill.runtime.tensors import to_device
from capmill.settings.search import SearchSettings
from capmill.settings.vlm import SHORT_PROMPT, VlmSettings

_TARGET_MODULES = r"model\.text_model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"
_MAX_CACHED_TOKENS = 20_000  # in one KV cache; each takes 40 kB in the 500M model
_END_THRESHOLD = 0.01  # chosen on validation clips (docs/measurements.md)
_MAX_SAMPLE_TOKENS = 32  # for the confidence; one long sample would delay its whole batch
_SAMPLES_PER_ROW = 4  # for sizing a cache: samples share prefixes, and end far below the limit
# A batch uses one core. With short captions in int8, a larger one is no faster, and idles the rest.
_INT8_BATCH_SIZE = 4
_MAX_ROWS = 128  # hypotheses per decoding step; more are no faster on a CPU


class SmolVlm(LoraModel):
    Settings = VlmSettings
    replayable = is_thread_safe = True
    conversation: ChatTokenizer

    def __init__(
        self, settings: VlmSettings, stream: ModelStream, device: torch.device, precision: str
    ) -> None:
        super().__init__(settings, stream, device, precision)
        self.language = LanguageModel(stream.directory, device, precision)
        self.conversation = ChatTokenizer(stream.directory)
        self.end_tokens = (self.conversation.end,)
        factor = get_batch_multiplier(device)
        self.batch_size = 16 * factor
        self._max_cached_tokens, self._max_rows = _MAX_CACHED_TOKENS * factor, _MAX_ROWS * factor

    @classmethod
    def load(cls, card: ModelCard, directory: Path | None, device: torch.device) -> Self:
        model = super().load(card, directory, device)
        model.language.prepack_weights()
        if not card.training and model.settings.prompt == SHORT_PROMPT:
            conversation = model.conversation
            starts_word = np.zeros(model.language.config.vocab_size, bool)
            starts_word[conversation.list_word_starts()] = True
            final_tokens = to_device([conversation.end, conversation.full_stop], device)
            model.early_end = decoding.EarlyEnd(
                _END_THRESHOLD, final_tokens, to_device(starts_word, device)
            )
            if model.language.precision == "int8":
                model.batch_size = _INT8_BATCH_SIZE
        return model

    @torch.inference_mode()
    def generate(self, clips: Sequence[ClipFeatures], settings: SearchSettings) -> list[Generation]:
        """The search and the confidence's samples share one prefill."""
        if settings.uses_consensus or not (count := settings.confidence_samples):
            return super().generate(clips, settings)
        stop = self._build_stop_criterion()
        sample_stop = replace(stop, max_tokens=min(self.token_limit, _MAX_SAMPLE_TOKENS))
        uniforms, results = decoding.draw_uniforms(count, sample_stop.max_tokens), []
        for cache in self._prefill_caches(clips, max(settings.beam, count // _SAMPLES_PER_ROW)):
            # The copy shares the keys and values, and overwrites only those after the prompts.
            beams = decoding.run_beam_search(copy(cache), settings.beam, stop)
            samples = decoding.sample_hypotheses(cache, uniforms, settings.temperature, sample_stop)
            results += [
                Generation(self._decode_candidates(best), self._decode_candidates(sampled))
                for best, sampled in zip(beams, samples, strict=True)
            ]
        return results

    def _create_adapter(self) -> LoraAdapter:
        return LoraAdapter(self.language, _TARGET_MODULES, self.settings, self.stream.weights)

    def _get_row_limit(self) -> int:
        return min(self._max_cached_tokens // self.token_limit, self._max_rows)

    def loss(self, batch: PackedBatch) -> Tensor:
        return -(
            compute_log_probabilities(self.language, batch, self.smoothing) * batch.weights
        ).sum()

    def sample_with_gradients(
        self, clips: Sequence[ClipFeatures], count: int
    ) -> tuple[list[list[str]], Tensor]:
        stop = decoding.StopCriterion(self.end_tokens, self.token_limit)
        sampled: list[list[decoding.Hypothesis]] = []
        with torch.inference_mode():
            for cache in self._prefill_caches(clips, count):
                uniforms = torch.rand(count, self.token_limit).numpy()
                sampled += decoding.sample_hypotheses(cache, uniforms, 1.0, stop)
        answers = [[hypothesis.tokens for hypothesis in hypotheses] for hypotheses in sampled]
        values = compute_log_probabilities(self.language, self._pack_batch(clips, answers))
        lengths = [len(tokens) for captions in answers for tokens in captions]
        totals = torch.stack([part.sum() for part in values[: sum(lengths)].split(lengths)])
        texts = [list(map(self.conversation.decode_tokens, captions)) for captions in answers]
        return texts, totals.view(len(clips), count)

    @torch.inference_mode()
    def explain(self, clips: Sequence[ClipFeatures], captions: Sequence[str]) -> list[list[Word]]:
        explained = []
        for clip, answer in zip(clips, self.conversation.encode_captions(captions), strict=True):
            values = compute_log_probabilities(
                self.language, self._pack_batch([clip], [[answer]])
            ).tolist()
            spans, decode = (
                self.conversation.find_word_spans(answer),
                self.conversation.decode_tokens,
            )
            pairs = [(decode(answer[span]), math.exp(sum(values[span]))) for span in spans]
            explained.append([Word(word=word, probability=p) for word, p in pairs])
        return explained

    def _build_prompt(self, clips: Sequence[ClipFeatures]) -> tuple[list[int], np.ndarray]:
        """Return the prompt's tokens, and each clip's visual tokens (clips, tokens, width)."""
        config = self.language.config
        frames = np.stack([clip.streams[self.stream.name] for clip in clips])
        _, points, size = frames.shape
        (transcript,) = {clip.transcript for clip in clips}
        tokens = self.conversation.encode_prompt(
            self.settings.format_prompt(transcript), points, size // config.hidden_size
        )
        if len(tokens) + self.token_limit > config.max_position_embeddings:
            raise CapmillError(
                f"The prompt and {points} frames take {len(tokens):,} tokens, and a caption up to "
                f"{self.token_limit:,}, but the context size is {config.max_position_embeddings:,}. "
                "Use fewer `points`, or a shorter prompt."
            )
        return tokens, frames.reshape(len(clips), -1, config.hidden_size)

    def _pack_batch(self, clips: Sequence[ClipFeatures], answers: CaptionTokens) -> PackedBatch:
        prompt, visual = self._build_prompt(clips)
        return pack_captions(prompt, self.conversation.image, visual, answers, self.language.device)

    def _prefill_caches(
        self, clips: Sequence[ClipFeatures], rows_per_clip: int
    ) -> Iterator[PrefixKVCache]:
        """Yield one KV cache per group of clips, sized for `rows_per_clip` hypotheses each."""
        for _, group in groupby(clips, lambda clip: clip.transcript):
            yield from self._prefill_one_prompt(list(group), rows_per_clip)

    def _prefill_one_prompt(
        self, clips: Sequence[ClipFeatures], rows_per_clip: int
    ) -> Iterator[PrefixKVCache]:
        prompt, visual = self._build_prompt(clips)
        device = self.language.device
        tokens = to_device(prompt, device)
        image_rows = to_device(np.flatnonzero(np.equal(prompt, self.conversation.image)), device)
        max_clips = self._max_cached_tokens // (len(prompt) + rows_per_clip * self.token_limit)
        chunk_size = max(min(max_clips, self._max_rows // rows_per_clip), 1)
        for chunk in torch.from_numpy(visual).split(chunk_size):
            x = self.language.embed_tokens(tokens).repeat(len(chunk), 1, 1)
            x[:, image_rows] = to_device(chunk, device).to(x.dtype)
            yield PrefixKVCache(self.language, x)
