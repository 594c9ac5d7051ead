import json
from itertools import pairwise

import numpy as np
import pytest
from ffmpeg import ffmpeg
from PIL import Image

from capmill.cli.main import main
from capmill.video.container import VideoDecodeError
from capmill.video.plan import plan_spans
from capmill.video.shots import find_shots
from capmill.video.timeline import read_timeline


def generate_scene(seed, frames, speed=1, max_colour=256):
    """A slow pan over a smooth random image."""
    colours = np.random.default_rng(seed).integers(0, max_colour, (4, 6, 3), np.uint8)
    wide = np.asarray(Image.fromarray(colours).resize((96, 48), Image.Resampling.BICUBIC))
    return [np.roll(wide, step * speed // 2, 1)[:, :64] for step in range(frames)]


def write_video(path, frames, *options, rate=25):
    raw = path.with_suffix(".rgb")
    np.stack(frames).tofile(raw)
    source = f"-f rawvideo -pix_fmt rgb24 -s 64x48 -r {rate}".split()
    ffmpeg(*source, "-i", raw, "-pix_fmt", "yuv420p", *options, path)
    return str(path)


def get_spans(shots):
    return [(shot.start, shot.end) for shot in shots]


def get_start_times(shots):
    return [shot.start for shot in shots]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("extension", "options"),
    [
        ("mp4", ""),
        ("mp4", "-vf format=gray,format=yuv420p"),
        ("mp4", "-colorspace ycgco"),
        ("mkv", "-output_ts_offset 7 -x264-params scenecut=0:b-adapt=0:bframes=16:b-pyramid=0"),
        ("ts", "-c:v libx264"),
        ("avi", "-c:v libx264"),
        ("mpg", "-bf 2"),
        ("h264", ""),
    ],
)
def test_shots_cover_the_video_and_start_at_its_cuts(tmp_path, extension, options, threads):
    frames = generate_scene(0, 51) + generate_scene(1, 27) + generate_scene(2, 47)
    path = write_video(tmp_path / f"a.{extension}", frames, *options.split())
    shots = find_shots(path, threads)
    assert get_start_times(shots) == pytest.approx([0, 2.04, 3.12], abs=1e-6)
    assert all(one[1] == other[0] for one, other in pairwise(shots))
    assert shots[-1][1] == pytest.approx(read_timeline(path).duration)
    assert not any(
        isinstance(plan, VideoDecodeError) for plan in plan_spans(path, 2, get_spans(shots))
    )


@pytest.mark.parametrize("length", [1, 3, 8])
def test_a_flash_is_no_shot(tmp_path, length):
    flash, first = [np.full((48, 64, 3), 255, np.uint8)] * length, generate_scene(0, 75)
    first[30 : 30 + length] = flash
    shots = find_shots(
        write_video(tmp_path / "a.mp4", flash + first + flash + generate_scene(1, 50) + flash)
    )
    assert get_start_times(shots) == pytest.approx(
        [0, 3 + 1.5 * length / 25], abs=length / 50 + 0.05
    )


def test_a_long_shot_is_divided_evenly(tmp_path):
    path = write_video(tmp_path / "a.mp4", generate_scene(0, 20) + generate_scene(1, 375), rate=5)
    np.testing.assert_allclose(get_spans(find_shots(path)), [(0, 4), (4, 29), (29, 54), (54, 79)])


def test_repeated_frames_make_no_cuts_and_slides_do(tmp_path):
    low_rate_path = write_video(
        tmp_path / "a.mp4", generate_scene(0, 20, speed=16), "-r", 30, rate=5
    )
    assert get_spans(find_shots(low_rate_path)) == [(0, 4)]
    slides = write_video(
        tmp_path / "b.mp4", [generate_scene(seed, 1)[0] for seed in range(4) for _ in range(25)]
    )
    assert get_start_times(find_shots(slides)) == pytest.approx([0, 1, 2, 3], abs=0.05)


def test_a_directory_of_frames_and_a_single_frame(tmp_path):
    for number, pixels in enumerate(generate_scene(0, 30) + generate_scene(1, 20)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    assert get_spans(find_shots(str(tmp_path))) == [(0, 1.2), (1.2, 2)]
    assert get_spans(find_shots(write_video(tmp_path / "a.mp4", generate_scene(0, 1)))) == [
        (0, 0.04)
    ]


def blend_scenes(kind, first, second):
    """One second of transition between two sequences of 25 frames."""
    progress, columns = np.linspace(0, 1, 27)[1:-1, None, None, None], np.arange(64)[:, None] / 64
    if kind == "fade":
        return list(
            np.uint8(
                np.where(progress < 0.5, first * (1 - 2 * progress), second * (2 * progress - 1))
            )
        )
    weight = progress if kind == "dissolve" else columns < progress
    return list(np.uint8(first * (1.0 - weight) + second * weight))


@pytest.mark.parametrize("kind", ["dissolve", "wipe", "fade"])
@pytest.mark.parametrize("lead_seconds", [2, 64])  # the second is at the boundary of two chunks
def test_a_gradual_transition_is_one_boundary_and_in_no_stable_span(tmp_path, kind, lead_seconds):
    first, second = (
        generate_scene(3, 25 * lead_seconds + 25, 1, (250, 200, 120)),
        generate_scene(4, 250, 1, (120, 200, 250)),
    )
    frames = (
        first[:-25] + blend_scenes(kind, np.array(first[-25:]), np.array(second[:25])) + second[25:]
    )
    *earlier, last = find_shots(write_video(tmp_path / "a.mp4", frames, "-preset", "ultrafast"))
    assert len(earlier) == -(-lead_seconds // 30)
    assert last.start == pytest.approx(lead_seconds + 0.5, abs=0.3)
    assert lead_seconds - 0.8 < earlier[-1].stable_end <= lead_seconds + 0.04
    assert lead_seconds + 0.96 <= last.stable_start < lead_seconds + 1.8


@pytest.mark.parametrize("padding", ["pad=200:48:68:0", "pad=64:140:0:46:white"])
def test_borders_hide_no_cut(tmp_path, padding):
    frames = [frame for seed in range(5) for frame in generate_scene(seed, 25)]
    shots = find_shots(write_video(tmp_path / "a.mp4", frames, "-vf", padding))
    assert get_start_times(shots) == pytest.approx([0, 1, 2, 3, 4])


def test_repeated_frames_do_not_split_a_real_handheld_shot(data, tmp_path):
    source = data / "msvd-part/videos/3ftaoFnhTyY_140_150.mp4"
    options = "-vf fps=25,pad=400:224:(ow-iw)/2:0 -preset ultrafast -threads 1".split()
    ffmpeg("-t", 5, "-i", source, *options, tmp_path / "a.mp4")
    assert len(find_shots(str(tmp_path / "a.mp4"))) == 1


def test_the_command_joins_short_shots_to_the_shorter_neighbour(tmp_path, capsys):
    lengths = [100, 25, 60, 100, 25]
    frames = [
        frame for seed, length in enumerate(lengths) for frame in generate_scene(seed, length)
    ]
    path = write_video(tmp_path / "a.mp4", frames)
    assert main(["shots", path, "--json"]) == 0
    assert [row["start"] for row in json.loads(capsys.readouterr().out)] == [0, 4, 5, 7.4, 11.4]
    assert main(["shots", path, "--min-shot", "2", "missing.mp4"]) == 1
    output = capsys.readouterr()
    assert output.out == f"{path}\t0.000\t4.000\n{path}\t4.000\t7.400\n{path}\t7.400\t12.400\n"
    assert "missing.mp4 is not a file" in output.err
    assert find_shots(path, min_seconds=2)[1] == pytest.approx((4, 7.4, 5, 7.4))


def test_a_cut_in_flat_graphics_is_found(tmp_path):
    frames = np.full((50, 48, 64, 3), 230, np.uint8)
    frames[25:] = 220, 230, 240
    for index, frame in enumerate(frames):
        frame[20:30, index : index + 8] = 0
    assert get_start_times(find_shots(write_video(tmp_path / "a.mp4", list(frames)))) == [0, 1]
