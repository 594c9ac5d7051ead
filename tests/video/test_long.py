"""Seeking to the segments of a long recording in every container. Cost is counted in packets."""

import itertools

import numpy as np
import pytest
from ffmpeg import ffmpeg, write_test_pattern

from capmill.video import frames, sound, timeline
from capmill.video.container import DecodeHeartbeat
from capmill.video.frames import read_frames
from capmill.video.plan import plan_windows
from capmill.video.sound import read_sound

H264 = "-c:v libx264 -preset veryfast"


def clear_caches():
    """Resets this process to the state of a new worker."""
    for cached_function in (
        frames._open_cursor,
        sound._open_cached_container,
        timeline._build_decoded_timeline,
    ):
        cached_function.cache_clear()


@pytest.mark.parametrize(
    ("extension", "options"),
    [
        ("mp4", H264),
        ("mp4", "-c:v mpeg4 -bf 2"),
        ("mkv", f"{H264} -live 1"),
        ("ts", H264),
        ("ts", f"{H264} -x264-params open-gop=1"),
        ("ts", "-c:v libx265 -preset ultrafast"),
        ("m2ts", "-c:v mpeg2video -bf 2"),
        ("vob", "-bf 2"),
        ("avi", H264),
        ("avi", "-c:v libxvid -bf 2"),
        ("avi", "-c:v mjpeg"),
        ("flv", H264),
        ("wmv", ""),
        ("webm", "-c:v libvpx -deadline realtime"),
        ("ogv", ""),
        ("mxf", ""),
        ("h264", H264),
    ],
)
def test_windows_in_any_order_are_exact_and_read_in_linear_time(tmp_path, extension, options):
    path = write_test_pattern(tmp_path / f"a.{extension}", 40, "-g", 12, *options.split())
    plans = [type(plan)(**vars(plan) | {"decord": False}) for plan in plan_windows(path, 2, 1)]
    with timeline.open_media(path) as container:
        expected_frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    clear_caches()
    before, faults = DecodeHeartbeat.steps, []
    for plan in np.random.default_rng(0).permutation(plans):
        indices = sorted({plan.first, *plan.frames, plan.last})
        for index, image in zip(indices, read_frames(plan, indices, faults), strict=True):
            assert np.array_equal(image, expected_frames[index])
    # Starting again for each earlier window would read the file ten times.
    assert DecodeHeartbeat.steps - before < 5 * len(expected_frames) and not faults


def test_an_incorrect_seek_falls_back_to_sequential_reading(tmp_path):
    plan = plan_windows(write_test_pattern(tmp_path / "a.ts", 24), 1, 4)[-1]
    (expected,) = read_frames(plan, plan.frames, [])
    clear_caches()
    plan.entries[-1][0] -= 1  # so that counting from this keyframe arrives one frame late
    assert list(read_frames(plan, plan.frames, [])) == [expected]


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts", "vob", "avi", "flv", "wmv"])
def test_window_audio_is_independent_of_read_order(tmp_path, extension):
    noise = "anoisesrc=d=30:seed=1,volume='if(lt(mod(t,8),4),1,0.1)':eval=frame"
    path = str(tmp_path / f"a.{extension}")
    inputs = "-f lavfi -i testsrc2=s=32x32:d=200 -f lavfi -i".split()
    ffmpeg(*inputs, noise, "-g", 25, "-ar", 44100, path)
    plans = plan_windows(path, 1, 4)
    before = DecodeHeartbeat.steps
    windows = [read_sound(plan, plan.start, plan.end, []) for plan in plans]
    # The audio track ends long before the video track.
    assert DecodeHeartbeat.steps - before < 6 * 200 * 25
    loudness = np.array([samples[8000:-8000].std() for samples in windows[:7]])
    assert loudness[::2].min() > 5 * loudness[1::2].max() > 0 and not np.any(windows[-1])
    clear_caches()
    assert np.array_equal(read_sound(plans[5], 20, 24, []), windows[5])


def test_skipping_non_reference_frames_changes_no_other_frame(tmp_path, monkeypatch):
    path = write_test_pattern(
        tmp_path / "a.mp4", 8, *f"{H264} -x264-params b-adapt=0:bframes=3".split()
    )
    with timeline.open_media(path) as container:
        expected_frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    plan, decode, count = plan_windows(path, 1)[0], frames.decode_packets, itertools.count()
    plan = type(plan)(**vars(plan) | {"decord": False})
    count_frames = lambda *arguments: (f for f in decode(*arguments) if next(count) >= 0)  # noqa: E731
    monkeypatch.setattr(frames, "decode_packets", count_frames)
    clear_caches()
    list(read_frames(plan, [len(expected_frames) - 1], []))
    assert next(count) < 0.6 * len(expected_frames)
    rng = np.random.default_rng(0)
    for _ in range(20):  # each reading goes on from where the last one stopped, if it can
        indices = np.unique(rng.integers(len(expected_frames)) + rng.integers(9, size=4)) % len(
            expected_frames
        )
        for index in indices.tolist():
            assert np.array_equal(*read_frames(plan, [index], []), expected_frames[index])
