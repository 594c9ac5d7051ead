"""Snapshots from a mock of the Hugging Face hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest

COMMIT = "a" * 40
SHARD = "model.safetensors-00001-of-00001.safetensors"
LOCATE = """
from capmill.features.spec import Weights
from capmill.features.weights import locate_weights
print(locate_weights(Weights(hub="org/model")))
"""


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, path = self.server.files, urlparse(self.path).path
        self.server.requests.append(path)
        status, body = 200, files.get(path.rpartition("/")[2], b"")
        if "/tree/" in path:
            listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif self.server.is_gated:
            status = 401
        self.send_response(status)
        if status == 401:
            self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.files = {"config.json": b"{}", "tokenizer.json": b"[]"}
        server.requests, server.is_gated = [], False
        server.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_python(hub, script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=hub.environment | variables, capture_output=True, text=True)


def list_snapshot(hub, **variables):
    process = run_python(hub, LOCATE, **variables)
    assert process.returncode == 0, process.stderr
    return {path.name for path in Path(process.stdout.strip()).iterdir()}


def test_a_partial_snapshot_of_another_program_is_completed_once(hub):
    hub.files["model.safetensors"] = b"weights"
    partial = {"config.json", "model.safetensors"}
    script = f"import huggingface_hub as h\nfor n in {partial}: h.hf_hub_download('org/model', n)"
    assert run_python(hub, script).returncode == 0
    assert list_snapshot(hub, HF_HUB_OFFLINE="1") == partial
    assert list_snapshot(hub) == set(hub.files)
    hub.requests.clear()
    assert list_snapshot(hub) == set(hub.files) and not hub.requests


def test_shard_names_come_from_the_index_file(hub):
    index = json.dumps({"weight_map": {"a": SHARD, "b": SHARD}}).encode()
    hub.files |= {"model.safetensors.index.json": index, SHARD: b"weights"}
    expected = set(hub.files)
    hub.files["consolidated.safetensors"] = b"the same weights for another library"
    assert list_snapshot(hub) == expected


def test_a_gated_repository_asks_for_the_licence_and_a_login(hub):
    hub.files["model.safetensors"], hub.is_gated = b"weights", True
    message = run_python(hub, LOCATE).stderr.splitlines()[-1]
    assert "Accept its licence" in message and "hf auth login" in message


def test_a_huge_timeout_variable_is_capped_to_what_a_selector_accepts():
    script = (
        "import selectors, socket; from capmill.storage.hub import constants\n"
        "selector = selectors.DefaultSelector(); ends = socket.socketpair()\n"
        "selector.register(ends[0], selectors.EVENT_WRITE)\n"
        "print(len(selector.select(constants.HF_HUB_ETAG_TIMEOUT)))"
    )
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n"
