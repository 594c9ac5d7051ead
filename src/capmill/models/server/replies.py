"""The parts of a chat completion that capmill reads."""

from pydantic import BaseModel, Field


class _TextPart(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    content: str | list[_TextPart] | None = None
    refusal: str | None = None
    reasoning: object = None
    reasoning_content: object = None


class _Token(BaseModel):
    logprob: float | None = None


class _LogProbabilities(BaseModel):
    content: list[_Token] | None = None


class Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: _LogProbabilities | None = None

    @property
    def text(self) -> str:
        content = self.message.content or ""
        is_text = isinstance(content, str)
        return str(content) if is_text else "".join(getattr(part, "text", "") for part in content)

    @property
    def has_separate_reasoning(self) -> bool:
        return bool(self.message.reasoning or self.message.reasoning_content)

    @property
    def log_probability(self) -> float | None:
        """None unless every token has a real value. Some servers fill in zeros or -9999."""
        values = [token.logprob for token in (self.logprobs and self.logprobs.content) or ()]
        valid = [value for value in values if value is not None and -1000 < value <= 0]
        return sum(valid) if len(valid) == len(values) and any(valid) else None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: _Usage | None = None
