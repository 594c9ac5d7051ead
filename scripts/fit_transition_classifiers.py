"""`python -m scripts.fit_transition_classifiers DATA` fits the weights of shot detection.

It joins thumbnails of the training clips of msvd-part and dream-part with generated cuts, dissolves
and wipes. The same clips alone, also at higher speeds, are the negatives.
"""

import json
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from benchmarks.shot_clips import find_first_shot_seconds, list_split_videos
from capmill.video import blends
from capmill.video.container import open_media, select_video_stream
from capmill.video.cuts import find_cut_candidates
from capmill.video.thumbnails import ThumbnailReader, downscale_thumbnails
from capmill.video.transition_classifier import WEIGHTS_FILE, compute_window_features

RATE, SEQUENCE_COUNT, STEP_COUNT, HIDDEN_WIDTH = 15, 15_000, 15_000, 64
Example = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, labels and half lengths


def read_thumbnails(path: Path, seconds: float = np.inf) -> np.ndarray:
    """At RATE frames a second."""
    with open_media(str(path)) as container:
        reader = ThumbnailReader(select_video_stream(container), 1, False)
        times, frames = zip(*reader.read_thumbnails(), strict=True)
    steps = np.arange(times[0], min(times[-1], seconds - 0.1), 1 / RATE) + 1e-3
    return downscale_thumbnails(np.stack(frames))[np.searchsorted(times, steps) - 1]


