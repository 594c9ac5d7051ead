"""Decoding and teacher forcing on any transformers model, from the inputs that `generate` prepares.

`generate` knows each architecture's position ids, cache and vision tower. This module takes over
after it has prepared those, so that a prompt is encoded once for all of its hypotheses.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer

from capmill.runtime.errors import CapmillError

IGNORE_INDEX = -100  # the default of `F.cross_entropy`
_CACHE_GROWTH = 64  # tokens


@dataclass(frozen=True)
class EncodedPrompts:
    input_ids: Tensor  # (clips, tokens), left-padded
    model_kwargs: dict[str, Any]  # with the vision tower's output, if the model accepts that
    logits_processor: Any  # from the checkpoint's generation config, such as a repetition penalty

    @classmethod
    def from_inputs(cls, model: Any, inputs: Any, max_tokens: int, use_cache: bool) -> Self:
        def capture_inputs(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> "EncodedPrompts":
            return cls(input_ids, model_kwargs, logits_processor)

        return model.generate(
            **inputs.to(model.device, dtype=model.dtype),
            custom_generate=capture_inputs,
            do_sample=False,
            num_beams=1,
            max_new_tokens=max_tokens,
            use_cache=use_cache,
            cache_implementation=None,
        )


def replace_pixels(inputs: Any, prompts: Iterable[EncodedPrompts]) -> None:
    """Replace the pixels of a batch's `inputs` by the vision tower's output for each of its clips."""
    outputs = [prompt.model_kwargs["mm_encoder_outputs"] for prompt in prompts]
    for modality, merged in outputs[0].items():
        for name in {"pooler_output", "deepstack_features"} & merged.keys():
            merged[name] = _concatenate_features([output[modality][name] for output in outputs])
    for name in [name for name in inputs if name.startswith(("pixel_values", "image_patches"))]:
        del inputs[name]
    inputs["mm_encoder_outputs"] = outputs[0]


def _concatenate_features(parts: Sequence[Any]) -> Any:
    """Each part is a tensor, a sequence of tensors, or one such sequence per layer."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    if isinstance(parts[0][0], Tensor):
        return [tensor for part in parts for tensor in part]
    return [_concatenate_features(layer) for layer in zip(*parts, strict=True)]


class _BufferedLayer(DynamicLayer):
    """Appends in place. Its base class copies all keys and values, a quarter of a step's time."""

    keys: Tensor
    values: Tensor

    def __init__(self, source: DynamicLayer) -> None:
        self.__dict__.update(vars(source))
        self._buffers = [self.keys, self.values]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append one token. `reorder_cache` replaces `self.keys`, which detaches the buffers."""
        length, buffer = self.keys.shape[-2], self._buffers[0]
        if self.keys.data_ptr() != buffer.data_ptr() or length == buffer.shape[-2]:
            self._buffers = [F.pad(x, (0, 0, 0, _CACHE_GROWTH)) for x in (self.keys, self.values)]
        self.keys, self.values = (x[..., : length + 1, :] for x in self._buffers)
        self.keys[..., length:, :], self.values[..., length:, :] = keys, values
        return self.keys, self.values


class TransformersCache:
    """A `DecodingCache`. It holds only the last step's logits, and no row that has finished."""

    def __init__(self, model: Any, prompts: EncodedPrompts) -> None:
        self._model, self._kwargs = model, prompts.model_kwargs
        self._input_ids, self._process_logits = prompts.input_ids, prompts.logits_processor
        self.clips = list(range(len(self._input_ids)))
        inputs = model.prepare_inputs_for_generation(
            self._input_ids, is_first_iteration=True, **self._kwargs
        )
        self._kwargs.pop("mm_encoder_outputs", None)
        if (mask := self._kwargs.get("attention_mask")) is not None:
            # A repetition penalty must not see the padding, which depends on the batch.
            self._input_ids = self._input_ids.where(mask.bool(), self._input_ids[:, -1:])
        self._run_forward(inputs)
        layers = getattr(self._kwargs.get("cache"), "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                layers[index] = _BufferedLayer(layer)

    def append_tokens(self, rows: list[int], tokens: list[int]) -> None:
        if rows != list(range(len(self.clips))):
            self._select_rows(self._input_ids.new_tensor(rows))
            self.clips = [self.clips[row] for row in rows]
        column = self._input_ids.new_tensor(tokens)[:, None]
        self._input_ids = torch.cat([self._input_ids, column], 1)
        self._run_forward(
            self._model.prepare_inputs_for_generation(
                self._input_ids, next_sequence_length=1, **self._kwargs
            )
        )

    def _select_rows(self, rows: Tensor) -> None:
        for name, value in self._kwargs.items():
            if hasattr(value, "reorder_cache"):
                value.reorder_cache(rows)
            elif isinstance(value, Tensor) and value.ndim > 1:
                axis = int(name == "position_ids" and value.ndim == 3)  # multimodal RoPE
                if value.shape[axis] == len(self.clips):
                    self._kwargs[name] = value.index_select(axis, rows)
        self._input_ids = self._input_ids[rows]

    def _run_forward(self, inputs: dict[str, Any]) -> None:
        outputs = self._model(**inputs, return_dict=True)
        self._kwargs = self._model._update_model_kwargs_for_generation(outputs, self._kwargs)
        logits = outputs.logits[:, -1].to(self._input_ids.device, torch.float32)
        if not logits.amax(-1).isfinite().all():
            raise CapmillError(
                f"The model's logits are not finite in {self._model.dtype}. Set `dtype` to "
                "bfloat16 or float32."
            )
        self.logits: Tensor = self._process_logits(self._input_ids, logits)


@dataclass(frozen=True)
class MicroBatch:
    """Some captions of one clip, each in a row that starts with the clip's prompt."""

    inputs: dict[str, Any]  # keyword arguments of the model's forward pass
    targets: Tensor  # (captions, tokens), right-padded with IGNORE_INDEX

    @classmethod
    def from_prompt(
        cls, model: Any, prompt: EncodedPrompts, captions: Sequence[Sequence[int]]
    ) -> Self:
        input_ids, kwargs = model._expand_inputs_for_generation(
            len(captions), input_ids=prompt.input_ids, **copy.deepcopy(prompt.model_kwargs)
        )
        rows = [input_ids.new_tensor(caption) for caption in captions]
        targets = pad_sequence(rows, batch_first=True, padding_value=IGNORE_INDEX)
        # Causal attention hides the padding, so any text token serves.
        caption_ids = targets.where(targets != IGNORE_INDEX, targets[:, :1])[:, :-1]
        for _ in range(caption_ids.shape[1]):  # extends the masks, positions and token types
            kwargs = model._update_model_kwargs_for_generation({}, kwargs)
        if "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = targets.shape[1]
        input_ids = torch.cat([input_ids, caption_ids], 1)
        inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **kwargs)
        return cls(inputs, targets)
