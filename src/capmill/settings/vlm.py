"""Pretrained vision-language models: SmolVLM2, and any chat model that transformers supports."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints

from capmill.settings.base import ModelCost, NetworkSettings

PROMPT = "What is happening? Answer in one short sentence."
# The default without training. With it, SmolVLM2 also ends a sentence early (models/vlm/decoding.py).
SHORT_PROMPT = "What is happening in the video? Answer in one sentence of five words."
CONFIDENCE_SAMPLES = 16
MAX_TOKENS = 1024  # in a caption
UNTRAINED_TOKENS = 256
_MAX_TRANSCRIPT_LENGTH = 2000  # characters in a prompt
_TARGET_CAPTION_COUNT, _MAX_EPOCHS = 3000, 4
_LORA_TRAINING = {
    "batch_size": 2,  # clips, each with up to `captions_per_clip` captions
    "learning_rate": 2.5e-4,
    "clip_norm": 1,
    "validation_beam": 1,
}


class PromptSettings(NetworkSettings):
    pretrained = True

    prompt: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4000)
    ] = PROMPT
    max_tokens: Annotated[int, Field(ge=2, le=MAX_TOKENS)] | Literal["auto"] = "auto"

    def get_token_limit(self, auto: int = UNTRAINED_TOKENS) -> int:
        return auto if self.max_tokens == "auto" else self.max_tokens

    def format_prompt(self, transcript: str) -> str:
        if not transcript:
            return self.prompt
        return f'The speech in this video: "{transcript[:_MAX_TRANSCRIPT_LENGTH]}"\n{self.prompt}'


class LoraSettings(PromptSettings):
    self_critical_batch_size = 4
    sparse_keys: ClassVar[tuple[str, ...]] = ("max_repeat",)

    rank: int = Field(16, ge=1, le=256)
    alpha: PositiveFloat = 32  # LoRA's change to a layer is scaled by alpha / rank
    captions_per_clip: int = Field(10, ge=1, le=100)  # that share one pass over its frames
    warmup: float = Field(0.05, ge=0, lt=1)  # the share of training in which the rate rises
    max_repeat: PositiveInt | Literal["auto"] | None = "auto"  # in words

    def get_max_repeat(self, auto: int | None = None) -> int | None:
        return auto if self.max_repeat == "auto" else self.max_repeat

    def choose_epoch_count(self, captions: int) -> int:
        return min(math.ceil(_TARGET_CAPTION_COUNT / max(captions, 1)), _MAX_EPOCHS)


class VlmSettings(LoraSettings):
    family = "vlm"
    reads = ("tokens",)
    recipe = {
        "streams": ["frames"],
        "backbones": {"frames": {"backbone": "smolvlm-500m"}},
        "points": 4,
        "training": _LORA_TRAINING,
        "search": {"beam": 1},
    }

    def cost(self) -> ModelCost:
        return ModelCost(
            training_gflops=12 + 220 / self.captions_per_clip,
            search_gflops=10,
            memory_mb=4500,
            disk_mb=2.2 * self.rank,
        )


class TransformersSettings(LoraSettings):
    family = "chat"
    reads = ("pixels",)
    recipe = {
        "streams": ["frames"],
        "points": 4,
        "training": _LORA_TRAINING | {"epochs": 0},
        "search": {"beam": 1},
    }

    sparse_keys = (
        *("rank", "alpha", "captions_per_clip", "warmup", "max_repeat"),
        *("dtype", "micro_batch_size", "gradient_checkpointing"),
    )

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    micro_batch_size: int = Field(4, ge=1, le=100)  # captions per forward pass in training
    gradient_checkpointing: bool = True

    def cost(self) -> ModelCost:
        """For two billion parameters. Planning adds the memory of the actual weights."""
        return ModelCost(
            training_gflops=12_000, search_gflops=6000, memory_mb=5000, disk_mb=5 * self.rank
        )
