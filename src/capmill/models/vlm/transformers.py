"""Any chat-style vision-language model that transformers supports, pretrained or fine-tuned."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from capmill.features.bank import ClipFeatures
from capmill.models.base import TrainingTask
from capmill.models.card import ModelCard
from capmill.models.outputs import Candidate, Generation
from capmill.models.vlm.adapter import LoraAdapter
from capmill.models.vlm.batches import CaptionTokens
from capmill.models.vlm.loading import (
    MEMORY_HINT,
    is_out_of_memory,
    load_checkpoint,
    prepack_weights,
)
from capmill.models.vlm.lora_model import LoraModel
from capmill.models.vlm.model_inputs import (
    EncodedPrompts,
    MicroBatch,
    TransformersCache,
    replace_pixels,
)
from capmill.models.vlm.processor import ChatProcessor
from capmill.models.vlm.stream import ModelStream
from capmill.runtime.device import get_batch_multiplier, use_thread_count
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.search import SearchSettings
from capmill.settings.vlm import TransformersSettings

Result = TypeVar("Result")
CaptionGroups = list[tuple[ClipFeatures, Sequence[Sequence[int]]]]

_FRAMES_PER_BATCH = 32  # on a CPU, or on a GPU with less than 20 GB
_ROWS_PER_CLIP = 8  # hypotheses per decoding step, for each clip of a full batch
_EMPTY_REPLY = "has no caption, because the model's reply was empty or only reasoning"


class TransformersVlm(LoraModel):
    Settings = TransformersSettings
    conversation: ChatProcessor

    def __init__(
        self,
        settings: TransformersSettings,
        stream: ModelStream,
        device: torch.device,
        precision: str,
    ) -> None:
        super().__init__(settings, stream, device, precision)
        processor, self.model = load_checkpoint(stream, device, settings.dtype, precision)
        self.conversation = ChatProcessor(processor, settings.prompt, stream.source.points)
        eos_tokens = np.ravel(self.model.generation_config.eos_token_id or []).tolist()
        self.end_tokens = tuple({self.conversation.end_token, *eos_tokens})
        frame_limit = _FRAMES_PER_BATCH * max(get_batch_multiplier(device) // 4, 1)
        self.batch_size = max(frame_limit // max(stream.source.points, 4), 1)
        self._limits = {
            "clips": self.batch_size,
            "hypotheses": _ROWS_PER_CLIP * self.batch_size,
            "captions": settings.micro_batch_size,
        }
        takes_features = "mm_encoder_outputs" in inspect.signature(self.model.forward).parameters
        self._encodes_clips_separately = takes_features and device.type == "cpu"
        self._thread_count = torch.get_num_threads()

    @classmethod
    def load(cls, card: ModelCard, directory: Path | None, device: torch.device) -> Self:
        model = super().load(card, directory, device)
        prepack_weights(model.model)
        return model

    @classmethod
    def create(cls, task: TrainingTask) -> Self:
        if task.network.dtype == "float16":
            raise CapmillError(
                "Gradients underflow in float16. To fine-tune, set `network.dtype` to auto, "
                "bfloat16 or float32."
            )
        if isinstance(task.starting_model, TransformersVlm):
            task.starting_model._release_base_weights()
        model = super().create(task)
        if task.network.gradient_checkpointing:
            model.model.activation_checkpointing_enable({"use_reentrant": False})
        return model

    def train(self, mode: bool = True) -> Self:
        """The frozen vision tower stays in eval mode."""
        super().train(False)
        self.training = mode
        self.model.get_decoder().train(mode)
        return self

    def generate(self, clips: Sequence[ClipFeatures], settings: SearchSettings) -> list[Generation]:
        return [
            replace(generation, beams=beams, samples=[c for c in generation.samples if c.text])
            if (beams := [candidate for candidate in generation.beams if candidate.text])
            else Generation(error=_EMPTY_REPLY)
            for generation in super().generate(clips, settings)
        ]

    def search(self, clips: Sequence[ClipFeatures], beam: int) -> list[list[Candidate]]:
        return self._run_within_memory(partial(super().search, clips, beam), "clips")

    def sample(
        self, clips: Sequence[ClipFeatures], count: int, temperature: float
    ) -> list[list[Candidate]]:
        draw_samples = partial(super().sample, clips, count, temperature)
        return self._run_within_memory(draw_samples, "clips", "hypotheses")

    def compute_logits(self, batch: MicroBatch) -> Tensor:
        """Return float32 logits (captions, tokens, vocabulary), aligned with `batch.targets`."""
        with torch.autocast(self.model.device.type, enabled=False):  # the weights are already cast
            logits = self.model(**batch.inputs).logits
        return logits[:, -batch.targets.shape[1] :].to(batch.targets.device, torch.float32)

    def loss(self, batch: MicroBatch) -> Tensor:
        logits, targets = self.compute_logits(batch).flatten(0, 1), batch.targets.flatten()
        return F.cross_entropy(logits, targets, label_smoothing=self.smoothing)

    def accumulate_gradients(
        self, batch: CaptionGroups, compute_loss: Callable[[Any], Tensor]
    ) -> Tensor:
        """Weight each micro-batch's loss by its share of the step's target tokens."""
        token_count = sum(len(caption) for _, captions in batch for caption in captions)

        def run_step() -> Tensor:
            self.zero_grad()  # discards the gradients of an attempt that ran out of memory
            losses, size = [], self._limits["captions"]
            for clip, captions in batch:
                prompt = self._encode_prompts([clip], use_cache=False)
                for chunk in (captions[i : i + size] for i in range(0, len(captions), size)):
                    loss = compute_loss(MicroBatch.from_prompt(self.model, prompt, chunk))
                    (loss := loss * sum(map(len, chunk)) / token_count).backward()
                    losses.append(loss.detach())
            return torch.stack(losses).sum()

        return self._run_within_memory(run_step, "captions")

    def _run_within_memory(self, function: Callable[[], Result], *limit_names: str) -> Result:
        """Halve the named limits after each out-of-memory error. They stay halved."""
        while True:
            try:
                # The pipeline gives each batch one thread, but this model runs one batch at a time.
                with use_thread_count(self._thread_count):
                    return function()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, the traceback has released its tensors.
            if all(self._limits[name] == 1 for name in limit_names):
                raise CapmillError(
                    f"Out of memory on {self.model.device} with a batch of one clip of "
                    f"{self.stream.source.points} frames. Try fewer frames. {MEMORY_HINT}"
                )
            self._limits |= {name: max(self._limits[name] // 2, 1) for name in limit_names}
            limits = " and ".join(f"{self._limits[name]} {name}" for name in limit_names)
            log.warning(f"Out of memory. Retrying with a batch of at most {limits}.")
            torch.cuda.empty_cache()

    def _release_base_weights(self) -> None:
        """Keep only the adapter, so that two copies of the checkpoint are never in memory."""
        for name, _ in list(self.model.named_parameters(remove_duplicate=False)):
            if "lora_" not in name:
                module_name, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(module_name), attribute, None)
        torch.cuda.empty_cache()

    def _create_adapter(self) -> LoraAdapter:
        """Target each linear layer, quantised or not, in the language model's blocks."""
        decoder_modules = set(self.model.get_decoder().modules())
        patterns = {
            re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name))
            for name, module in self.model.named_modules()
            if module in decoder_modules and hasattr(module, "in_features")
        }
        pattern = "|".join(sorted(pattern for pattern in patterns if r"\d+" in pattern))
        return LoraAdapter(self.model, pattern, self.settings, self.stream.weights)

    def _pack_batch(self, clips: Sequence[ClipFeatures], answers: CaptionTokens) -> CaptionGroups:
        return list(zip(clips, answers, strict=True))

    def _get_row_limit(self) -> int:
        return self._limits["hypotheses"]

    def _prefill_caches(
        self, clips: Sequence[ClipFeatures], rows_per_clip: int
    ) -> Iterator[TransformersCache]:
        size = max(min(self._limits["clips"], self._get_row_limit() // rows_per_clip), 1)
        for start in range(0, len(clips), size):
            yield TransformersCache(self.model, self._encode_prompts(clips[start : start + size]))

    def _encode_prompts(
        self, clips: Sequence[ClipFeatures], use_cache: bool = True
    ) -> EncodedPrompts:
        name, config = self.stream.name, self.model.config.get_text_config()
        inputs = self.conversation.encode_clips(
            [clip.streams[name] for clip in clips],
            [clip.times[name] for clip in clips],
            [self.settings.format_prompt(clip.transcript) for clip in clips],
        )
        length = inputs["input_ids"].shape[1]
        if length + self.token_limit > (
            limit := getattr(config, "max_position_embeddings", np.inf)
        ):
            raise CapmillError(
                f"The prompt and {self.stream.source.points} frames take {length:,} tokens, and a "
                f"caption up to {self.token_limit:,}, but the context size is {limit:,}. Use fewer "
                "frames, or a shorter prompt."
            )
        # On a CPU, a batched vision tower spends its time on page faults for its activations.
        if len(clips) > 1 and self._encodes_clips_separately:
            replace_pixels(inputs, (self._encode_prompts([clip], False) for clip in clips))
        return EncodedPrompts.from_inputs(self.model, inputs, self.token_limit, use_cache)
