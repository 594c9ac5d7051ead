"""SmolVLM's configuration, and its layers under the published checkpoint's names.

The forward passes are in vit.py and models/vlm/language.py. Importing transformers' own classes to
hold the weights would take longer than captioning a clip.
"""

from pathlib import Path
from typing import Literal

import torch
from pydantic import AliasChoices, AliasPath, Field, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.storage.records import FrozenModel


class VisionConfig(FrozenModel):
    """The defaults, here and below, are those of transformers."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class TextConfig(FrozenModel):
    vocab_size: int
    hidden_size: int
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = Field(default_factory=lambda values: values["num_attention_heads"])
    head_dim: int = Field(
        default_factory=lambda values: values["hidden_size"] // values["num_attention_heads"]
    )
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = Field(
        10_000,
        validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta"),
    )
    # Other values of these would need other layers.
    rope_type: Literal["default"] = Field(
        "default", validation_alias=AliasPath("rope_parameters", "rope_type")
    )
    rope_scaling: None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False


class SmolVlmConfig(FrozenModel):
    model_type: Literal["smolvlm"]
    vision_config: VisionConfig
    text_config: TextConfig
    scale_factor: int = 2


def read_config(directory: Path) -> SmolVlmConfig:
    try:
        return SmolVlmConfig.model_validate_json((directory / "config.json").read_bytes())
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) or "its content"
        raise CapmillError(f"{directory}/config.json: `{key}` is not that of SmolVLM2.") from None


def load_module_weights(
    module: nn.Module, directory: Path, prefix: str, dtype: torch.dtype
) -> None:
    """Load only the tensors under `prefix` that `module`, built on the meta device, requires."""
    expected, tensors = {prefix + name for name in module.state_dict()}, {}
    for path in sorted(directory.glob("model*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                for name in expected.intersection(file.keys()):
                    tensors[name] = file.get_tensor(name).to(dtype)
        except SafetensorError as error:
            raise CapmillError(f"{path} is damaged ({error}). Fetch it again.") from error
    if missing := expected.difference(tensors):
        raise CapmillError(
            f"The weights in {directory} lack {format_truncated_list(sorted(missing))}."
        )
    module.load_state_dict({k.removeprefix(prefix): v for k, v in tensors.items()}, assign=True)


class _Group(nn.Module):
    def __init__(self, **attributes: object) -> None:
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


class _VisionMlp(_Group):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x


def _build_embedding(count: int, width: int) -> nn.Embedding:
    """Without initialisation, whose meta kernel imports torch's compiler."""
    return nn.Embedding.from_pretrained(torch.empty(count, width))


def build_vision_layers(config: SmolVlmConfig) -> nn.Module:
    vision = config.vision_config
    width, heads, patch = vision.hidden_size, vision.num_attention_heads, vision.patch_size

    def build_block() -> nn.Module:
        projections = {f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}
        return _Group(
            layer_norm1=nn.LayerNorm(width, vision.layer_norm_eps),
            self_attn=_Group(**projections, num_heads=heads, scale=(width // heads) ** -0.5),
            layer_norm2=nn.LayerNorm(width, vision.layer_norm_eps),
            mlp=_VisionMlp(
                config=vision,
                fc1=nn.Linear(width, vision.intermediate_size),
                activation_fn=nn.GELU("tanh"),
                fc2=nn.Linear(vision.intermediate_size, width),
            ),
        )

    tower = _Group(
        embeddings=_Group(
            patch_embedding=nn.Conv2d(3, width, patch, patch),
            position_embedding=_build_embedding((vision.image_size // patch) ** 2, width),
        ),
        encoder=_Group(
            layers=nn.ModuleList(build_block() for _ in range(vision.num_hidden_layers))
        ),
        post_layernorm=nn.LayerNorm(width, vision.layer_norm_eps),
    )
    projection = nn.Linear(width * config.scale_factor**2, config.text_config.hidden_size, False)
    return _Group(vision_model=tower, connector=_Group(modality_projection=_Group(proj=projection)))


def build_text_layers(config: TextConfig) -> nn.Module:
    width, inner = config.hidden_size, config.intermediate_size
    query_width = config.num_attention_heads * config.head_dim
    key_width = config.num_key_value_heads * config.head_dim

    def build_block() -> nn.Module:
        return _Group(
            self_attn=_Group(
                q_proj=nn.Linear(width, query_width, False),
                k_proj=nn.Linear(width, key_width, False),
                v_proj=nn.Linear(width, key_width, False),
                o_proj=nn.Linear(query_width, width, False),
            ),
            mlp=_Group(
                gate_proj=nn.Linear(width, inner, False),
                up_proj=nn.Linear(width, inner, False),
                down_proj=nn.Linear(inner, width, False),
            ),
            input_layernorm=nn.RMSNorm(width, config.rms_norm_eps),
            post_attention_layernorm=nn.RMSNorm(width, config.rms_norm_eps),
        )

    return _Group(
        embed_tokens=_build_embedding(config.vocab_size, width),
        layers=nn.ModuleList(build_block() for _ in range(config.num_hidden_layers)),
        norm=nn.RMSNorm(width, config.rms_norm_eps),
    )
