import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.mock_server import MockServer, build_reply
from capmill.models.server import client


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(client, "FIRST_DELAY", 0.01)
    monkeypatch.setattr(client, "MAX_DELAY", 0.05)
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.1)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


class RecordingServer(MockServer):
    """Replies with the `script`'s responses, and then with `default`'s for each request."""

    def __init__(self, port=0):
        super().__init__(self.record_request, port)
        self.requests, self.script, self.default = [], [], self.describe_frames

    def record_request(self, body):
        self.requests.append(request := json.loads(body))
        response = self.script.pop(0) if self.script else self.default
        return response(request) if callable(response) else response

    @staticmethod
    def decode_frames(request):
        parts = [part for part in request["messages"][0]["content"] if "image_url" in part]
        encoded = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts)
        return np.stack([Image.open(io.BytesIO(data)) for data in encoded])

    def describe_frames(self, request):
        return build_reply(f"The sum is {self.decode_frames(request).sum()}.")


@pytest.fixture
def server():
    with RecordingServer() as started:
        yield started
