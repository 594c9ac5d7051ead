import json

import numpy as np
import pytest
from ffmpeg import write_test_pattern
from PIL import Image
from pydantic import TypeAdapter

from capmill.datasets.matching import list_video_files
from capmill.video.container import VideoDecodeError, check_readable, is_frame_directory
from capmill.video.plan import FramePlan, compute_feature_key, plan_spans, plan_windows
from capmill.video.sound import SoundView
from capmill.video.timeline import read_timeline
from capmill.video.views import View, decode_views

CONTENT = "0123456789abcdef" * 2


def test_each_span_is_clipped_or_rejected_independently(tmp_path):
    path = write_test_pattern(tmp_path / "a.mp4", 4)
    spans = [(None, None), (1, 2), (3, 4.5), (2, 2), (3, 1), (4, 5), (9, None), (1, float("nan"))]
    whole, middle, overrun, *errors = plan_spans(path, 2, spans)
    assert whole == plan_windows(path, 2)[0] and read_timeline(path).duration == 4
    assert (middle.frames, middle.first, middle.last) == ([31, 43], 25, 49)
    assert (overrun.end, overrun.frames, overrun.last) == (4, [81, 93], 99)
    assert all(isinstance(error, VideoDecodeError) for error in errors)
    assert "ends at 4 s" in str(errors[2])
    assert TypeAdapter(FramePlan).validate_json(json.dumps(vars(middle)), strict=True) == middle


def test_only_a_segment_has_its_own_feature_key(tmp_path):
    spans = [(None, None), (0, 9), (0, 1), (0.0, 1.0), (1, 2)]
    plans = plan_spans(write_test_pattern(tmp_path / "a.mp4"), 2, spans)
    whole, overrun, first, again, second = (compute_feature_key(CONTENT, plan) for plan in plans)
    assert whole == overrun == CONTENT and first == again
    assert len({whole, first, second}) == 3 and len(first) == 32


def test_a_directory_of_images_is_a_video_in_numeric_order(tmp_path):
    for number in range(50):
        Image.new("RGB", (8, 6), (number, 0, 0)).save(tmp_path / f"frame{number}.PNG")
    (tmp_path / "._frame0.png").write_text("left by macOS")
    assert is_frame_directory(tmp_path) and read_timeline(str(tmp_path)).duration == 2
    (plan,) = plan_windows(str(tmp_path), 5)
    (pixels, sound), faults = decode_views(plan, [View(4, 4), SoundView()])
    assert pixels[:, 0, 0, 0, 0].tolist() == [5, 15, 25, 35, 45]
    assert not (plan.has_sound or np.any(sound) or faults)
    Image.new("RGB", (8, 6)).save(tmp_path / "flow_1.png")
    with pytest.raises(VideoDecodeError, match="more than one series"):
        check_readable(str(tmp_path))
    (tmp_path / "clip.mp4").touch()
    assert not is_frame_directory(tmp_path)


@pytest.mark.parametrize("name", ["@eaDir", "#recycle", "$RECYCLE.BIN", ".cache", "other"])
def test_a_frame_directory_may_contain_system_directories(tmp_path, name):
    directory = tmp_path / "clip"
    (directory / name).mkdir(parents=True)
    for number in range(3):
        Image.new("RGB", (8, 6)).save(directory / f"{number}.png")
    expected = [] if name == "other" else [("clip", str(directory))]
    assert list_video_files([str(tmp_path)]) == expected
