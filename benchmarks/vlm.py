"""The default vision-language model: captioning a directory, and fine-tuning.

Both sides have the same weights, frames and prompt. Each row records both precisions.
"""

import itertools
import json
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import get_input_paths, read_msrvtt
from benchmarks.plain_vlm import SIDE, PlainTuner, PlainVlm
from benchmarks.workloads import DEVICE, Side
from capmill.datasets.matching import list_video_files
from capmill.features.backbones.smolvlm_layers import read_config
from capmill.features.bank import FeatureBank
from capmill.features.spec import FeatureSpec, Weights
from capmill.features.weights import locate_weights
from capmill.inference.captioner import Captioner
from capmill.models.base import TrainingTask
from capmill.models.vlm.smolvlm import SmolVlm
from capmill.runtime.device import select_precision
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import BACKBONES
from capmill.settings.training import TrainingSettings
from capmill.settings.vlm import SHORT_PROMPT, VlmSettings
from capmill.text.vocabulary import build_vocabulary
from capmill.training.trainer import Trainer
from capmill.video.plan import plan_windows
from capmill.video.views import View, decode_views

_BACKBONE, _POINTS = "smolvlm-500m", 4  # those of `Captioner.load()`
_ENTRY = BACKBONES[_BACKBONE]
_WEIGHTS = Weights(backbone=_BACKBONE, hub=_ENTRY.hub, revision=_ENTRY.revision)
_OPENVINO_PYTHON = Path(".venv-openvino/bin/python")
_CLIPS = 100  # whose captions are trained on


def decode_frames(path: str, point_count: int) -> np.ndarray:
    view = View(resize=(SIDE, SIDE), crop=None, interpolation="bicubic")
    [frames], _ = decode_views(plan_windows(path, point_count)[0], [view])
    return frames[:, 0]


def _build_captioning_side(
    caption_directory: Callable[[Path], object], precision: str, directory: Path, video_count: int
) -> Side:
    files = itertools.cycle(path for _, path in list_video_files([str(get_input_paths()[1])]))
    sizes = itertools.chain([1], itertools.repeat(video_count))  # the first turn warms up

    def turn() -> int:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        for path in itertools.islice(files, count := next(sizes)):
            shutil.copy(path, directory)
        caption_directory(directory)
        return count

    return Side(turn, precision)


def caption_vlm(
    ours: bool, scratch: Path, prompt: str = SHORT_PROMPT, video_count: int = 16
) -> Side:
    """capmill runs with its defaults, so its time includes the samples for its confidence."""
    directory = scratch / f"videos-{ours}"
    if ours:
        captioner = Captioner.load(prompt=prompt)
        (spec,) = captioner.streams.values()
        return _build_captioning_side(captioner.caption, spec.precision, directory, video_count)
    precision = select_precision("auto", DEVICE)
    plain = PlainVlm(locate_weights(_WEIGHTS), DEVICE, precision, prompt)

    def caption_directory(videos: Path) -> list[str]:
        return [plain.caption(decode_frames(str(p), _POINTS)) for p in sorted(videos.iterdir())]

    return _build_captioning_side(caption_directory, precision, directory, video_count)


caption_paragraphs = partial(caption_vlm, prompt="Describe the video in detail.", video_count=4)


def caption_with_openvino(ours: bool, scratch: Path) -> Side:
    if ours:
        return caption_vlm(ours, scratch)
    if not _OPENVINO_PYTHON.exists():
        raise CapmillError(f"There is no {_OPENVINO_PYTHON}. Run: make .venv-openvino")
    plain = PlainVlm(locate_weights(_WEIGHTS), torch.device("cpu"), "float32")
    plain.save_checkpoint(checkpoint := scratch / "smolvlm-384")
    command = [
        _OPENVINO_PYTHON,
        Path(__file__).with_name("openvino_worker.py"),
        checkpoint,
        SHORT_PROMPT,
    ]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def caption_directory(videos: Path) -> None:
        for path in sorted(videos.iterdir()):
            np.save(scratch / "frames.npy", decode_frames(str(path), _POINTS))
            print(scratch / "frames.npy", file=worker.stdin, flush=True)
            if not json.loads(worker.stdout.readline()):
                raise CapmillError(f"OpenVINO gave no caption for {path}.")

    return _build_captioning_side(caption_directory, "int8 weights", scratch / "openvino", 16)


def train_vlm(ours: bool, scratch: Path) -> Side:
    captions = [clip.captions for clip in read_msrvtt().get_split("train")[:_CLIPS]]
    return build_tuning_side(ours, _WEIGHTS, captions, DEVICE, scratch)


def build_tuning_side(
    ours: bool, weights: Weights, captions: list[list[str]], device: torch.device, scratch: Path
) -> Side:
    """Speed does not depend on the visual tokens' values, so they are random."""
    precision, rng = select_precision("auto", device), np.random.default_rng(0)
    network, training = VlmSettings(), TrainingSettings(**VlmSettings.recipe["training"])
    config = read_config(directory := locate_weights(weights))
    token_count = (SIDE // config.vision_config.patch_size // config.scale_factor) ** 2
    shape = len(captions), _POINTS, token_count * config.text_config.hidden_size
    visual = rng.standard_normal(shape).astype(np.float16)
    size = training.batch_size * network.captions_per_clip
    step_count = 6 if device.type == "cpu" else 40
    if not ours:
        plain = PlainVlm(directory, device, precision)
        tuner = PlainTuner(plain, _POINTS, size, scratch)
        pairs = [(visual[clip], text) for clip, texts in enumerate(captions) for text in texts]
        examples = itertools.cycle([pairs[index] for index in rng.permutation(len(pairs))])
        count = size if device.type == "cpu" else size * step_count
        return Side(lambda: tuner.train([*itertools.islice(examples, count)]) or count, precision)
    source = FeatureSpec(weights=weights, points=_POINTS, precision=precision, kind="tokens")
    task = TrainingTask(
        network=network,
        training=training,
        seed=0,
        streams={"frames": source},
        features=FeatureBank({"frames": visual}, [None] * len(captions)),
        captions=captions,
        vocabulary=build_vocabulary(captions, 1, 28, 0.015, 0.0015)[0],
        starting_model=None,
        device=device,
        precision=precision,
    )
    model = SmolVlm.create(task)
    batches = model.batches(task)
    trainer = Trainer(model, training, precision, device, batches.steps)
    steps = itertools.cycle(range(batches.steps))

    def turn() -> int:
        for step in itertools.islice(steps, step_count):
            trainer.step(batches.batch(0, step), training.learning_rate)
        return step_count * batches.examples // batches.steps

    return Side(turn, precision, counts_arithmetic=True)
