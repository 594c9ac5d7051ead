"""Files whose first frame comes after the start of their audio."""

import av
import numpy as np
import pytest
from ffmpeg import ffmpeg

from capmill.datasets.corpus import Clip
from capmill.datasets.validation import probe_clips
from capmill.video.container import VideoDecodeError
from capmill.video.frames import read_frames
from capmill.video.plan import compute_feature_key, plan_spans, plan_windows
from capmill.video.shots import find_shots
from capmill.video.sound import read_sound
from capmill.video.workers import WorkerPool

CONTENT = "0123456789abcdef" * 2
AUDIO = "aevalsrc='if(gte(t,3.5),sin(2000*t),0)':d=5.5"  # silent until the white frames


def write_video(path, offset, red_seconds):
    graph = f"color=red:64x48:10:{red_seconds}[a];color=white:64x48:10:2[b];[a][b]concat"
    ffmpeg(
        *("-itsoffset", offset, "-f", "lavfi", "-i", graph, "-f", "lavfi", "-i", AUDIO),
        *("-vsync", "passthrough", "-enc_time_base", "1/1000", "-c:v", "libx264", "-g", 15),
        *("-bf", 0, "-sc_threshold", 0, "-c:a", "mp2", path),
    )
    return str(path)


@pytest.fixture(scope="module", params=["delayed.mkv", "delayed.ts", "missing_keyframe.ts"])
def path(request, tmp_path_factory):
    """Red from 1.5 s, and white from 3.5 s to 5.5 s."""
    output_path = tmp_path_factory.mktemp("offset") / request.param
    if request.param.startswith("delayed"):
        return write_video(output_path, 1.5, 2)
    source_path = write_video(output_path.with_name("source.ts"), 0, 3.5)
    with av.open(source_path) as source, av.open(output_path, "w") as output:
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        packets = [packet for packet in source.demux() if packet.size]
        packets.remove(next(packet for packet in packets if packet.stream.type == "video"))
        for packet in packets:
            packet.stream = streams[packet.stream.index]
            output.mux(packet)
    return str(output_path)


def test_segments_are_on_the_file_clock(path):
    red, white, early = plan_spans(path, 2, [(0, 3.3), (4.3, 5.3), (0, 1)])
    assert (red.start, red.end) == pytest.approx((1.5, 3.3), abs=0.03)
    assert white.times == pytest.approx([4.55, 5.05])
    for plan, expected in ((red, (255, 0, 0)), (white, (255, 255, 255))):
        for frame in read_frames(plan, plan.frames, []):
            assert frame.getpixel((9, 9)) == pytest.approx(expected, abs=8)
    assert isinstance(early, VideoDecodeError)


def test_shots_and_windows_are_on_the_file_clock(path):
    windows = [(plan.start, plan.end) for plan in plan_windows(path, 1, every=2)]
    for spans in ([shot[:2] for shot in find_shots(path)], windows):
        np.testing.assert_allclose(spans, [(1.5, 3.5), (3.5, 5.5)], atol=0.12)


def test_audio_is_aligned_with_the_frames(path):
    for plan in plan_spans(path, 1, [(None, None), (3, 4)]):
        samples = read_sound(plan, plan.start, plan.end, [])
        onset = plan.start + np.argmax(np.abs(samples) > 5000) / 16000
        assert onset == pytest.approx(3.5, abs=0.06)


def test_the_feature_key_changes_only_with_the_audio_alignment(path):
    (plan,) = plan_windows(path, 4)
    assert plan.frames == [5, 15, 25, 35]
    assert (compute_feature_key(CONTENT, plan) == CONTENT) == ("delayed" in path)


def test_checks_use_the_file_clock(path):
    spans = {"early": (0, 1), "white": (4.3, 5.3), "late": (6, 7)}
    clips = [Clip(name, "test", ["a"], path, start=s, end=e) for name, (s, e) in spans.items()]
    with WorkerPool(1, 60) as workers:
        assert list(probe_clips(clips, workers)[0]) == ["early", "late"]


def test_a_small_offset_is_ignored(tmp_path):
    (plan,) = plan_spans(write_video(tmp_path / "a.mkv", 0.05, 2), 2, [(1, 2)])
    assert (plan.offset, plan.frames, plan.fixes) == (0, [12, 17], [])
