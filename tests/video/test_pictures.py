"""Frames match a player's output, and only videos that need a fix get a new feature key."""

import struct

import av
import numpy as np
import pytest
from ffmpeg import decode_with_ffmpeg, ffmpeg, write_test_pattern
from PIL import Image

from capmill.cli import frames as command
from capmill.runtime.errors import CapmillError
from capmill.video import frames
from capmill.video.container import VideoDecodeError
from capmill.video.frames import read_frames
from capmill.video.plan import compute_feature_key, plan_windows
from capmill.video.views import View, decode_views

BARS = np.array([[200, 50, 50], [50, 160, 60], [40, 60, 180], [128, 128, 128], [255, 255, 255]])


def read_point_images(path, points=1):
    """The images at the points, and whether the video keeps its content's digest as its key."""
    (plan,) = plan_windows(str(path), points)
    images = [np.asarray(image, int) for image in read_frames(plan, plan.frames, [])]
    return images, compute_feature_key("content", plan) == "content"


@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_orientation_is_ffmpegs(tmp_path, x_sign, y_sign, transposed):
    def pack_matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    path = tmp_path / "a.mp4"
    write_test_pattern(path, 0.2)
    before, _, after = path.read_bytes().rpartition(
        pack_matrix(1, 0, 0, 1)
    )  # the track's is the last
    a, b, c, d = (0, x_sign, y_sign, 0) if transposed else (x_sign, 0, 0, y_sign)
    path.write_bytes(before + pack_matrix(a, b, c, d) + after)
    (actual,), keeps_key = read_point_images(path)
    (reference,) = decode_with_ffmpeg(path, [2], (64, 96) if transposed else (96, 64))
    assert np.abs(actual - reference).max() <= 1
    assert keeps_key == (a * d - b * c > 0)


@pytest.mark.parametrize(
    ("transfer", "matrix"),
    [("arib-std-b67", "bt2020nc"), ("smpte2084", "bt2020nc"), ("smpte2084", "ictcp")],
)
def test_tone_mapping_recovers_the_source_colours(tmp_path, transfer, matrix):
    Image.fromarray(np.uint8([BARS]).repeat(32, 0).repeat(32, 1)).save(tmp_path / "bars.png")
    convert = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m={matrix}:r=tv:npl=203"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace {matrix} -crf 0"
    path = tmp_path / "hdr.mov"
    ffmpeg("-i", tmp_path / "bars.png", "-vf", f"{convert},format=yuv420p10le", *tags.split(), path)
    (image,), keeps_key = read_point_images(path)
    *colours, white = image[16, 16::32]
    assert np.abs(colours - BARS[:-1]).max() <= 12
    assert white.min() >= 232 and np.ptp(white) <= 3
    assert not keeps_key


@pytest.mark.parametrize("matrix", range(18))
def test_every_colour_matrix_decodes_as_in_ffmpeg(tmp_path, matrix):
    path = write_test_pattern(
        tmp_path / "a.mp4", 0.2, "-bsf:v", f"h264_metadata=matrix_coefficients={matrix}"
    )
    (actual,), keeps_key = read_point_images(path)
    assert keeps_key and actual.shape == (64, 96, 3)
    if matrix not in (12, 13, 14):  # which ffmpeg takes for BT.601, wide though they are
        assert np.abs(actual - decode_with_ffmpeg(path, [2], (96, 64))[0]).max() <= 2


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4"])
def test_tags_that_are_not_utf8_change_nothing(tmp_path, suffix):
    clean, tagged = tmp_path / f"clean{suffix}", tmp_path / f"tagged{suffix}"
    write_test_pattern(clean, 0.2, "-metadata", "title=Caf?", "-metadata:s:v", "title=Caf?")
    assert b"Caf?" in clean.read_bytes()
    tagged.write_bytes(clean.read_bytes().replace(b"Caf?", "Café".encode("latin-1")))
    assert np.array_equal(read_point_images(tagged)[0], read_point_images(clean)[0])


def test_a_conversion_error_raises_video_decode_error(tmp_path, monkeypatch):
    def raise_error(frame):
        raise av.FFmpegError(95, "Operation not supported")

    path = write_test_pattern(tmp_path / "a.avi", 0.2)
    monkeypatch.setattr(frames, "convert_to_rgb", raise_error)
    with pytest.raises(VideoDecodeError, match="not supported"):
        read_point_images(path)


@pytest.mark.parametrize(
    ("flags", "red"),
    [(("0", "default"), True), (("default", "0"), False), (("default",) * 2, True)],
)
def test_the_default_track_is_shown_and_among_equals_the_largest(tmp_path, flags, red):
    inputs = "-f lavfi -i color=blue:s=32x24:d=0.04 -f lavfi -i color=red:s=64x48:d=1 -map 0 -map 1"
    ffmpeg(
        *inputs.split(), "-disposition:0", flags[0], "-disposition:1", flags[1], tmp_path / "a.mkv"
    )
    (image,), keeps_key = read_point_images(tmp_path / "a.mkv")
    assert image.shape[:2] == ((48, 64) if red else (24, 32))
    assert image[0, 0].argmax() == (0 if red else 2) and keeps_key != red