def draw_pan(clips: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """A steady pan over an enlarged frame or smooth colours, in which motion resembles a blend."""
    clip = clips[rng.integers(len(clips))]
    colours = rng.integers(0, 256, (rng.integers(2, 8), rng.integers(3, 12), 3), np.uint8)
    image = Image.fromarray(clip[rng.integers(len(clip))] if rng.random() < 0.5 else colours)
    image, speed = image.resize((96, 54), Image.Resampling.BICUBIC), rng.uniform(0.02, 0.6)
    (x0, y0), (x1, y1) = rng.uniform(0, [63, 35], (2, 2))
    path = np.linspace(
        [x0, y0], [x1, y1], int(np.clip(np.hypot(x1 - x0, y1 - y0) / speed, 30, 200))
    )
    return np.stack([image.resize((32, 18), box=(x, y, x + 32, y + 18)) for x, y in path.tolist()])


def draw_animation(rng: np.random.Generator) -> np.ndarray:
    """An ellipse that moves and grows on a flat background."""
    y, x = np.mgrid[-9:9, -16:16][:, None, ..., None]
    states = np.linspace(*rng.uniform([-8, -5, 2], [8, 5, 7], (2, 3)), rng.integers(20, 90))
    centre_x, centre_y, radius = states.T[..., None, None, None]
    mask = (radius - np.hypot((x - centre_x) * rng.uniform(0.5, 1), y - centre_y)).clip(0, 1)
    return (mask * rng.uniform(0, 255, 3) + (1 - mask) * rng.choice([20, 45, 128, 235])).astype(
        np.uint8
    )


def draw_excerpt(clips: list[np.ndarray], length: int, rng: np.random.Generator) -> np.ndarray:
    """A random excerpt with random speed, direction, mirroring, colour order and exposure drift."""
    clip = clips[rng.integers(len(clips))]
    indices = (rng.uniform(0, 2 * len(clip)) + np.arange(length) * rng.uniform(0.6, 1.6)).astype(
        int
    )
    excerpt = np.concatenate([clip, clip[::-1]])[indices % (2 * len(clip))].astype(np.float32)
    excerpt = excerpt[:, :, :: rng.choice([1, -1]), rng.permutation(3)]
    gains = np.interp(
        np.arange(length), np.sort(rng.uniform(0, length, 2)), rng.uniform(0.5, 1.1, 2)
    )
    return excerpt * (gains[:, None, None, None] if rng.random() < 0.2 else rng.uniform(0.5, 1.1))


def draw_mask(progress: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The second shot's weight at each pixel, for a dissolve, a linear wipe or an iris."""
    if rng.random() < 0.3:
        progress = progress**2 * (3 - 2 * progress)
    progress = progress[:, None, None, None]
    if (kind := rng.random()) < 0.5:
        return progress
    y, x = np.mgrid[-9:9, -16:16][..., None] + 0.5
    angle = rng.integers(4) * np.pi / 2 if kind < 0.85 else rng.uniform(0, 2 * np.pi)
    order = x * np.cos(angle) + y * np.sin(angle) if kind < 0.93 else np.hypot(x, y)
    softness = rng.choice([1, 1, 4])
    return ((progress * (np.ptp(order) + softness) - order + order.min()) / softness).clip(0, 1)


def draw_blend_example(
    clips: list[np.ndarray], rng: np.random.Generator, is_blend: bool
) -> Example:
    length = 7 * RATE
    times, frames = np.arange(length) / RATE, draw_excerpt(clips, length, rng)
    middle, half_length = (rng.uniform(3.3, 3.7), rng.uniform(0.15, 1.05)) if is_blend else (99, 0)
    if is_blend:
        mask = draw_mask(((times - middle) / (2 * half_length) + 0.5).clip(0, 1), rng)
        frames += (draw_excerpt(clips, length, rng) - frames) * mask.astype(np.float32)
    if rng.random() < 0.25:  # as between side bars
        frames = frames[:, :, 10:22]
    # A nearby cut limits the context.
    indices = blends.sample_uniformly(times)[rng.integers(12) : 35 - rng.integers(12)]
    features = blends.compute_blend_features(frames[indices].clip(0, 255).astype(np.uint8))
    distances = np.abs(times[indices] - middle)[:, None]
    widths = np.array(blends.HALF_WIDTHS) * blends.STEP_SECONDS
    labels = (distances < 0.15) & (widths > 0.7 * half_length) & (widths < half_length + 0.7)
    is_used = labels | (distances > 0.45)
    return features[is_used], labels[is_used], np.full(is_used.sum(), half_length)


def draw_cut_example(clips: list[np.ndarray], rng: np.random.Generator) -> Example | None:
    """Irregularly sampled frames, with cuts to another clip, another view of it, or a flat colour."""
    length, clips = 24, [clips[index] for index in rng.integers(len(clips), size=2)]
    steps = rng.integers(1, rng.integers(2, 7), length).cumsum()
    frames, labels = draw_excerpt(clips[:1], steps[-1] + 1, rng)[steps], np.zeros(length, bool)
    start, kind = rng.integers(1, length), rng.random()
    end = min(start + rng.integers(1, 6), length) if rng.random() < 0.15 else length
    if kind < 0.05:  # a change of lighting is no cut
        frames[start:end] = frames[start:end] * rng.uniform(0.5, 1.6) + rng.uniform(-10, 40)
    elif kind < 0.55:
        other = draw_excerpt(clips[1:], steps[-1] + 1, rng)[steps]
        if kind < 0.09:
            other[:] = rng.choice([0, 255, rng.uniform(0, 255)])
        elif kind < 0.2:  # the same scene's colours, as in a reverse shot
            other = np.roll(
                frames[::-1, :, ::-1], (rng.integers(-3, 4), rng.integers(6, 26)), (1, 2)
            )
        frames[start:end] = other[start:end]
        labels[[start, end % length]] = True
    frames = frames[:, :, slice(10, 22) if rng.random() < 0.25 else slice(None)]
    frames = frames.clip(0, 255).astype(np.uint8)
    if not len(windows := find_cut_candidates(frames, steps / RATE)[0]):
        return None
    return compute_window_features(frames, windows), labels[windows[:, 3]], np.zeros(len(windows))


def fit_classifier(examples: list[Example], positive_count: int) -> nn.Module:
    features, labels, half_lengths = (
        torch.from_numpy(np.concatenate(part)).float() for part in zip(*examples, strict=True)
    )
    mean, deviation, positives = features.mean(0), features.std(0), labels.nonzero()[:, 0]
    features = (features - mean) / deviation
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(len(mean), HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, 2)
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        extra = positives[torch.randint(len(positives), [positive_count])]
        batch = torch.cat([torch.randint(len(labels), [480]), extra])
        logits, lengths = network(features[batch]).unbind(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[batch])
        loss += (labels[batch] * (lengths - half_lengths[batch]) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():  # fold the normalisation into the first layer
        network[0].weight /= deviation
        network[0].bias -= network[0].weight @ mean
    return network


def load_clips(data: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    paths = list_split_videos(data / "msvd-part", "train")
    clips = [read_thumbnails(path, s) for path in paths if (s := find_first_shot_seconds(path)) > 2]
    events = json.loads((data / "dream-part/events.json").read_bytes())
    paths = list_split_videos(data / "dream-part", "train")
    return clips, [read_thumbnails(path) for path in paths if events[path.stem]["shot_count"] == 1]


def main(data: Path) -> None:
    (clips, one_shot_clips), rng = load_clips(data), np.random.default_rng(0)
    clips += [draw_pan(clips, rng) for _ in range(len(clips) // 4)]
    animations = [draw_animation(rng) for _ in range(200)]
    clips += animations[:15]
    examples = [draw_blend_example(clips, rng, index % 3 > 0) for index in range(SEQUENCE_COUNT)]
    examples += [draw_blend_example(one_shot_clips, rng, False) for _ in range(SEQUENCE_COUNT // 6)]
    networks = nn.ModuleDict({"blend": fit_classifier(examples, 32)})
    drawn: Iterable[Example | None] = (
        draw_cut_example(clips + one_shot_clips, rng) for _ in range(2 * SEQUENCE_COUNT)
    )
    drawn = chain(drawn, (draw_cut_example(animations, rng) for _ in range(SEQUENCE_COUNT // 5)))
    networks["cut"] = fit_classifier([example for example in drawn if example], 0)
    save_file(networks.state_dict(), WEIGHTS_FILE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
