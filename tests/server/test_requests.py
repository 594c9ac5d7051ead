"""`openai/NAME` against a mock server."""

import json
import math
import threading
import time
from itertools import islice

import numpy as np
import pytest
from ffmpeg import ffmpeg
from footage import CLIPS, MODEL, join

from benchmarks.mock_server import build_reply
from capmill import Captioner
from capmill.cli.main import main
from capmill.collections.writers import DETAIL_COLUMNS
from capmill.features.bank import ClipFeatures
from capmill.runtime.errors import CapmillError
from capmill.settings.search import SearchSettings

KEY = "sk-secret-0123456789"
FEATURES = ClipFeatures({"frames": np.zeros((1, 8, 8, 3), np.uint8)}, times={"frames": (0.5,)})


def load_captioner(server, **options):
    return Captioner.load("openai/org/model", base_url=server.base_url, **options)


def generate_clips(server, count=1, **search):
    """Without decoding a video."""
    captioner = load_captioner(server)
    model = captioner.decoder.model
    with model.open_session(captioner.options, None):
        return model.generate([FEATURES] * count, SearchSettings(**search))


def build_error(status, message="failed", headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {}


def test_frames_go_with_their_times_and_equal_ffmpegs(server, here, capsys):
    arguments = ["--base-url", server.base_url, "--frames", "2", "--max-tokens", "30", "--json"]
    assert main(["caption", "openai/org/model", str(CLIPS[0]), *arguments, "--prompt", "Why?"]) == 0
    [request], printed = server.requests, capsys.readouterr()
    assert (request["model"], request["max_tokens"], request["temperature"]) == ("org/model", 30, 0)
    texts = [part["text"] for part in request["messages"][0]["content"] if "text" in part]
    assert texts[1:] == ["At 0.50 s:", "At 1.50 s:", "Why?"]
    frames = server.decode_frames(request)
    ffmpeg("-i", CLIPS[0], "-f", "rawvideo", "-pix_fmt", "rgb24", "frames.raw")
    decoded = np.fromfile("frames.raw", np.uint8).reshape(-1, *frames.shape[1:])
    expected = decoded[[len(decoded) // 4, 3 * len(decoded) // 4]]
    assert np.abs(frames.astype(int) - expected).mean() < 2  # JPEG
    assert json.loads(printed.out)[0].keys() == {"video", "caption", *DETAIL_COLUMNS}
    assert "100 prompt tokens and 7 completion tokens" in printed.err


def test_log_probabilities_give_a_confidence_only_if_they_are_real(server):
    values = ([-0.5, -1.0], [0.0, 0.0], [-0.5, -9999.0])
    server.script = [build_reply("A dog.", logprobs=logprobs) for logprobs in values]
    real, *others = load_captioner(server, concurrency=1).caption(CLIPS[:3])
    assert (real.log_probability, real.confidence) == (-1.5, round(math.exp(-1.5 / 3), 4))
    assert [(row.log_probability, row.confidence) for row in others] == [(None, None)] * 2


@pytest.mark.parametrize(
    ("response", "error"),
    [
        (build_reply(""), "is empty"),
        (build_reply(None), "is empty"),
        (build_reply("<think>A dog? Or"), "only reasoning"),
        (build_reply(None, message={"reasoning_content": "A dog?"}), "only reasoning"),
        (build_reply("A dog runs, and", finish_reason="length"), "cut off at 256 tokens"),
        (build_reply(None, message={"refusal": "I cannot."}), "refused by the server (I cannot.)"),
        (build_reply("A dog.", finish_reason="content_filter"), "content filter"),
        (build_error(400, "Too many images"), "refused by the server (HTTP 400: Too many images)"),
        (build_error(500), "HTTP 500"),
        ((200, b"{not json"), "not a chat completion"),
        ((200, b"<html>", {"Content-Type": "text/html"}), "not a chat completion"),
        ((200, {"choices": []}), "not a chat completion, at choices"),
        ((200, {"choices": [{"message": {"content": 7}}]}), "not a chat completion"),
    ],
)
def test_an_unusable_reply_is_the_clips_error(server, response, error):
    server.default = response
    [generation] = generate_clips(server)
    assert error in generation.error and not generation.beams and len(server.requests) <= 4


def test_reasoning_and_an_unfinished_sentence_are_removed(server):
    server.script = [
        build_reply("<think>Hm.</think>a dog runs", logprobs=[-1.0]),
        build_reply("A dog runs. It then", finish_reason="length"),
    ]
    thought, truncated = generate_clips(server, 2)
    assert [g.beams[0].text for g in (thought, truncated)] == ["A dog runs."] * 2
    assert thought.beams[0].log_probability is None and not thought.warnings
    assert truncated.warnings == ["the caption was cut off at 256 tokens"]


def test_rate_limits_crashes_timeouts_and_malformed_replies_are_retried(server, monkeypatch):
    monkeypatch.setenv("CAPMILL_MACHINE", '{"server_timeout_seconds": 1}')
    released = threading.Event()
    server.script = [*[build_error(429)] * 6, build_error(500), (200, b"{"), build_error(503)]
    server.script.append(lambda _: released.wait(60) and build_reply("Too late."))
    [generation] = generate_clips(server)
    released.set()
    assert generation.beams[0].text == "The sum is 0."


def test_retry_after_sets_the_delay(server):
    server.script = [build_error(429, headers={"Retry-After": "0.5"})]
    start = time.monotonic()
    generate_clips(server)
    assert time.monotonic() - start >= 0.5


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (build_error(401, f"Incorrect API key: {KEY}"), r"rejected the key .*\[key\]"),
        (build_error(404, "No such model"), "does not serve this model"),
        (build_error(429, code="insufficient_quota"), "quota"),
    ],
)
def test_a_fault_of_the_account_stops_the_run_at_once(server, monkeypatch, response, message):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.default = response
    with pytest.raises(CapmillError, match=message) as raised:
        generate_clips(server, 5)
    assert len(server.requests) == 1 and KEY not in str(raised.value)
    assert server.authorization == f"Bearer {KEY}"


def test_a_run_of_unusable_replies_stops_paying_but_refusals_do_not(server):
    server.default = build_error(400)
    assert len(generate_clips(server, 30)) == 30
    server.default = build_reply("<think>Hm")
    with pytest.raises(CapmillError, match=r"no caption for 20 clips in a row: .* only reasoning"):
        generate_clips(server, 30)


def test_a_server_that_is_down_stops_the_run_with_the_cause(server):
    server.__exit__()
    with pytest.raises(CapmillError, match=r"unavailable .*refused"):
        generate_clips(server)


def test_rejected_optional_parameters_are_dropped_or_renamed(server):
    def respond(request):
        if "max_tokens" in request:
            message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            return build_error(400, message, param="max_tokens")
        if "logprobs" in request:
            return build_error(400, 'Unknown name "logprobs": Cannot find field.')
        return build_reply("A dog.")

    server.default = respond
    assert not any(generation.error for generation in generate_clips(server, 3))
    assert len(server.requests) == 5 and server.requests[-1]["max_completion_tokens"] == 256


@pytest.mark.parametrize(("honours_n", "request_count"), [(True, 2), (False, 4)])
def test_samples_come_in_one_request_where_the_server_honours_n(server, honours_n, request_count):
    server.default = lambda r: build_reply(*["A dog."] * (r.get("n", 1) if honours_n else 1))
    [generation] = generate_clips(server, samples=3)
    assert len(generation.samples) == 3 and len(server.requests) == request_count


def test_frames_follow_no_redirect_and_no_default_host(server, monkeypatch, capsys):
    with type(server)() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.base_url)
        monkeypatch.setenv("HTTP_PROXY", other.base_url.removesuffix("/v1"))
        server.default = (307, {}, {"Location": f"{other.base_url}/chat/completions"})
        with pytest.raises(CapmillError, match="HTTP 307"):
            generate_clips(server)
        assert main(["caption", "openai/model", str(CLIPS[0])]) == 1
    assert "there is no default" in capsys.readouterr().err and not other.requests


