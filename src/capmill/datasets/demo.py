"""The built-in dataset `demo`: coloured shapes that move, some of them with a beep."""

import csv
import itertools
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

from capmill.storage.files import write_atomically

DIRECTORY = Path("data/demo")
COLOURS = {
    "red": (220, 45, 40),
    "green": (40, 170, 70),
    "blue": (45, 90, 230),
    "yellow": (240, 205, 30),
}
# These are rare, so their names are the low-frequency words that RSFD is meant to learn.
RARE_COLOURS = {
    "purple": (135, 50, 180),
    "orange": (250, 135, 20),
    "pink": (250, 130, 190),
    "black": (25, 25, 25),
}
SHAPES = {"circle": ["ball", "disc"], "square": ["box", "block"], "triangle": ["wedge"]}
MOTIONS = {
    "slides": [
        "slides sideways",
        "is sliding sideways",
        "slides across the floor",
        "glides sideways",
    ],
    "bounces": [
        "bounces up and down",
        "is bouncing up and down",
        "bounces on the floor",
        "hops up and down",
    ],
    "grows": ["grows bigger", "is growing bigger", "grows in the air", "swells and grows"],
}
SIZE, RATE, SECONDS, SOUND_RATE = 128, 8, 2, 16_000


def draw_demo(directory: Path = DIRECTORY) -> None:
    rng = random.Random(0)
    clips = _generate_clips(rng)
    with write_atomically(directory) as temporary:
        (temporary / "videos").mkdir(parents=True)
        with (temporary / "captions.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["video", "caption", "split"])
            for index, ((colour, shape, motion), split) in enumerate(clips):
                name, has_beep = f"{index:03}-{colour}-{shape}-{motion}", rng.random() < 0.3
                images = draw_clip(colour, shape, motion, rng)
                sound = generate_tone(rng.uniform(500, 900)) if has_beep else None
                write_video(temporary / "videos" / f"{name}.mp4", images, sound)
                for caption in _generate_captions(colour, shape, motion, has_beep, rng):
                    writer.writerow([name, caption, split])


def _generate_clips(rng: random.Random) -> list[tuple[tuple[str, str, str], str]]:
    """((colour, shape, motion), split) for 116 training, 22 validation and 22 test clips."""
    combinations = list(itertools.product(COLOURS, SHAPES, MOTIONS))
    held_out = rng.sample(combinations, len(combinations))
    clips = [(attributes, "train") for attributes in combinations * 3]
    clips += zip(held_out, itertools.cycle(["test", "val"]))
    # A rare colour is tested on a shape and motion that training has not shown it with.
    pairs = itertools.cycle(itertools.product(SHAPES, MOTIONS))
    for split in ("train", "train", "val", "test"):
        clips += [((colour, *next(pairs)), split) for colour in RARE_COLOURS]
    return clips


def _generate_captions(
    colour: str, shape: str, motion: str, has_beep: bool, rng: random.Random
) -> list[str]:
    default_phrase, *phrases = MOTIONS[motion]
    captions = [f"a {colour} {shape} {default_phrase}"] * 2 + [f"a {colour} {shape} {phrases[0]}"]
    for _ in range(3):
        noun = rng.choice([shape, *SHAPES[shape]])
        captions.append(f"{rng.choice(['a', 'the', 'one'])} {colour} {noun} {rng.choice(phrases)}")
    return [f"{text} and beeps" if has_beep and i != 5 else text for i, text in enumerate(captions)]


def draw_clip(colour: str, shape: str, motion: str, rng: random.Random) -> list[Image.Image]:
    scale = 3  # supersampling factor, for antialiasing
    side, floor = SIZE * scale, 0.86
    background = tuple(rng.randint(222, 242) for _ in range(3))
    fill = tuple(channel + rng.randint(-15, 15) for channel in (COLOURS | RARE_COLOURS)[colour])
    radius, centre, phase = rng.uniform(0.13, 0.17), rng.uniform(0.4, 0.6), rng.random()
    direction = rng.choice([-1, 1])
    images = []
    for time in np.linspace(0, 1, RATE * SECONDS):
        x, y, r = centre, floor - radius, radius
        if motion == "slides":
            x = 0.5 + direction * (time - 0.5) * 0.6
        elif motion == "bounces":
            y -= 0.5 * abs(math.sin(math.pi * (1.5 * time + phase)))
        else:
            y, r = 0.42, 0.08 + time * 1.8 * radius
        image = Image.new("RGB", (side, side), background)
        canvas = ImageDraw.Draw(image)
        canvas.rectangle((0, floor * side, side, side), (110, 110, 110))
        left, top, right, bottom = (side * edge for edge in (x - r, y - r, x + r, y + r))
        if shape == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), (side * x, top)], fill)
        else:
            draw = canvas.ellipse if shape == "circle" else canvas.rectangle
            draw((left, top, right, bottom), fill)
        images.append(image.reduce(scale))
    return images


def generate_tone(pitch: float) -> np.ndarray:
    time = np.arange(SOUND_RATE * SECONDS) / SOUND_RATE
    return (0.4 * np.sin(2 * np.pi * pitch * time) * (time % 0.5 < 0.3)).astype(np.float32)


def write_video(path: Path, images: Iterable[Image.Image], sound: np.ndarray | None) -> None:
    with av.open(str(path), "w") as container:
        options = {"threads": "1"}
        video: Any = container.add_stream("libx264", RATE, options, width=SIZE, height=SIZE)
        if sound is not None:
            audio: Any = container.add_stream("aac", SOUND_RATE, layout="mono")
        for image in images:
            container.mux(video.encode(av.VideoFrame.from_image(image)))
        container.mux(video.encode())
        if sound is not None:
            frame = av.AudioFrame.from_ndarray(sound[None], format="fltp", layout="mono")
            frame.sample_rate, frame.pts = SOUND_RATE, 0
            container.mux(audio.encode(frame))
            container.mux(audio.encode())
