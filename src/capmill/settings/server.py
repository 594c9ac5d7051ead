"""A vision-language model behind an OpenAI-compatible server."""

from typing import Literal

from pydantic import Field

from capmill.settings.base import ModelCost
from capmill.settings.vlm import PromptSettings


class ServerSettings(PromptSettings):
    """The server's URL is not among these, so that no model folder can name a host."""

    family = "openai"
    reads = ("pixels",)
    trainable = False
    recipe = {
        "streams": ["frames"],
        "backbones": {"frames": {"backbone": "frames"}},
        "points": 4,
        "training": {"epochs": 0},
        "search": {"beam": 1},
    }

    name: str = Field("default", min_length=1)  # as the server knows the model
    image_format: Literal["jpeg", "png"] = "jpeg"

    def cost(self) -> ModelCost:
        return ModelCost(search_gflops=5, memory_mb=2000, disk_mb=1)