@pytest.mark.parametrize(
    ("model", "url", "message"),
    [
        ("openai/model", "localhost:8000", "should be a URL"),
        ("openai/model", f"http://user:{KEY}@127.0.0.1/v1", "no credentials"),
        (MODEL, "http://127.0.0.1/v1", "needs a served model"),
    ],
)
def test_a_wrong_url_is_refused(model, url, message):
    with pytest.raises(CapmillError, match=message) as raised:
        Captioner.load(model, base_url=url)
    assert KEY not in str(raised.value)


def test_concurrency_is_reached_and_bounded(server):
    barrier, active, counts = threading.Barrier(3), [], []

    def respond(request):
        active.append(1)
        counts.append(len(active))
        barrier.wait(60)
        active.pop()
        return build_reply("A dog.")

    server.script, server.default = [build_reply("The first clip runs alone.")], respond
    rows = load_captioner(server, concurrency=3).caption(CLIPS[:10])
    assert [row.error for row in rows] == [None] * 10 and max(counts) == 3


def test_a_restart_midway_loses_nothing(server):
    expected = load_captioner(server).caption(CLIPS)
    stream = load_captioner(server, concurrency=2).stream(CLIPS)
    rows = list(islice(stream, 2))
    server.__exit__()
    time.sleep(0.3)
    with type(server)(server.server_port) as restarted:
        assert [*rows, *stream] == expected and restarted.requests


def test_a_resumed_run_pays_for_no_finished_clip_twice(server, here, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    captioner = load_captioner(server, concurrency=4)
    expected = captioner.caption(CLIPS, out="unbroken.csv")
    answered, overtaken = [], threading.Event()

    def respond(request):
        """The second clip fails for good, after later clips have been answered."""
        if (reply := server.describe_frames(request)) == build_reply(expected[1].caption):
            overtaken.wait(60)
            return build_error(401, KEY)
        answered.append(reply)
        if len(answered) == 8:  # the first clip, and the rest of the prefetch queue
            threading.Timer(0.5, overtaken.set).start()
        return reply

    server.default = respond
    with pytest.raises(CapmillError, match="rejected the key"):
        captioner.caption(CLIPS, out="resumed.csv")
    assert not any(KEY in path.read_text() for path in here.iterdir())
    server.default, server.requests = server.describe_frames, []
    assert captioner.caption(CLIPS, out="resumed.csv") == expected
    assert len(server.requests) == len(CLIPS) - 8 and not list(here.glob(".*replies"))
    assert (here / "resumed.csv").read_bytes() == (here / "unbroken.csv").read_bytes()


def test_a_refused_segment_is_a_row_and_is_retried_alone(server, here):
    captioner, video = load_captioner(server, concurrency=1), join("long.mp4", CLIPS[:3])
    server.script = [server.describe_frames, build_error(400, "Not this one")]
    errors = [row.error for row in captioner.caption(video, every=2, out="c.csv")]
    assert errors == [None, "was refused by the server (HTTP 400: Not this one)", None]
    assert all(row.caption for row in captioner.caption(video, every=2, out="c.csv"))
    assert len(server.requests) == 4
