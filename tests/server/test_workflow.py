"""Served models in experiments and collections."""

import json

import pytest

from benchmarks.mock_server import build_reply
from capmill.runtime.errors import CapmillError

KEY = "sk-secret-0123456789"
REFUSAL = 400, {"error": {"message": "Not this one"}}


@pytest.fixture
def served(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    project.set("experiments.served", {"model": "openai/model", "base_url": server.base_url})
    server.default = build_reply("A red square grows.")
    return project


def test_an_experiment_retries_only_a_refused_clip_and_stores_no_host_or_key(served, server):
    server.script = [REFUSAL]
    with pytest.raises(CapmillError, match=r"1 clips have no caption: .* \(HTTP 400: Not this one"):
        served.result("served")
    result = served.result("served")
    assert len(server.requests) == 8 + 1 and result["clips"] == 4 and result["metrics"]["CIDEr"] > 0
    files = [path for path in served.directory.glob("results/**/*served*") if path.is_file()]
    files += [path for path in served.directory.glob("results/tiny/served/**/*") if path.is_file()]
    for path in files:
        assert KEY.encode() not in path.read_bytes() and b"127.0.0.1" not in path.read_bytes()
    with type(server)() as moved:
        served.set("experiments.served.base_url", moved.base_url)
        assert served.result("served")["metrics"] == result["metrics"] and not moved.requests


def test_consensus_ranks_samples_that_have_no_log_probabilities(served, server):
    texts = ["A zebra sings.", "A red square grows.", "A red square grows."]
    server.default = lambda request: build_reply(*texts[: request.get("n", 1)])
    served.set("experiments.served.search", {"samples": 3})
    assert served.captions("served") == [texts[1]] * 4


def test_an_experiment_without_a_url_is_refused_in_planning(served):
    served.set("experiments.served.base_url", None)
    with pytest.raises(CapmillError, match="no default"):
        served.plan("search", experiment="served", seed=0)


def test_a_collection_takes_the_server_and_the_frame_count(served, server):
    keys = {"model": "openai/model", "base_url": server.base_url, "frames": 6, "max_tokens": 20}
    served.set("collections.archive", {"videos": "clips", **keys})
    server.script = [REFUSAL]
    served.environment["OPENAI_API_KEY"] = KEY
    served.run("results/archive_captions.csv")
    lines = (served.directory / "results/archive_captions.jsonl").read_text().splitlines()
    refused, *others = map(json.loads, lines)
    assert "Not this one" in refused["error"] and len(others) == 19
    assert {row["caption"] for row in others} == {"A red square grows."}
    assert len(server.decode_frames(server.requests[-1])) == 6
    assert server.requests[-1]["max_tokens"] == 20 and server.authorization == f"Bearer {KEY}"
