"""The vocabulary and the frequency split."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from capmill.settings.base import Settings

MAX_WORDS = 500  # in a caption


class TextSettings(Settings):
    min_count: PositiveInt | Literal["auto"] = "auto"
    max_words: Annotated[int, Field(ge=1, le=MAX_WORDS)] | Literal["auto"] = "auto"
    gamma: PositiveFloat = 0.015  # a word below this fraction of every video's tokens is an LFT
    delta: PositiveFloat = 0.0015  # any other word with this many uses per caption is an HFT
