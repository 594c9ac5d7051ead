"""The tables of models and backbones.

Entries name their code by import path, so nothing is imported until it is used, and a stage's code
fingerprint covers only the entries that its spec names. A name such as `my_file:MyModel` is in no
table: it is a class in the project directory.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from capmill.runtime.errors import make_unknown_name_error
from capmill.runtime.project_code import is_project_code, load_class

# What a stream holds at each point in time: a vector that describes the frame, a Kinetics-400
# class, sound features, a vision-language model's visual tokens, or the pixels.
Kind = Literal["vectors", "category", "sound", "tokens", "pixels"]


@dataclass(frozen=True)
class ModelEntry:
    code: str
    settings: str


@dataclass(frozen=True)
class BackboneEntry:
    code: str
    gflops: float  # per point; like `width`, used only for time and disk estimates
    width: int
    kind: Kind = "vectors"
    hub: str | None = None
    revision: str | None = None
    url: str | None = None
    manual: str | None = None  # where to get weights that cannot be downloaded
    points_multiple: int = 1  # the number of frames in one forward pass
    classifies: bool = False  # predicts a Kinetics-400 class
    matches_text: bool = False  # embeds captions in the same space as frames


MODELS = {
    "rsfd": ModelEntry("rsfd:Rsfd", "rsfd:RsfdSettings"),
    "vmsg": ModelEntry("vmsg:Vmsg", "vmsg:VmsgSettings"),
    "vlm": ModelEntry("vlm.smolvlm:SmolVlm", "vlm:VlmSettings"),
    "chat": ModelEntry("vlm.transformers:TransformersVlm", "vlm:TransformersSettings"),
    "openai": ModelEntry("server.model:ServerModel", "server:ServerSettings"),
}

_TORCH_URL = "https://download.pytorch.org/models"
_ZOO_URL = "https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics"
_HARA = '{}-kinetics.pth, under "Old pretrained models" at github.com/kenshohara/3D-ResNets-PyTorch'

# fmt: off
_SMOLVLM_500M = BackboneEntry("smolvlm:SmolVlmEncoder", 110, 36 * 960, "tokens", hub="HuggingFaceTB/SmolVLM2-500M-Video-Instruct", revision="4cde9d208e19519c36917aa170fffc7e381aa0ad")
_SMOLVLM_256M = BackboneEntry("smolvlm:SmolVlmEncoder", 110, 36 * 576, "tokens", hub="HuggingFaceTB/SmolVLM2-256M-Video-Instruct", revision="9cda5c165b28c68a52e9bb542d2b89f0f6963709")

BACKBONES = {
    "resnet18": BackboneEntry("timm_image:TimmImage", 4, 512, hub="timm/resnet18.a1_in1k", revision="491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet50": BackboneEntry("timm_image:TimmImage", 8, 2048, hub="timm/resnet50.a1_in1k", revision="767268603ca0cb0bfe326fa87277f19c419566ef"),
    "xclip": BackboneEntry("xclip:XClip", 9, 512, hub="microsoft/xclip-base-patch32", revision="a2e27a78a2b5d802e894b8a1ef14f3a8ce490963", points_multiple=8, classifies=True),
    "siglip": BackboneEntry("siglip:SigLip", 35, 768, hub="google/siglip-base-patch16-224", revision="7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", matches_text=True),
    "smolvlm-500m": _SMOLVLM_500M,
    "smolvlm-256m": _SMOLVLM_256M,
    "smolvlm-500m-512": replace(_SMOLVLM_500M, gflops=215, width=64 * 960),
    "smolvlm-256m-512": replace(_SMOLVLM_256M, gflops=215, width=64 * 576),
    "resnet101": BackboneEntry("torchvision_resnet:TorchvisionResNet", 16, 2048, url=f"{_TORCH_URL}/resnet101-63fe2227.pth"),
    "resnet152": BackboneEntry("torchvision_resnet:TorchvisionResNet", 23, 2048, url=f"{_TORCH_URL}/resnet152-394f9c45.pth"),
    "slow_r50": BackboneEntry("video_zoo:VideoZoo", 110, 2048, url=f"{_ZOO_URL}/SLOW_8x8_R50.pyth", classifies=True),
    "x3d_m": BackboneEntry("video_zoo:VideoZoo", 50, 2048, url=f"{_ZOO_URL}/X3D_M.pyth", classifies=True),
    "csn_r101": BackboneEntry("video_zoo:VideoZoo", 330, 2048, url=f"{_ZOO_URL}/CSN_32x2_R101.pyth", classifies=True),
    "hara_resnet34": BackboneEntry("hara:Hara", 26, 512, manual=_HARA.format("resnet-34"), classifies=True),
    "hara_resnet101": BackboneEntry("hara:Hara", 28, 2048, manual=_HARA.format("resnet-101"), classifies=True),
    "hara_resnext101": BackboneEntry("hara:Hara", 20, 2048, manual=_HARA.format("resnext-101"), classifies=True),
    "c3d": BackboneEntry("c3d:C3D", 77, 4096, manual="the Sports-1M file c3d.pickle, linked from github.com/DavideA/c3d-pytorch"),
    "audio": BackboneEntry("audio:Audio", 1, 138, "sound"),
    "grid": BackboneEntry("grid:Grid", 0.1, 48),
    "frames": BackboneEntry("pixels:BoundedPixels", 0, 0, "pixels"),  # for a served model
    # The frames themselves, for a chat-style model in the directory that `weights` names.
    "pixels": BackboneEntry("pixels:Pixels", 0, 0, "pixels", manual="a directory that holds a chat-style model"),
}
# fmt: on


def get_backbone_entry(name: str) -> BackboneEntry:
    """`name` is a key of BACKBONES, `timm/NAME`, `hf/ORG/NAME`, or a project's class."""
    if name.startswith("timm/"):
        return BackboneEntry("timm_image:TimmImage", 15, 1024, hub=name)
    if name.startswith("hf/"):
        return replace(BACKBONES["pixels"], hub=name.removeprefix("hf/"), manual=None)
    if is_project_code(name):
        return BackboneEntry(name, 15, 1024)
    if name not in BACKBONES:
        raise make_unknown_name_error("backbone", name, [*BACKBONES, "timm/NAME"])
    return BACKBONES[name]


