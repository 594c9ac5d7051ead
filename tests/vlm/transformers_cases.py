"""Inputs for the transformers backend's tests, and plain transformers as their reference."""

import numpy as np
import torch
from transformers import AutoProcessor

from capmill.features.bank import ClipFeatures
from capmill.features.spec import FeatureSpec, Weights
from capmill.models.card import ModelCard
from capmill.models.vlm.transformers import TransformersVlm
from capmill.settings.vlm import PROMPT

CPU = torch.device("cpu")


def make_clip(seed, height, width, duration, frame_count=2):
    """Each frame has 2 x 2 random colours."""
    colours = np.random.default_rng(seed).integers(0, 256, (frame_count, 2, 2, 3), np.uint8)
    frames = colours.repeat(height // 2, 1).repeat(width // 2, 2)
    times = tuple((index + 0.5) * duration / frame_count for index in range(frame_count))
    return ClipFeatures({"frames": frames}, times={"frames": times})


# Their shapes and durations differ, so that a batch needs padding.
CLIPS = [
    make_clip(0, 56, 84, 4),
    make_clip(1, 112, 56, 300),
    make_clip(2, 56, 56, 4),
    make_clip(3, 56, 84, 4),
]


def make_streams(directory, frame_count=2):
    weights = Weights(backbone="pixels", path=str(directory))
    return {"frames": FeatureSpec(weights=weights, points=frame_count, kind="pixels")}


def load_model(directory, frame_count=2, **network):
    streams = make_streams(directory, frame_count)
    card = ModelCard(model="chat", network={"max_tokens": 8} | network, streams=streams)
    return TransformersVlm.load(card, None, CPU)


def build_plain_inputs(directory, clip):
    """The clip as a video at 4 frames a second, or as images for Gemma 3."""
    processor, frames = AutoProcessor.from_pretrained(directory), clip.streams["frames"]
    if hasattr(processor, "video_processor"):
        indices = [round(4 * time) for time in clip.times["frames"]]
        total = 2 * indices[0] * len(indices)
        metadata = {"fps": 4, "frames_indices": indices, "total_num_frames": total}
        options = {
            "do_sample_frames": False,
            "video_metadata": [metadata | {"duration": total / 4}],
        }
        if type(processor).__name__ == "InternVLProcessor":
            options["size"] = {"height": 32, "width": 32}
        content = [{"type": "video", "video": frames}]
    else:
        content, options = [{"type": "image", "image": frame} for frame in frames], {}
        options["do_pan_and_scan"] = False
    return processor.tokenizer, processor.apply_chat_template(
        [{"role": "user", "content": [*content, {"type": "text", "text": PROMPT}]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
        enable_thinking=False,
    )
