"""`python -m benchmarks.gpu_check [NAME...]` checks a GPU against the CPU.

It needs no network and no data: weights, features, pixels and captions are all random. For each
model and backbone it compares the device's float32 numbers with the CPU's, checks that two runs in
the device's usual precision give the very same numbers, and times them. The second training run
uses CUDA graphs, unless `--no-cuda-graphs` is given.
"""

import argparse
import os
import platform
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.random_inputs import (
    make_random_captions,
    make_random_pixels,
    make_vlm_task,
    write_random_weights,
    write_tiny_smolvlm,
)
from benchmarks.tasks import make_paper_task
from capmill import __version__
from capmill.features.bank import ClipFeatures
from capmill.features.extractor import load_backbone
from capmill.features.resizing import resize_frames
from capmill.features.spec import FeatureSpec
from capmill.models.base import TrainingTask
from capmill.models.card import ModelCard
from capmill.runtime.device import (
    acquire_device,
    retain_freed_memory,
    select_precision,
    use_deterministic_attention,
)
from capmill.runtime.errors import make_unknown_name_error
from capmill.runtime.program import run_program
from capmill.runtime.tensors import to_device
from capmill.settings.machine import MACHINE_VARIABLE, Machine
from capmill.settings.registry import BACKBONES, load_model_class
from capmill.settings.vlm import TransformersSettings
from capmill.training.trainer import Trainer
from capmill.video.views import View

CPU = torch.device("cpu")
# VMSG's suppressor has a threshold, which makes rounding visible.
TOLERANCE = 0.02
_WORD_MODELS = {"arb": "rsfd", "rsfd": "rsfd", "lstm": "vmsg", "vmsg": "vmsg"}
_WITHOUT_A_NETWORK = ("audio", "frames", "grid", "pixels")


@dataclass(frozen=True)
class CheckResult:
    error: float  # the largest relative distance from the CPU's numbers
    repeats: bool
    timings: str

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE and self.repeats


