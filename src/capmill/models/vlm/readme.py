"""The README.md of a fine-tuned model's folder: its model card, as the Hugging Face hub shows it."""

import textwrap

import yaml

from capmill.features.spec import FeatureSpec
from capmill.settings.vlm import LoraSettings

_TEXT = """\
---
{metadata}---

# A video captioner, fine-tuned with capmill

This folder holds a LoRA adapter of rank {rank} for the language model of {base}.
It was trained on {trained_on}. `model.json` records its settings and how its training went.

To caption a video with it:

    capmill caption THIS_FOLDER clip.mp4

PEFT loads it too, onto the model that transformers loads:

    model = PeftModel.from_pretrained(base_model, "THIS_FOLDER")

It expects {points} evenly spaced frames, {preparation}, and then this prompt:

{prompt}

It writes as its training captions do, and it can state things that are not in the video. The base
model's licence applies to it, and so may the terms of the captions that it learned from.
"""


def render_readme(source: FeatureSpec, settings: LoraSettings, clips: int, captions: int) -> str:
    assert source.weights
    hub, revision = source.weights.hub, source.weights.revision
    metadata = {"library_name": "peft", "pipeline_tag": "video-text-to-text", "tags": ["lora"]}
    return _TEXT.format(
        metadata=yaml.safe_dump(metadata | ({"base_model": hub} if hub else {})),
        rank=settings.rank,
        base=f"`{hub}`, at revision `{revision}`" if hub else "a model from a local folder",
        trained_on=f"{captions:,} captions of {clips:,} clips",
        points=source.points,
        preparation="passed as a video with their timestamps if the processor takes one"
        if source.kind == "pixels"
        else f"as the backbone `{source.backbone}` prepares them",
        prompt=textwrap.indent(settings.prompt, "    "),
    )
