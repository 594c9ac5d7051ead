"""Resizing frames with torchvision, against Pillow."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from capmill.features.extractor import load_backbone
from capmill.features.resizing import resize_frames, should_resize_on_device
from capmill.features.spec import get_stated_weights
from capmill.settings.features import Stream
from capmill.video.container import VideoDecodeError
from capmill.video.plan import plan_windows
from capmill.video.views import FittedView, FullFrameView, View, decode_views


def assert_close_to_pillow(actual, expected):
    assert actual.shape == expected.shape and actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - expected).max() <= 2


def test_random_sizes_are_within_two_levels_of_pillow():
    rng, tried = np.random.default_rng(0), 0
    while tried < 300:
        width, height, short, other = rng.integers(1, 70, 4).tolist()
        resize = short if rng.random() < 0.5 else (short, other)
        crop = [None, int(rng.integers(1, short + 1)), (short, max(other // 2, 1))][rng.integers(3)]
        view = View(resize, crop, ["bilinear", "bicubic"][rng.integers(2)])
        kept, _ = view.get_crop_window((width, height))
        if kept != view.get_output_size((width, height)) or height - kept[1] > max(
            width - kept[0], 0
        ):
            continue
        # Black and white make the cubic overshoot.
        frames = rng.choice(
            np.uint8([0, 255, *rng.integers(256, size=3)]), (2, 1, height, width, 3)
        )
        expected = np.stack([view.crop_image(Image.fromarray(frame)) for frame in frames[:, 0]])
        cut = resize_frames(view, torch.from_numpy(frames))[:, 0].numpy()
        assert_close_to_pillow(cut, expected)
        tried += 1


@pytest.mark.parametrize(
    ("view", "size", "suits"),
    [
        (View(256, 224), (320, 240), True),
        (View(256, 256, frames=8), (320, 240), True),
        (View(235, 224, "bicubic"), (298, 224), True),
        (View((384, 384), None, "bicubic"), (640, 360), True),
        (View(256, 224), (1920, 1080), False),
        (View(200, 224), (320, 240), False),  # it would need a border
        (View(256, 224, "lanczos"), (320, 240), False),
        (FittedView((256, 256), 224), (320, 240), False),
    ],
)
def test_only_small_frames_of_plain_views_travel_whole(view, size, suits):
    assert should_resize_on_device(view, size) == suits


@pytest.mark.parametrize("name", ["resnet50", "xclip"])
def test_features_move_by_less_than_bfloat16_rounding(data, name):
    weights = get_stated_weights(Stream(backbone=name))
    backbone = load_backbone(weights, torch.device("cpu"), "float32")
    (plan,) = plan_windows(str(min((data / "msrvtt-audio").rglob("*.mp4"))), 8)
    (pillow_frames, full_frames), _ = decode_views(plan, [backbone.view, FullFrameView()])
    resized = resize_frames(backbone.view, torch.from_numpy(full_frames)).numpy()
    expected, actual = (backbone(frames, False)["features"] for frames in (pillow_frames, resized))
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    print(name, errors.max())
    assert errors.max() < 0.01


def test_awkward_videos_are_resized_alike_on_either_path(data):
    view, left_out = View(400, 390, "bicubic", frames=3, gap=0.1), []
    for path in sorted((data / "awkward").glob("[ors]*.m*")):
        try:
            (plan,) = plan_windows(str(path), 4)
        except VideoDecodeError:
            continue
        (expected, whole), _ = decode_views(plan, [view, FullFrameView(frames=3, gap=0.1)])
        if plan.has_one_size:
            assert whole.shape[3:1:-1] == plan.upright_size
            assert_close_to_pillow(resize_frames(view, torch.from_numpy(whole)).numpy(), expected)
        else:
            left_out.append(path.name)
    assert set(left_out) <= {"size_change.mkv"}
    assert not replace(plan, reshaped=[[48, 64, 48, 64]]).has_one_size
    assert not replace(plan, path=str(data)).has_one_size