def compute_distance(ours: list[Any], reference: list[Any]) -> float:
    pairs = (np.array(pair, float) for pair in zip(ours, reference, strict=True))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def time_call(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """The result, and the milliseconds until the device has finished."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    result = work()
    synchronize()
    return result, 1000 * (time.perf_counter() - began)


def check_trainable(name: str, task: TrainingTask, beam: int) -> CheckResult:
    device, clips = task.device, task.features[:16]
    rates = {key: 0.0 for key in type(task.network).model_fields if "dropout" in key}
    exact = replace(task, network=task.network.model_copy(update=rates), precision="float32")

    def fresh(task: TrainingTask) -> Any:
        torch.manual_seed(0)
        return load_model_class(name).create(task)

    reference = fresh(replace(exact, device=CPU))

    def numbers(model: Any, task: TrainingTask) -> list[Any]:
        scores = [found[0].log_probability for found in model.eval().search(clips[:4], beam)]
        with use_deterministic_attention(task.device):
            loss = model.train().accumulate_gradients(model.batches(task).batch(0, 0), model.loss)
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return [scores, loss.item(), torch.cat(gradients).cpu().numpy()]

    def run(with_graphs: bool) -> tuple[list[Any], float, str]:
        model = fresh(task)
        model.replayable = with_graphs
        batches = model.batches(task)
        trainer = Trainer(model, task.training, task.precision, device, batches.steps)

        def step() -> torch.Tensor:
            torch.manual_seed(trainer.steps)
            return trainer.step(batches.batch(0, trainer.steps % min(batches.steps, 8)), 5e-4)

        losses, times = zip(
            *(time_call(step, device) for _ in range(3 if device == CPU else 32)), strict=True
        )
        syncs = f"{count_syncs(step)} syncs, " if device.type == "cuda" else ""
        found, took = time_call(lambda: model.eval().search(clips, beam), device)
        rest = f"{syncs}{took:.0f} ms to search {len(clips)} clips"
        return [torch.stack(losses).tolist(), found], statistics.median(times), rest

    # The same weights, even if a model draws them on its own device.
    model = fresh(exact)
    with torch.no_grad():
        for key, value in model.learned_state().items():
            value.copy_(reference.learned_state()[key])
    error = compute_distance(numbers(model, exact), numbers(reference, replace(exact, device=CPU)))
    (first, plain, _), (second, replayed, rest) = run(False), run(True)
    without = (
        f" ({plain:.1f} without CUDA graphs)" if Machine.from_environment().cuda_graphs else ""
    )
    return CheckResult(
        error, first == second, f"{replayed:.1f} ms a training step{without}, {rest}"
    )


def count_syncs(work: Callable[[], Any]) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def check_word_model(name: str, device: torch.device, precision: str, scratch: Path) -> CheckResult:
    task = make_paper_task(name, make_random_captions(), 100, device, precision)
    return check_trainable(_WORD_MODELS[name], task, beam=5)


def check_vlm(device: torch.device, precision: str, scratch: Path) -> CheckResult:
    return check_trainable("vlm", make_vlm_task(device, precision, scratch), beam=2)


def make_pixel_clips(count: int) -> list[ClipFeatures]:
    pixels = np.random.default_rng(0).integers(0, 256, (count, 2, 64, 64, 3), np.uint8)
    return [ClipFeatures({"frames": frames}, times={"frames": (1.0, 3.0)}) for frames in pixels]


def check_chat_training(device: torch.device, precision: str, scratch: Path) -> CheckResult:
    """LoRA through the transformers backend, with micro-batches and gradient checkpointing."""
    task = make_vlm_task(device, precision, scratch)
    update = {"kind": "pixels", "points": 2}
    task = replace(
        task,
        network=TransformersSettings(max_tokens=16, micro_batch_size=2),
        streams={"frames": task.streams["frames"].model_copy(update=update)},
        features=make_pixel_clips(4),
        captions=[captions[:3] for captions in task.captions[:4]],
    )
    return check_trainable("chat", task, beam=2)


def check_chat(device: torch.device, precision: str, scratch: Path) -> CheckResult:
    weights, clips = write_tiny_smolvlm("pixels", scratch), make_pixel_clips(2)

    def build(device: torch.device, precision: str) -> Callable[[int], Any]:
        streams = {
            "frames": FeatureSpec(weights=weights, points=2, kind="pixels", precision=precision)
        }
        card = ModelCard(model="chat", network={"max_tokens": 16}, streams=streams)
        model = load_model_class("chat").load(card, None, device)
        return lambda clip: model.search([clips[clip]], 1)[0][0].log_probability

    return check_inference(build, device, precision, "a clip")


def check_backbone(name: str, device: torch.device, precision: str, scratch: Path) -> CheckResult:
    torch.manual_seed(0)
    weights = write_random_weights(name, scratch)

    def build(device: torch.device, precision: str) -> Callable[[int], Any]:
        backbone: Any = load_backbone(weights, device, precision)
        pixels, others = to_device(make_random_pixels(backbone, clips=3), device), cycle([1, 0, 2])

        def features(clip: int) -> np.ndarray:
            """Each time with another clip in its pass, which must change nothing."""
            videos = torch.stack([pixels[clip], pixels[next(others)]])
            return backbone.extract_batch(videos, False)[0]["features"]

        return features

    points = 2 * BACKBONES[name].points_multiple
    return check_inference(build, device, precision, f"{points} points")


def check_resizing(device: torch.device, precision: str, scratch: Path) -> CheckResult:
    """Against Pillow, from which no value may differ by more than 2 levels."""
    frames = np.random.default_rng(0).integers(0, 256, (64, 1, 240, 320, 3), np.uint8)
    view = View(resize=256, crop=224, interpolation="bicubic")
    expected = np.stack([view.crop_image(Image.fromarray(frame)) for frame in frames[:, 0]])
    (first, _), (second, took) = (
        time_call(lambda: resize_frames(view, to_device(frames, device)), device) for _ in range(2)
    )
    error = float(np.abs(first[:, 0].cpu().numpy().astype(int) - expected).max() > 2)
    return CheckResult(error, torch.equal(first, second), f"{took:.1f} ms for {len(frames)} frames")


def check_inference(
    build: Callable[[torch.device, str], Callable[[int], Any]],
    device: torch.device,
    precision: str,
    unit: str,
) -> CheckResult:
    """What `build` gives works on the first or the second of two clips."""
    error = compute_distance([build(device, "float32")(0)], [build(CPU, "float32")(0)])
    work = build(device, precision)
    first, _ = work(0), work(1)
    second, took = time_call(lambda: work(0), device)
    return CheckResult(error, np.array_equal(first, second), f"{took:.1f} ms for {unit}")


CHECKS: dict[str, Callable[[torch.device, str, Path], CheckResult]] = {
    **{name: partial(check_word_model, name) for name in _WORD_MODELS},
    "vlm": check_vlm,
    "chat": check_chat,
    "chat-training": check_chat_training,
    "resizing": check_resizing,
    **{name: partial(check_backbone, name) for name in BACKBONES if name not in _WITHOUT_A_NETWORK},
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}")
    parser.add_argument(
        "--device", default="auto", help="cuda, mps or cpu; by default a GPU if any"
    )
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    os.environ[MACHINE_VARIABLE] = Machine(cuda_graphs=arguments.cuda_graphs).model_dump_json()
    for name in set(arguments.names) - CHECKS.keys():
        raise make_unknown_name_error("model or backbone", name, CHECKS)
    retain_freed_memory()
    transformers.logging.disable_progress_bar()
    failed = []
    with acquire_device(arguments.device) as device:
        precision = select_precision("auto", device)
        title = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        print(
            f"capmill {__version__}, Python {platform.python_version()}, PyTorch {torch.__version__}, "
            f"CUDA {torch.version.cuda}, {platform.platform()}\n"
            f"Device: {title}. Repeats and times are in {precision}. vlm, chat and smolvlm are tiny."
        )
        if device.type == "cpu":
            print("No GPU is being checked: the CPU is compared with itself.")
        for name in arguments.names or CHECKS:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    outcome = CHECKS[name](device, precision, Path(scratch))
                except Exception:  # one failure should not hide the other checks
                    print(f"{name:18}FAILED\n{traceback.format_exc()}", flush=True)
                    failed.append(name)
                    continue
            print(
                f"{name:18}{'ok' if outcome.passed else 'FAILED':8}{outcome.error:.0e} from the CPU; "
                f"{'repeats' if outcome.repeats else 'DOES NOT REPEAT'}; {outcome.timings}",
                flush=True,
            )
            failed += [] if outcome.passed else [name]
    print(f"Failed: {', '.join(failed)}." if failed else "All checks passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(run_program(main))
