"""The `openai/NAME` backend: each clip's frames and timestamps as one chat completion request."""

import base64
import io
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from pydantic import TypeAdapter

from capmill.features.bank import ClipFeatures
from capmill.models.base import CaptionModel
from capmill.models.card import ModelCard
from capmill.models.outputs import Candidate, Generation
from capmill.models.server.client import ChatClient, RequestError
from capmill.models.server.replies import Choice
from capmill.models.vlm import sentences
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.inference import ServerOptions
from capmill.settings.search import SearchSettings
from capmill.settings.server import ServerSettings
from capmill.storage.append_log import AppendLog
from capmill.storage.files import Json, compute_digest

JPEG_QUALITY = 90
MAX_CONSECUTIVE_FAILURES = 20  # not counting refusals, which depend on the clip and cost nothing


class ServerModel(CaptionModel):
    Settings = ServerSettings
    batch_size = 1  # the server forms the batches
    is_thread_safe = True

    def __init__(self, settings: ServerSettings, stream: str) -> None:
        self.settings, self.stream = settings, stream
        self.usage: Counter[str] = Counter()  # of the last session: requests and tokens
        self._client: ChatClient | None = None
        self._replies, self._lock, self._failure_count = AppendLog(None), threading.Lock(), 0

    @classmethod
    def load(cls, card: ModelCard, directory: Path | None, device: torch.device) -> Self:
        stream = next(name for name, spec in card.streams.items() if spec.kind == "pixels")
        return cls(cls.Settings.parse(card.network, "network"), stream)

    @contextmanager
    def open_session(self, options: ServerOptions, reply_log: Path | None) -> Iterator[None]:
        self.concurrency, self._replies = options.concurrency, AppendLog(reply_log)
        self.usage, self._failure_count = Counter(), 0
        with closing(ChatClient(options.require_base_url())) as self._client:
            try:
                yield
            finally:
                log.info(self.describe_usage())

    def describe_usage(self) -> str:
        text = f"The server answered {self.usage['requests']:,} requests"
        if self.usage["requests"] and not self.usage["prompt_tokens"]:
            return f"{text}, and reported no token counts."
        prompt, completion = self.usage["prompt_tokens"], self.usage["completion_tokens"]
        return f"{text}, with {prompt:,} prompt tokens and {completion:,} completion tokens."

    def generate(self, clips: Sequence[ClipFeatures], settings: SearchSettings) -> list[Generation]:
        if self._client is None:
            raise CapmillError("A served model cannot be a member of another model's `pool`.")
        return [self._generate_clip(self._client, clip, settings) for clip in clips]

    def _generate_clip(
        self, client: ChatClient, clip: ClipFeatures, settings: SearchSettings
    ) -> Generation:
        body = {
            "model": self.settings.name,
            "messages": [{"role": "user", "content": self.build_content(clip)}],
            "max_tokens": self.settings.get_token_limit(),
            "logprobs": True,
        }
        key = compute_digest([body, settings.sample_count, settings.temperature])
        # A journal is written in clip order, so it lacks the replies that overtook a slower one.
        if stored := self._replies.stored_values.get(key):
            return TypeAdapter(Generation).validate_python(stored)
        try:
            choice, *_ = self._request_choices(client, body | {"temperature": 0})
            best = self._parse_choice(client, choice)
            samples = self._request_samples(client, body, settings)
        except RequestError as error:
            self._failure_count += not error.is_refusal
            if self._failure_count >= MAX_CONSECUTIVE_FAILURES:
                client.stop_run(
                    f"gave no caption for {self._failure_count} clips in a row: {error}."
                )
            verb = "was refused by" if error.is_refusal else "got no caption from"
            return Generation(error=f"{verb} the server ({error})")
        self._failure_count = 0
        warning = f"the caption was cut off at {body['max_tokens']} tokens"
        generation = Generation(
            [best], samples, None, [warning] * (choice.finish_reason == "length")
        )
        self._replies.append(key, asdict(generation))
        return generation

    def build_content(self, clip: ClipFeatures) -> list[Json]:
        content: list[Json] = [{"type": "text", "text": "These are frames of one video, in order."}]
        image_format = self.settings.image_format
        for frame, time in zip(clip.streams[self.stream], clip.times[self.stream], strict=True):
            Image.fromarray(frame).save(encoded := io.BytesIO(), image_format, quality=JPEG_QUALITY)
            url = (
                f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
            )
            content.append({"type": "text", "text": f"At {time:.2f} s:"})
            content.append({"type": "image_url", "image_url": {"url": url}})
        return [*content, {"type": "text", "text": self.settings.format_prompt(clip.transcript)}]

    def _request_choices(self, client: ChatClient, body: Json) -> list[Choice]:
        reply = client.complete(body)
        with self._lock:
            self.usage.update(reply.usage.model_dump(exclude_none=True) if reply.usage else {})
            self.usage["requests"] += 1
        return reply.choices

    def _request_samples(
        self, client: ChatClient, body: Json, settings: SearchSettings
    ) -> list[Candidate]:
        """A server that ignores `n` is asked once for each sample. Unusable samples are dropped."""
        choices: list[Choice] = []
        while (missing := settings.sample_count - len(choices)) > 0:
            sampling = {"temperature": settings.temperature, "n": missing, "seed": len(choices)}
            choices += self._request_choices(client, body | sampling)[:missing]
        samples = []
        for choice in choices:
            with suppress(RequestError):
                samples.append(self._parse_choice(client, choice))
        return samples

    def _parse_choice(self, client: ChatClient, choice: Choice) -> Candidate:
        if choice.message.refusal or choice.finish_reason == "content_filter":
            raise RequestError(client.redact_key(choice.message.refusal or "content filter"), True)
        text, limit = sentences.strip_reasoning(choice.text), self.settings.get_token_limit()
        has_reasoning = choice.has_separate_reasoning or text != " ".join(choice.text.split())
        is_truncated = choice.finish_reason == "length"
        if has_reasoning and not text:
            raise RequestError("the reply is only reasoning; disable thinking, or raise max-tokens")
        if is_truncated and not sentences.has_complete_sentence(text):
            raise RequestError(
                f"the reply was cut off at {limit} tokens, within its first sentence"
            )
        if not any(map(str.isalnum, text)):
            raise RequestError("the reply is empty")
        text = sentences.remove_trailing_fragment(text) if is_truncated else text
        # Otherwise the server's tokens are not the caption's.
        log_probability = None if has_reasoning or is_truncated else choice.log_probability
        text = sentences.remove_repeated_sentences(text)
        return Candidate(sentences.format_sentence(client.redact_key(text)), log_probability)
