"""A project with generated videos in MSR-VTT's format, and random weights in real architectures."""

import csv
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import av
import numpy as np
import yaml

from benchmarks.random_inputs import make_random_captions, write_random_weights
from capmill.settings.machine import count_usable_cores

_WIDTH, _HEIGHT, _FRAME_RATE, _SAMPLE_RATE = 320, 240, 30, 16_000


@dataclass(frozen=True)
class Scale:
    video_count: int
    seconds: int
    points: int
    image: str  # RSFD's backbones
    motion: str
    vmsg_image: str
    vmsg_streams: tuple[str, ...]
    is_tiny: bool


FULL = Scale(
    192,
    15,
    30,
    "resnet101",
    "slow_r50",
    "resnet152",
    ("image", "motion", "category", "audio"),
    False,
)
TINY = Scale(8, 1, 2, "resnet18", "resnet18", "resnet18", ("image", "motion"), True)


def write_video(path: Path, seconds: int) -> None:
    """A texture that pans, so that it takes about the bit rate of real footage, with noise as sound."""
    rng, frame_count = np.random.default_rng(int(path.stem)), seconds * _FRAME_RATE
    cells = rng.integers(0, 224, (_HEIGHT // 8, (_WIDTH + 2 * frame_count) // 8 + 1, 3), np.uint8)
    texture = cells.repeat(8, 0).repeat(8, 1)
    texture += rng.integers(0, 32, texture.shape, np.uint8)
    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "threads": "1"}
        video = container.add_stream("libx264", _FRAME_RATE, options, width=_WIDTH, height=_HEIGHT)
        audio = container.add_stream("aac", _SAMPLE_RATE, layout="mono")
        for index in range(frame_count):
            pixels = np.ascontiguousarray(texture[:, 2 * index : 2 * index + _WIDTH])
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        samples = rng.normal(0, 0.1, (1, seconds * _SAMPLE_RATE)).astype(np.float32)
        sound = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        sound.sample_rate = _SAMPLE_RATE
        container.mux([*audio.encode(sound), *audio.encode(), *video.encode()])


def create_project(directory: Path, scale: Scale, device: str) -> list[Path]:
    """Return the videos' paths. The dataset is named `generated`."""
    directory.mkdir(parents=True)  # an existing project's config.yaml would be overwritten
    subprocess.run(
        [sys.executable, "-m", "capmill", "init", directory], check=True, capture_output=True
    )
    (directory / "videos").mkdir()
    paths = [directory / f"videos/{number}.mp4" for number in range(scale.video_count)]
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        list(pool.map(partial(write_video, seconds=scale.seconds), paths))
    splits = ["train", "train", "val", "test"] * scale.video_count
    with (directory / "captions.csv").open("w", newline="") as file:
        clips = zip(paths, make_random_captions(), splits, strict=False)
        rows = [(path.stem, text, split) for path, texts, split in clips for text in texts]
        csv.writer(file).writerows([("video", "caption", "split"), *rows])
    weights = {}
    for name in {scale.image, scale.motion, scale.vmsg_image}:
        (weights_directory := directory / "weights" / name).mkdir(parents=True)
        weights[name] = write_random_weights(name, weights_directory).path
    recipe = {"training": {"epochs": 1}, "network": {"width": 32} if scale.is_tiny else {}}
    dataset = {"videos": "videos", "captions": "captions.csv", "features": "generated"}
    dataset["recipes"] = {"rsfd": recipe, "vmsg": recipe | {"streams": list(scale.vmsg_streams)}}
    feature_set = {
        "points": scale.points,
        "streams": {"image": scale.image, "motion": scale.motion},
        "models": {"vmsg": {"image": scale.vmsg_image}},
    }
    config = {
        "datasets": {"generated": dataset},
        "feature_sets": {"generated": feature_set},
        "weights": weights,
        "machine": {"device": device},
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return paths
