"""Rerankers for the top candidates of consensus decoding.

CIDEr counts n-grams, so a consensus may prefer "a man is driving a song" to any real sentence.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional as F

from capmill.features.bank import ClipFeatures
from capmill.features.spec import FeatureSpec, Weights
from capmill.features.text_vectors import load_text_encoder
from capmill.features.weights import locate_weights
from capmill.settings.registry import get_backbone_entry


class FrameMatchReranker:
    """Scores how well captions match a clip's frames, with an image-text model."""

    def __init__(self, streams: Mapping[str, FeatureSpec], device: torch.device) -> None:
        """Load the text tower of the first stream whose backbone has one."""
        self.stream, spec = next(
            (name, spec)
            for name, spec in streams.items()
            if spec.weights and get_backbone_entry(spec.backbone).matches_text
        )
        self.text = load_text_encoder(spec, device)

    def __call__(self, clip: ClipFeatures, captions: list[str]) -> np.ndarray:
        """Return each caption's cosine similarity to the mean direction of the frames."""
        frames = F.normalize(torch.tensor(clip.streams[self.stream]).float()).mean(0, keepdim=True)
        return F.cosine_similarity(self.text(captions).float().cpu(), frames).numpy()


class FluencyReranker:
    """Scores the fluency of captions with a language model."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        from transformers import AutoTokenizer, GPT2LMHeadModel  # slow to import

        from capmill.features.backbones.hub_model import load_pretrained

        directory = locate_weights(weights)
        assert directory is not None
        # Always float32: GPT-2's logits are near -100, where bfloat16 rounds to a half.
        self.network = load_pretrained(GPT2LMHeadModel, directory).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def __call__(self, clip: ClipFeatures, captions: list[str]) -> np.ndarray:
        """Return each caption's mean log-probability per token; a sum would favour short ones."""
        bos = self.tokenizer.bos_token
        sentences = [f"{bos}{text.capitalize().rstrip('.')}." for text in captions]
        batch = self.tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
        tokens, mask = batch.to(self.network.device).input_ids, batch.attention_mask[:, 1:]
        logits = self.network(tokens[:, :-1], use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return (-(losses.view_as(mask) * mask).sum(1) / mask.sum(1)).cpu().numpy()