def parse_model_name(name: str) -> dict[str, Any] | None:
    """Return the experiment keys for `openai/NAME`, `hf/ORG/NAME` or a transformers checkpoint."""
    if name.startswith("openai/") and (served_name := name.removeprefix("openai/")):
        return {"model": "openai", "network": {"name": served_name}}
    if name.startswith("hf/"):
        stream = {"backbone": name}
    elif Path(name, "config.json").expanduser().is_file():
        stream = {"backbone": "pixels", "weights": name}
    else:
        return None
    return {"model": "chat", "backbones": {"frames": stream}}


def _get_model_entry(name: str) -> ModelEntry:
    if name not in MODELS:
        raise make_unknown_name_error("model", name, MODELS)
    return MODELS[name]


def get_backbone_path(name: str) -> str:
    """Return the import path, as `module:Class`."""
    code = get_backbone_entry(name).code
    return code if is_project_code(name) else f"capmill.features.backbones.{code}"


def get_model_path(name: str) -> str:
    return name if is_project_code(name) else f"capmill.models.{_get_model_entry(name).code}"


def load_backbone_class(name: str) -> Any:
    return load_class(name) if is_project_code(name) else resolve_name(get_backbone_path(name))


def load_model_class(name: str) -> Any:
    return load_class(name) if is_project_code(name) else resolve_name(get_model_path(name))


def load_settings_class(model: str) -> Any:
    """Return the class of a model's `network` settings. Only a project's model is imported."""
    if is_project_code(model):
        return load_class(model, having="Settings").Settings
    return resolve_name(f"capmill.settings.{_get_model_entry(model).settings}")
