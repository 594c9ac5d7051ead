"""Weights from a URL, against a local server."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from capmill.features.spec import Weights
from capmill.features.weights import locate_weights, pin_weights
from capmill.runtime.errors import CapmillError


@pytest.mark.parametrize("name", ["net-{hash}.pth", "NET.pyth"])
def test_a_truncated_download_is_not_cached(tmp_path, monkeypatch, name):
    torch.save({"weight": torch.ones(1000)}, checkpoint := io.BytesIO())
    content = checkpoint.getvalue()
    name, responses = name.format(hash=hashlib.sha256(content).hexdigest()[:8]), [content[:2000]]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(responses[-1])

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / name
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        weights = Weights(backbone="resnet101", url=f"http://127.0.0.1:{server.server_port}/{name}")
        with pytest.raises(CapmillError, match="truncated"):
            pin_weights(weights)
        assert not any(cached.parent.iterdir())
        cached.write_bytes(content[:2000])  # as another program may have left it
        responses.append(content)
        pinned = pin_weights(weights)
        server.shutdown()
    assert locate_weights(pinned).read_bytes() == content  # from the cache
