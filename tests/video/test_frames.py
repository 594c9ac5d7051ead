import dataclasses
import json
import shutil

import numpy as np
import pytest
from ffmpeg import decode_with_ffmpeg, ffmpeg, write_test_pattern
from PIL import Image

from capmill.video import frames
from capmill.video.container import VideoDecodeError, open_media
from capmill.video.frames import read_frames
from capmill.video.plan import plan_windows
from capmill.video.views import View, decode_views


def read_pixels(plan, indices, faults=None):
    return np.stack(
        [np.asarray(p) for p in read_frames(plan, indices, [] if faults is None else faults)]
    )


def read_frame_number(pixels):
    height, width, _ = pixels.shape
    cells = [pixels[height // 8, int((bit + 0.5) * width / 10)].mean() > 128 for bit in range(10)]
    return sum(int(cell) << bit for bit, cell in enumerate(cells))


@pytest.mark.parametrize("decord", [True, False])
def test_edge_case_files_match_ffmpeg(data, monkeypatch, decord):
    if not decord:
        monkeypatch.setattr(frames, "find_spec", lambda name: None)
    for name, expected in json.loads((data / "awkward/expected.json").read_text()).items():
        path, faults = str(data / "awkward" / name), []
        if not expected:
            with pytest.raises(VideoDecodeError):
                plan_windows(path, 8)
            continue
        (plan,) = plan_windows(path, 12)
        indices = sorted(set(plan.frames))
        pixels = read_pixels(plan, indices, faults)
        damaged = name.startswith(("truncated", "hole"))
        assert bool(plan.faults + faults) == damaged, name
        if not damaged:
            assert plan.last + 1 == len(expected), name
            assert [read_frame_number(p) for p in pixels] == [expected[i] for i in indices], name
            assert pixels.shape[2] / pixels.shape[1] == pytest.approx(4 / 3, abs=0.01), name
            assert (pixels[:, -5, 5, 0] > 200).all() and (pixels[:, -5, 5, 1] < 60).all(), name


def test_real_clips_give_ffmpegs_pixels(data):
    for path in [*data.glob("msvd/videos/*"), *sorted(data.glob("msrvtt-audio/*"))[:3]]:
        (plan,) = plan_windows(str(path), 6)
        actual = read_pixels(
            dataclasses.replace(plan, size=list(read_coded_size(path))), plan.frames
        )
        assert (
            np.abs(
                actual.astype(int) - decode_with_ffmpeg(path, plan.frames, read_coded_size(path))
            ).max()
            <= 1
        ), path


def read_coded_size(path):
    with open_media(str(path)) as container:
        decoder = container.streams.video[0].codec_context
        return decoder.width, decoder.height


def test_decord_and_pyav_give_identical_pixels(data):
    pytest.importorskip("decord")
    for path in sorted(data.glob("msrvtt-mini/videos/*"))[:12]:
        (plan,) = plan_windows(str(path), 8)
        assert frames.can_use_decord(plan)
        assert (
            read_pixels(plan, plan.frames)
            == read_pixels(dataclasses.replace(plan, decord=False), plan.frames)
        ).all()


def test_points_are_the_middles_of_equal_spans_of_time(tmp_path):
    (plan,) = plan_windows(write_test_pattern(tmp_path / "even.mp4", 4), 4)
    assert (plan.times, plan.frames) == ([0.5, 1.5, 2.5, 3.5], [12, 37, 62, 87])
    # 50 frames in the first two seconds, then one frame in five.
    path = write_test_pattern(
        tmp_path / "uneven.mkv",
        4,
        "-vf",
        "select='lt(n,50)+not(mod(n,5))+eq(n,99)'",
        "-vsync",
        "vfr",
    )
    assert plan_windows(path, 4)[0].frames == [12, 37, 52, 57]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("closed.mp4", ["-g", "20"]),
        ("open.mp4", ["-x264-params", "open-gop=1:keyint=20"]),
        ("refresh.mp4", ["-x264-params", "intra-refresh=1:keyint=20"]),
        ("stream.ts", ["-c:v", "libx264", "-g", "20"]),
        ("reordered.avi", ["-c:v", "libx264", "-g", "20"]),
    ],
)
def test_random_access_matches_sequential_decoding(tmp_path, name, options):
    path, rng = write_test_pattern(tmp_path / name, 8, *options), np.random.default_rng(0)
    plan = dataclasses.replace(plan_windows(path, 1)[0], decord=False)
    expected_frames = np.frombuffer(
        ffmpeg("-i", path, "-vsync", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"),
        np.uint8,
    ).reshape(-1, 64, 96, 3)
    for _ in range(6):
        indices = sorted(rng.choice(200, 5, replace=False).tolist())
        assert np.abs(read_pixels(plan, indices).astype(int) - expected_frames[indices]).max() <= 1


def test_windows_cover_the_video_and_a_short_remainder_joins_the_last(tmp_path):
    plans = plan_windows(write_test_pattern(tmp_path / "long.mp4", 6.4), 2, every=2)
    assert [(p.start, round(p.end, 2), p.first, p.last) for p in plans] == [
        (0, 2, 0, 49),
        (2, 4, 50, 99),
        (4, 6.4, 100, 159),
    ]


def test_a_colon_in_a_relative_name_is_no_protocol(here):
    shutil.move(write_test_pattern(here / "a.mp4"), "take:1.mp4")
    assert len(read_pixels(plan_windows("take:1.mp4", 2)[0], [3, 9])) == 2


def test_clips_repeat_the_edges_and_follow_the_frame_rate(tmp_path):
    (plan,) = plan_windows(write_test_pattern(tmp_path / "a.mp4", 1), 2)
    assert View(32, 32, frames=16).get_frame_indices(plan)[0].tolist() == [0, 0, *range(14)]
    assert View(32, 32, frames=4, gap=0.2).get_frame_indices(plan).tolist() == [
        [0, 1, 6, 11],
        [8, 13, 18, 23],
    ]
    (one, clip), _ = decode_views(plan, [View(32, 32), View(32, 32, frames=4, gap=0.2)])
    assert clip.shape == (2, 4, 32, 32, 3) and (clip[:, 2] == one[:, 0]).all()


@pytest.mark.parametrize("size", [(320, 240), (298, 224), (121, 333), (50, 40)])
def test_crop_image_matches_torchvision(size):
    from torchvision.transforms import functional

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    expected = np.asarray(functional.center_crop(functional.resize(image, 256), 224))
    assert np.abs(View(256, 224).crop_image(image).astype(int) - expected).max() <= 1
