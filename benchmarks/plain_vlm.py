"""SmolVLM2 as one would write it with transformers, PEFT and Trainer, at capmill's frame size."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from capmill.features.backbones.smolvlm import resize_position_embeddings
from capmill.settings.vlm import PROMPT, VlmSettings

SIDE = 384
_CAPTIONS_A_PASS = 5  # on a CPU; a step's twenty at once would take over 10 GB


class PlainVlm:
    def __init__(
        self, directory: Path, device: torch.device, precision: str, prompt: str = PROMPT
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.directory = directory
        self.settings, size = VlmSettings(prompt=prompt), {"longest_edge": SIDE}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            directory, dtype=getattr(torch, precision), use_kernels=False
        ).to(device)
        embeddings = self.model.model.vision_model.embeddings
        side = embeddings.num_patches_per_side = SIDE // embeddings.patch_size
        table = embeddings.position_embedding.weight
        table.data = resize_position_embeddings(table.data, side)
        self.processor = transformers.AutoProcessor.from_pretrained(
            directory, do_image_splitting=False, size=size, max_image_size=size
        )
        self.processor.image_seq_len = (side // self.model.config.scale_factor) ** 2

    def save_checkpoint(self, directory: Path) -> None:
        """At this frame size, with the configuration files that transformers 4 reads."""
        self.model.save_pretrained(directory)
        updates = {
            "preprocessor_config.json": {
                "do_image_splitting": False,
                **{key: {"longest_edge": SIDE} for key in ["size", "max_image_size"]},
            },
            "processor_config.json": {"image_seq_len": self.processor.image_seq_len},
        }
        for path in self.directory.glob("*.json"):
            values = json.loads(path.read_bytes()) | updates.get(path.name, {})
            if path.name == "config.json":
                values["vision_config"]["image_size"] = SIDE
            (directory / path.name).write_text(json.dumps(values))

    def question(self, frames: np.ndarray) -> Any:
        content = [{"type": "image", "image": Image.fromarray(frame)} for frame in frames]
        return self.processor.apply_chat_template(
            [
                {
                    "role": "user",
                    "content": [*content, {"type": "text", "text": self.settings.prompt}],
                }
            ],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def caption(self, frames: np.ndarray) -> str:
        return self.caption_batch([self.question(frames)], self.settings.get_token_limit())[0]

    def caption_batch(self, questions: Sequence[Any], max_tokens: int) -> list[str]:
        inputs = transformers.BatchFeature(
            {key: torch.cat([question[key] for question in questions]) for key in questions[0]}
        ).to(self.model.device, dtype=self.model.dtype)
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, use_cache=True)
        answers = output[:, inputs.input_ids.shape[1] :]
        return [a.strip() for a in self.processor.batch_decode(answers, skip_special_tokens=True)]


class PlainTuner:
    """It is given the visual tokens, so the vision tower never runs."""

    def __init__(self, plain: PlainVlm, points: int, batch_size: int, scratch: Path) -> None:
        self.tokenizer, settings = plain.processor.tokenizer, plain.settings
        self.question = plain.question(np.zeros((points, SIDE, SIDE, 3), np.uint8)).input_ids[0]
        layers = r".*text_model.*_proj"
        lora = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=layers)
        pass_size = _CAPTIONS_A_PASS if plain.model.device.type == "cpu" else batch_size
        arguments = transformers.TrainingArguments(
            str(scratch / "trainer"),
            num_train_epochs=1,
            per_device_train_batch_size=pass_size,
            gradient_accumulation_steps=batch_size // pass_size,
            bf16=plain.model.dtype == torch.bfloat16,
            use_cpu=plain.model.device.type == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        self.trainer = transformers.Trainer(
            get_peft_model(plain.model, lora), arguments, data_collator=self._collate
        )
        self.trainer.remove_callback(transformers.PrinterCallback)

    def train(self, examples: Sequence[tuple[np.ndarray, str]]) -> None:
        """On these pairs of visual tokens and a caption."""
        self.trainer.train_dataset = examples
        self.trainer.train()

    def _collate(self, examples: Sequence[tuple[np.ndarray, str]]) -> dict[str, torch.Tensor]:
        answers = self.tokenizer([f" {caption}<end_of_utterance>" for _, caption in examples])
        rows = [torch.cat([self.question, torch.tensor(answer)]) for answer in answers.input_ids]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        mask, tokens = labels >= 0, labels.clamp(min=0)
        labels[:, : len(self.question)] = -100
        visual = torch.from_numpy(np.concatenate([frames for frames, _ in examples]))
        width = self.trainer.model.config.text_config.hidden_size
        return {
            "input_ids": tokens,
            "attention_mask": mask,
            "labels": labels,
            "image_hidden_states": visual.unflatten(1, (-1, width)),
        }
