"""X-CLIP: one vector per frame, with cross-frame attention over groups of 8 frames."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import XCLIPModel

from capmill.features.backbone import Network
from capmill.features.backbones.hub_model import load_pretrained, read_normalisation
from capmill.features.backbones.vit import apply_encoder_layer
from capmill.runtime.errors import CapmillError
from capmill.video.views import View

FRAMES = 8
_QUICK_GELU_SCALE = 1.702


class XClip(Network):
    view = View(resize=224, crop=224)
    packable = True
    int8_layers = r"vision_model\.encoder\.layers\.\d+\.(self_attn|mlp)\..+"
    network: Any

    def build(self, weights: Path) -> nn.Module:
        self.directory, self.lock = weights, threading.Lock()
        self.labels: Tensor | None = None
        self.mean, self.deviation = read_normalisation(weights)
        network = load_pretrained(XCLIPModel, weights)
        _convert_to_silu(network.vision_model)
        return network

    def move_to_device(self, network: nn.Module) -> None:
        # The text tower runs once at most, so casting its weights ahead would save nothing.
        network.to(self.device)
        for name, child in network.named_children():
            if name != "text_model":
                super().move_to_device(child)

    def run(self, videos: Tensor, classify: bool) -> tuple[Tensor, Tensor | None]:
        count, points = videos.shape[:2]
        if points % FRAMES:
            raise CapmillError(f"xclip needs a multiple of {FRAMES} points, not {points}.")
        pass_count, model = points // FRAMES, self.network
        tower, features, scores = model.vision_model, [], []
        *layers, last = tower.encoder.layers
        for first in range(pass_count):  # each pass spreads its 8 frames over the whole video
            pixels = self.normalise_pixels(videos[:, first::pass_count].flatten(0, 1))
            x = tower.pre_layernorm(tower.embeddings(pixels))
            for layer in layers:
                x = _apply_block(layer, x, slice(x.shape[1]))
            # A frame's vector is its CLS token. Only classification needs the patch outputs.
            frames = tower.post_layernorm(_apply_block(last, x, slice(1))[:, 0])
            video = model.mit(model.visual_projection(frames).unflatten(0, (count, FRAMES)))
            features.append(video.last_hidden_state)
            if classify:
                patches = _apply_block(last, x, slice(1, x.shape[1])).unflatten(0, (count, FRAMES))
                scores.append(self._compute_class_scores(patches, video.pooler_output))
        vectors = torch.stack(features, 2).flatten(0, 2)
        if not classify:
            return vectors, None
        return vectors, torch.stack(scores).mean(0)[:, None].expand(-1, points, -1).flatten(0, 1)

    def _compute_class_scores(self, patches: Tensor, videos: Tensor) -> Tensor:
        """Return each video's cosine similarity to the video-prompted Kinetics-400 labels."""
        model, labels = self.network, self._get_label_embeddings().expand(len(videos), -1, -1)
        patches = model.prompts_visual_layernorm(patches) @ model.prompts_visual_projection
        labels = labels + model.prompts_generator(labels, patches.mean(1))
        return F.cosine_similarity(labels.float(), videos[:, None].float(), -1)

    def _get_label_embeddings(self) -> Tensor:
        with self.lock:
            if self.labels is None:
                from torchvision.models.video import R3D_18_Weights
                from transformers import AutoTokenizer

                names = R3D_18_Weights.KINETICS400_V1.meta["categories"]
                tokenizer = AutoTokenizer.from_pretrained(self.directory)
                tokens = tokenizer(names, padding=True, return_tensors="pt").to(self.device)
                text = self.network.text_model(tokens.input_ids, tokens.attention_mask)
                self.labels = self.network.text_projection(text.pooler_output)[None].float()
            return self.labels


def _apply_block(layer: Any, x: Tensor, output_tokens: slice) -> Tensor:
    """Return the layer's output for the `output_tokens` of x (frames, tokens, width).

    Each frame's tokens attend to each other and to a message token from cross-frame attention.
    """
    messages = layer.message_fc(x[:, 0]).unflatten(0, (-1, FRAMES))
    messages = messages + layer.message_attn(layer.message_ln(messages))[0]
    context = layer.layer_norm1(torch.cat([x, messages.view(len(x), 1, -1)], 1))
    return apply_encoder_layer(layer, x[:, output_tokens], context[:, output_tokens], context)


def _convert_to_silu(tower: Any) -> None:
    """x * sigmoid(a * x) equals silu(a * x) / a, so fold `a` into the weights."""
    if tower.config.hidden_act == "quick_gelu":
        tower.config.hidden_act = "silu"
        for mlp in (layer.mlp for layer in tower.encoder.layers):
            mlp.activation_fn = nn.SiLU()
            mlp.fc1.weight *= _QUICK_GELU_SCALE
            mlp.fc1.bias *= _QUICK_GELU_SCALE
            mlp.fc2.weight /= _QUICK_GELU_SCALE
