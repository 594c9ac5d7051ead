"""Options that override a finished or pretrained model's settings at inference."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, field_validator

from capmill.runtime.errors import CapmillError
from capmill.settings.base import Settings, describe_validation_error
from capmill.settings.features import MAX_POINTS
from capmill.settings.vlm import MAX_TOKENS

TYPICAL_PART_COUNT = 4  # of a clip with a detailed caption


class ServerOptions(Settings):
    """How to reach a served model. Neither option is part of a model or of any cache key."""

    base_url: str | None = None
    concurrency: int = Field(16, ge=1, le=512)  # requests in flight

    @field_validator("base_url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError("It should be a URL such as http://localhost:8000/v1.")
        if parts.username or parts.query or parts.fragment or parts.port == 0:
            raise ValueError("It may hold no credentials and no query. Set OPENAI_API_KEY instead.")
        return url

    def check_model(self, model: str) -> None:
        if model == "openai":
            self.require_base_url()
        elif self.base_url:
            raise CapmillError("A base URL needs a served model. Name one as openai/NAME.")

    def require_base_url(self) -> str:
        if self.base_url is None:
            raise CapmillError(
                "A served model needs the server's URL, and there is no default: pass --base-url, "
                "or set `base_url`, as in http://localhost:8000/v1."
            )
        return self.base_url


class ModelOptions(ServerOptions):
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None = None
    prompt: str | None = None
    frames: int | None = Field(None, ge=1, le=MAX_POINTS)
    max_tokens: int | None = Field(None, ge=2, le=MAX_TOKENS)
    detailed: bool = False  # a paragraph, from the captions of a clip's parts
    trust_code: bool = False  # run the code that the model's folder carries

    @classmethod
    def from_arguments(cls, **values: Any) -> Self:
        """Validate a command's flags or a function's keyword arguments."""
        try:
            return cls(**values)
        except ValidationError as error:
            keys, message = describe_validation_error(error, values)
            raise CapmillError(f"Invalid {keys[0].replace('_', '-')}: {message}") from None
