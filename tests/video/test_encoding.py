"""Encoded clips, decoded by the ffmpeg program."""

import json
import subprocess
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from ffmpeg import ffmpeg, write_test_pattern

from capmill.settings.collection import EncodingSettings
from capmill.video.encoding import encode_clip
from capmill.video.timeline import read_timeline


def probe_streams(path):
    command = ["ffprobe", "-v", "error", "-show_streams", "-of", "json", path]
    return json.loads(subprocess.check_output(command))["streams"]


def decode_all_frames(path, size=(160, 120)):
    options = f"-s {size[0]}x{size[1]} -vsync passthrough -f rawvideo -pix_fmt rgb24".split()
    return np.frombuffer(ffmpeg("-i", path, *options, "-"), np.uint8).reshape(-1, *size[::-1], 3)


def test_cuts_of_awkward_files_are_exact_and_upright(data, tmp_path):
    expected, target = json.loads((data / "awkward/expected.json").read_text()), tmp_path / "a.mp4"
    names = [
        n
        for n, frames in expected.items()
        if len(frames) > 8 and not n.startswith(("truncated", "hole"))
    ]
    assert len(names) > 35
    for name in names:
        path, numbers = str(data / "awkward" / name), expected[name]
        timeline, first, stop = read_timeline(path), len(numbers) // 3, 2 * len(numbers) // 3
        span = (timeline.times[[first, stop]] + timeline.offset).round(3).tolist()
        encode_clip(path, span, target, EncodingSettings())
        frames, video = decode_all_frames(target), probe_streams(target)[0]
        assert ((frames[:, 15, 8::16, 1] > 128) @ 2 ** np.arange(10)).tolist() == numbers[
            first:stop
        ], name
        assert video["width"] / video["height"] == pytest.approx(4 / 3, abs=0.04), name
        assert float(video["duration"]) == pytest.approx(span[1] - span[0], abs=0.003), name


@pytest.mark.parametrize("start", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts"])
def test_sound_stays_in_sync(tmp_path, start, extension):
    picture = "color=black:s=64x48:r=25:d=6,drawbox=c=white:t=fill:enable='gte(mod(t,1),0.59)'"
    sound = "aevalsrc='sin(4000*t)*gte(mod(t,1),0.6)|0':s=44100:d=6"
    path, target = tmp_path / f"a.{extension}", tmp_path / "clip.mp4"
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        picture,
        "-f",
        "lavfi",
        "-i",
        sound,
        "-c:v",
        "libx264",
        "-c:a",
        "aac",
        path,
    )
    encode_clip(str(path), (start, start + 1), target, EncodingSettings())
    samples = np.frombuffer(ffmpeg("-i", target, "-f", "f32le", "-"), np.float32).reshape(-1, 2)
    assert (decode_all_frames(target).mean((1, 2, 3)) > 128).argmax() == 15
    assert 0.1 + (np.abs(samples[4800:, 0]) > 0.5).argmax() / 48_000 == pytest.approx(0.6, abs=0.03)
    assert np.abs(samples[:, 1]).max() < 0.01


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (96, 128, "25/1", "25")),
        ({"size": 48, "fps": 16}, (48, 64, "16/1", "16")),
        ({"size": 500, "fps": 50}, (96, 128, "50/1", "50")),
        ({"size": (32, 32)}, (32, 32, "25/1", "25")),
        ({"crop_bars": True}, (96, 64, "25/1", "25")),
    ],
)
def test_size_rate_and_bars(tmp_path, settings, expected):
    path = write_test_pattern(tmp_path / "a.mp4", 3, "-vf", "pad=96:128:0:32")
    encode_clip(path, (1, 2), tmp_path / "b.mp4", EncodingSettings(**settings))
    (video,) = probe_streams(tmp_path / "b.mp4")
    assert (
        tuple(video[key] for key in ("width", "height", "avg_frame_rate", "nb_frames")) == expected
    )


@pytest.mark.parametrize("size", [None, (96, 64)])  # without and with a conversion to RGB
@pytest.mark.parametrize(
    "options",
    [
        "",
        "-vf scale=out_color_matrix=bt709 -colorspace bt709",
        "-pix_fmt yuvj420p",
        "-c:v png -pix_fmt rgb24",
    ],
)
def test_colours_are_kept(tmp_path, size, options):
    path = tmp_path / "a.mov"
    ffmpeg("-f", "lavfi", "-i", "color=0xd03c28:s=96x64:d=1", *options.split(), path)
    encode_clip(str(path), (0, 1), tmp_path / "b.mp4", EncodingSettings(size=size))
    source, clip = (decode_all_frames(p).mean((0, 1, 2)) for p in (path, tmp_path / "b.mp4"))
    assert clip == pytest.approx(source, abs=4)


def test_a_full_disk_is_not_taken_for_an_unreadable_clip(tmp_path, monkeypatch):
    path = write_test_pattern(tmp_path / "a.mp4")
    monkeypatch.setattr(
        "capmill.video.encoding.write_atomically", lambda _: nullcontext(Path("/dev/full"))
    )
    with pytest.raises(OSError, match="No space"):
        encode_clip(path, (0, 1), tmp_path / "b.mp4", EncodingSettings())
