import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import SmolVLMForConditionalGeneration

from capmill.features.backbones.pixels import Pixels
from capmill.features.backbones.smolvlm import SmolVlmEncoder
from capmill.runtime.errors import CapmillError

CPU = torch.device("cpu")


def make_random_frames(side):
    return np.random.default_rng(0).integers(0, 256, (2, 1, side, side, 3), np.uint8)


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_visual_tokens_match_transformers(checkpoint, precision, error):
    frames = make_random_frames(512)
    actual = SmolVlmEncoder("smolvlm-500m-512", checkpoint, CPU, precision)(frames, False)[
        "features"
    ]
    model = SmolVLMForConditionalGeneration.from_pretrained(checkpoint).requires_grad_(False)
    pixels = torch.from_numpy(frames[:, 0]).movedim(-1, 1) / 127.5 - 1
    expected = model.model.connector(model.model.vision_model(pixels).last_hidden_state).flatten(1)
    assert np.linalg.norm(actual - expected.numpy()) < error * expected.norm()


def test_a_smaller_frame_gives_fewer_tokens(checkpoint):
    features = SmolVlmEncoder("smolvlm-500m", checkpoint, CPU, "float32")(
        make_random_frames(384), False
    )["features"]
    assert features.shape == (2, 3 * 3 * 32)


def test_corrupt_or_missing_weights_raise_an_error(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "copy")
    (directory / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(CapmillError, match="is damaged"):
        SmolVlmEncoder("smolvlm-500m", directory, CPU, "float32")
    (directory / "model.safetensors").unlink()
    with pytest.raises(CapmillError, match="lack model"):
        SmolVlmEncoder("smolvlm-500m", directory, CPU, "float32")


@pytest.mark.parametrize(
    ("size", "shape"),
    [((1920, 1080), (288, 512)), ((1080, 1920), (512, 288)), ((320, 240), (384, 512))],
)
def test_pixels_preserve_aspect_ratio_within_512(size, shape):
    assert Pixels.view.crop_image(Image.new("RGB", size)).shape == (*shape, 3)