@pytest.mark.parametrize(
    ("last_duration", "duration", "red_count"), [(3000, 3.9, 3), (100, 1.0, 0), (20, 0.92, 0)]
)
def test_the_last_gif_frame_keeps_its_duration(tmp_path, last_duration, duration, red_count):
    first, *rest = (Image.new("RGB", (16, 16), (0, 0, 255 - step)) for step in range(9))
    rest.append(Image.new("RGB", (16, 16), "red"))
    first.save(
        tmp_path / "a.gif", save_all=True, append_images=rest, duration=[100] * 9 + [last_duration]
    )
    assert plan_windows(str(tmp_path / "a.gif"), 4)[0].end == pytest.approx(duration)
    images, keeps_key = read_point_images(tmp_path / "a.gif", 4)
    assert [image[0, 0].argmax() for image in images] == [2] * (4 - red_count) + [0] * red_count
    assert keeps_key == (last_duration == 100)


@pytest.mark.parametrize(
    ("extension", "codec"),
    [
        ("webm", "libvpx"),
        ("webm", "libvpx-vp9"),
        ("webm", "libaom-av1 -cpu-used 8"),
        ("mp4", "libx264 -x264-params repeat-headers=1"),
        ("mkv", "libx265 -x265-params repeat-headers=1"),
        ("mov", "prores"),
        ("ts", "libx264"),
    ],
)
def test_aspect_ratio_is_preserved_when_the_frame_size_changes(tmp_path, extension, codec):
    for part, size in enumerate(["160x90", "90x160"]):
        source = f"color=s={size}:d=0.2,drawbox=20:20:40:40:white:fill"
        ffmpeg(
            "-f", "lavfi", "-i", source, "-c:v", *codec.split(), tmp_path / f"{part}.{extension}"
        )
    (tmp_path / "list").write_text(f"file 0.{extension}\nfile 1.{extension}\n")
    path = tmp_path / f"turned.{extension}"
    ffmpeg("-f", "concat", "-i", tmp_path / "list", "-c", "copy", path)
    images, keeps_key = read_point_images(path, 2)
    assert [image.shape[:2] for image in images] == [(90, 160), (160, 90)] and not keeps_key
    (uncropped,), _ = decode_views(plan_windows(str(path), 2)[0], [View(90, None)])
    for image in [*images, *uncropped[:, 0]]:
        square = image[..., 0] > 128
        assert square.any(0).sum() == pytest.approx(square.any(1).sum(), abs=1)


def test_a_broadcast_that_changes_size_but_not_shape_keeps_its_key(tmp_path):
    options = "-aspect 16:9 -c:v libx264 -f mpegts -".split()
    sources = [f"color=s={size}:d=0.4" for size in ["96x72", "160x90"]]
    parts = [ffmpeg("-f", "lavfi", "-i", source, *options) for source in sources]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    images, keeps_key = read_point_images(tmp_path / "a.ts", 2)
    assert keeps_key and [image.shape[:2] for image in images] == [(72, 128)] * 2


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("size", [(64, 64), (64, 48), (33, 70)])
def test_crop_image_matches_timm(mode, crop_pct, size):
    from timm.data import create_transform

    from capmill.features.backbones.timm_image import build_timm_view

    config = {"input_size": (3, *size), "crop_pct": crop_pct, "crop_mode": mode}
    config |= {"interpolation": "bicubic", "mean": (0.5, 0.4, 0.3)}
    transform, rng = create_transform(**config, normalize=False), np.random.default_rng(0)
    for shape in [(120, 160), (161, 90), (50, 50)]:
        image = Image.fromarray(rng.integers(64, 192, (*shape, 3), np.uint8))
        expected = transform(image).permute(1, 2, 0).numpy()
        assert np.abs(build_timm_view(config).crop_image(image).astype(int) - expected).max() <= 2


def test_saving_frames_never_overwrites_another_file(tmp_path):
    path, out = write_test_pattern(tmp_path / "a.mp4", 0.08), tmp_path / "out"
    lines, _ = command.save_frames(path, 4, out)
    saved = {file.name: file.read_bytes() for file in out.iterdir()}
    (out / "0000.png").unlink()
    assert command.save_frames(path, 4, out) == (lines, []) and len(saved) == 4
    assert {file.name: file.read_bytes() for file in out.iterdir()} == saved
    (out / "0000.png").unlink()
    (out / "0003.png").write_text("mine")
    with pytest.raises(CapmillError, match=r"0003\.png is already there.*another directory"):
        command.run(path, 4, out)
    assert (out / "0003.png").read_text() == "mine" and not (out / "0000.png").exists()
