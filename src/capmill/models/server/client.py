"""Chat completion requests, with retries and backoff."""

import os
import random
import threading
import time
from contextlib import suppress
from itertools import count
from typing import NoReturn
from urllib.parse import urlsplit

import openai
from pydantic import ValidationError

from capmill.models.server.replies import Reply
from capmill.runtime.errors import CapmillError
from capmill.settings.machine import Machine
from capmill.storage.files import Json

KEY_VARIABLE = "OPENAI_API_KEY"
FIRST_DELAY, MAX_DELAY = 0.5, 16  # seconds between attempts
CONNECT_SECONDS = 3  # of retries, while the server has never answered
MAX_ATTEMPTS = 4  # for a failure that one clip may cause
_UNAVAILABLE = (408, 409, 429, 502, 503, 504)
# A parameter that a server rejects is renamed as given here, or dropped for None.
_OPTIONAL_PARAMETERS = {"max_tokens": "max_completion_tokens"} | dict.fromkeys(
    ("logprobs", "temperature", "seed", "n")
)


class RequestError(Exception):
    """One request failed, while the server is up. `is_refusal` if it rejected the content."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class ChatClient:
    """Thread-safe. A fault of the server raises CapmillError, in every thread."""

    def __init__(self, base_url: str) -> None:
        machine = Machine.from_environment()
        self.base_url, self._retry_seconds = base_url, machine.server_retry_seconds
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CapmillError(f"{KEY_VARIABLE} holds characters that no API key has.")
        is_loopback = urlsplit(base_url).hostname in ("localhost", "127.0.0.1", "::1")
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            max_retries=0,
            timeout=openai.Timeout(machine.server_timeout_seconds, connect=10),
            # Frames go to the stated URL alone: no redirect, and no proxy for this machine.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, trust_env=not is_loopback
            ),
        )
        self._rejected: set[str] = set()
        self._last_success: float | None = None
        self._has_connected, self._stop_reason = False, "The run ended."
        self._stopped = threading.Event()

    def close(self) -> None:
        """End the retries. Requests in flight may finish, so that their replies are logged."""
        self._stopped.set()

    def stop_run(self, reason: str) -> NoReturn:
        if not self._stopped.is_set():
            self._stop_reason = f"The server at {self.base_url} {reason}"
            self._stopped.set()
        raise CapmillError(self._stop_reason) from None

    def complete(self, body: Json) -> Reply:
        first_failure, delay, attempt_count = None, 0.0, 0
        for retry_count in count():
            if self._stopped.wait(delay):
                raise CapmillError(self._stop_reason)
            sent = self._drop_rejected(body)
            try:
                response = self._client.post("/chat/completions", body=sent, cast_to=object)
                reply = Reply.model_validate(response)
            except (openai.APIError, ValueError) as error:
                failure = error
            else:
                self._has_connected, self._last_success = True, time.monotonic()
                return reply
            if self._learn_rejection(failure, sent):
                continue
            first_failure = first_failure or time.monotonic()
            attempt_count += self._classify_failure(failure, first_failure)
            if attempt_count >= MAX_ATTEMPTS:
                raise RequestError(self._describe_failure(failure))
            delay = min(FIRST_DELAY * 2 ** min(retry_count, 16), MAX_DELAY) * random.uniform(0.5, 1)
            with suppress(AttributeError, KeyError, ValueError):
                stated_delay = float(failure.response.headers["retry-after"])  # type: ignore[union-attr]
                delay = min(max(delay, stated_delay), self._retry_seconds)
        raise AssertionError("unreachable")

    def _drop_rejected(self, body: Json) -> Json:
        names = {key: _OPTIONAL_PARAMETERS[key] if key in self._rejected else key for key in body}
        return {name: body[key] for key, name in names.items() if name}

    def _learn_rejection(self, error: Exception, sent: Json) -> bool:
        """Whether `error` rejects an optional parameter, which later requests then omit."""
        if not isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
            return False
        message = self._describe_failure(error).lower()
        is_unsupported = any(
            text in message for text in ("support", "unknown", "unexpected", "must be")
        )
        words = {error.param, *(word.strip("'\"`.,:[]{}") for word in message.split())}
        rejected = words & sent.keys() & _OPTIONAL_PARAMETERS.keys() if is_unsupported else set()
        if "max_completion_tokens" not in message:  # else its value is at fault, and not its name
            rejected.discard("max_tokens")
        self._rejected |= rejected
        return bool(rejected)

    def _classify_failure(self, error: Exception, first_failure: float) -> bool:
        """Raise unless `error` is worth a retry. Return whether it counts against the clip."""
        status, description = getattr(error, "status_code", None), self._describe_failure(error)
        is_timeout = isinstance(error, openai.APITimeoutError)
        self._has_connected |= not isinstance(error, openai.APIConnectionError)
        if status in (401, 403):
            self.stop_run(f"rejected the key ({description}). Check {KEY_VARIABLE}.")
        if status == 402 or getattr(error, "code", None) == "insufficient_quota":
            self.stop_run(f"reports that the quota is used up ({description}).")
        if status and (300 <= status < 400 or status in (404, 405)):
            self.stop_run(
                f"does not serve this model ({description}). Check the model's name, and that the "
                "base URL is the API's root, which usually ends in /v1."
            )
        if status not in _UNAVAILABLE and not isinstance(error, openai.APIConnectionError):
            if status and 400 <= status < 500:
                raise RequestError(description, is_refusal=True)
            return True  # a crash or a malformed reply
        limit = self._retry_seconds if self._has_connected or is_timeout else CONNECT_SECONDS
        if time.monotonic() - max(first_failure, self._last_success or 0) > limit:
            self.stop_run(
                f"was unavailable for {limit:g} s ({description}). Finished clips are kept."
            )
        return status != 429 and (self._last_success or 0) > first_failure

    def _describe_failure(self, error: Exception) -> str:
        if isinstance(error, openai.APIStatusError):
            detail = (
                error.body.get("message", error.body)
                if isinstance(error.body, dict)
                else error.body
            )
            text = f"HTTP {error.status_code}: {detail}"
        elif isinstance(error, openai.APIConnectionError):
            text = str(error.__cause__ or "") or error.message
        else:
            field = error.errors()[0]["loc"] if isinstance(error, ValidationError) else ()
            text = f"the reply is not a chat completion{f', at {field[0]}' if field else ''}"
        return " ".join(self.redact_key(text).split())[:300]

    def redact_key(self, text: str) -> str:
        """A server may echo the key. Short keys are placeholders, such as "none" or "ollama"."""
        return text.replace(self._key, "[key]") if len(self._key) > 7 else text
