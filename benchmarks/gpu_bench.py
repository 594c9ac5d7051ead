"""`python -m benchmarks.gpu_bench [PART...]` times capmill on a GPU, with no network.

The videos are generated and the weights are random, so the captions mean nothing. Each rate stands
beside that of batched PyTorch or transformers, on the same device and in the same precision.
"""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from benchmarks import vlm, workloads
from benchmarks.generated_project import FULL, TINY, Scale, create_project
from benchmarks.gpu_extraction import ExtractionSides
from benchmarks.plain_vlm import PlainVlm
from benchmarks.random_inputs import make_random_captions, write_smolvlm
from benchmarks.tasks import make_paper_task
from capmill.features.spec import Weights
from capmill.inference.captioner import Captioner
from capmill.inference.model_source import ModelSource, build_pretrained_card
from capmill.runtime.device import (
    enable_determinism,
    retain_freed_memory,
    select_device,
    select_precision,
)
from capmill.runtime.errors import make_unknown_name_error
from capmill.runtime.prefetch import prefetch_map
from capmill.runtime.program import run_program
from capmill.settings.inference import ModelOptions
from capmill.settings.machine import count_usable_cores
from capmill.settings.registry import load_model_class
from capmill.settings.vlm import SHORT_PROMPT
from capmill.video.workers import WorkerPool

_CORES = 8
_MSRVTT_VIDEO_COUNT = 10_000
_MSRVTT_CAPTION_COUNT = 130_260  # in training
_CAPTION_TOKENS = 12  # random weights never end a caption, so both sides stop here


@dataclass(frozen=True)
class Measurement:
    rate: float
    utilisation: float | None  # of the GPU, in percent

    def __str__(self) -> str:
        return f"{self.rate:,.1f}" + (
            "" if self.utilisation is None else f" (GPU {self.utilisation:.0f}%)"
        )


@contextmanager
def sample_utilisation(device: torch.device) -> Iterator[list[float]]:
    """The list is filled on exit, with the card's utilisation ten times a second."""
    samples: list[float] = []
    if device.type != "cuda" or not shutil.which("nvidia-smi"):
        yield samples
        return
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(
        ["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True
    ) as monitor:
        try:
            yield samples
        finally:
            monitor.terminate()
            samples += map(float, filter(str.isdigit, monitor.communicate()[0].split()))


@dataclass
class Bench:
    directory: Path
    scale: Scale
    device: torch.device
    videos: list[Path]

    @property
    def precision(self) -> str:
        return select_precision("auto", self.device)

    @cached_property
    def vlm_weights(self) -> Weights:
        return write_smolvlm(self.directory / "weights/vlm", self.scale.is_tiny)

    def measure_rate(self, work: Callable[[], int], warm_up: bool = False) -> Measurement:
        """`work` returns the number of units that it did."""
        if warm_up:
            work()
        with sample_utilisation(self.device) as samples:
            start_time = time.perf_counter()
            count = work()
            torch.get_device_module(self.device).synchronize()
            seconds = time.perf_counter() - start_time
        return Measurement(count / seconds, statistics.mean(samples) if samples else None)

    def measure_training(self, side: workloads.Side, is_ours: bool) -> Measurement:
        """capmill trains with deterministic kernels, and the baseline does not pay for them."""
        if is_ours and self.device.type == "cuda":
            enable_determinism()
        try:
            return self.measure_rate(side.turn, warm_up=True)
        finally:
            torch.use_deterministic_algorithms(False)

    def run_workflow(self, *targets: str) -> int:
        command = [sys.executable, "-m", "snakemake", "--cores", str(_CORES), "--", *targets]
        process = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"snakemake failed:\n{process.stdout}{process.stderr}")
        return len(self.videos)

    def time_extraction(self) -> Iterator[str]:
        result = self.measure_rate(
            partial(self.run_workflow, "results/generated/rsfd/features.json")
        )
        yield f"{'features':16}{result} videos a second, for the whole command with its start-up"
        with WorkerPool(min(_CORES, count_usable_cores()), 600) as workers:
            sides = ExtractionSides(self.directory, self.scale, self.device, workers)
            rates = []
            for extract in (sides.extract_with_capmill, sides.extract_plainly, sides.decode_only):
                extract(self.videos[: sides.extractor.batch_size])
                rates.append(self.measure_rate(partial(extract, self.videos)))
        ours, plain, decoding = rates
        minutes, share = _MSRVTT_VIDEO_COUNT / ours.rate / 60, ours.rate / decoding.rate
        yield format_row("extraction", "videos", ours, plain) + f"; {minutes:,.0f} min for MSR-VTT"
        yield f"{'decoding alone':16}{decoding.rate:,.1f} videos a second; extraction reaches {share:.0%}"

    def time_workflow(self) -> Iterator[str]:
        targets = (f"results/generated/{name}/seed0/model" for name in ("rsfd", "vmsg"))
        result = self.measure_rate(partial(self.run_workflow, *targets))
        yield f"{'workflow':16}{result} videos a second, for VMSG's features and one epoch of each model"

    def time_word_training(self) -> Iterator[str]:
        captions = make_random_captions()[: 2 if self.scale.is_tiny else None]
        for name in ("rsfd", "vmsg"):
            task = make_paper_task(
                name, captions, min(len(captions), 600), self.device, self.precision
            )
            if self.scale.is_tiny:
                task = replace(task, network=task.network.model_copy(update={"width": 32}))
            rates = []
            for is_ours in (True, False):
                model = load_model_class(name).create(task)
                model = (
                    model if is_ours else type(model)(model.settings, model.data).to(self.device)
                )
                step_count = 1 if self.scale.is_tiny else 100
                side = workloads.build_training_side(name, model, task, is_ours, step_count)
                rates.append(self.measure_training(side, is_ours))
            epoch_seconds = _MSRVTT_CAPTION_COUNT / rates[0].rate
            yield (
                format_row(f"training {name}", "captions", *rates)
                + f"; {epoch_seconds:,.0f} s an MSR-VTT epoch"
            )

    def time_captioning(self) -> Iterator[str]:
        card = build_pretrained_card(None, {self.vlm_weights.title: str(self.vlm_weights.path)})
        options = ModelOptions(max_tokens=_CAPTION_TOKENS, dtype=self.precision)
        captioner = Captioner(ModelSource(origin=card, options=options), self.device)
        plain = PlainVlm(
            Path(str(self.vlm_weights.path)), self.device, self.precision, SHORT_PROMPT
        )
        (spec,), batch_size = captioner.streams.values(), 32
        captioner.caption(self.videos[:2])
        ours = self.measure_rate(lambda: len(captioner.caption(self.directory / "videos")))
        with WorkerPool(captioner.extractor.threads, 600) as workers:

            def prepare_video(path: Path) -> dict[str, torch.Tensor]:
                return plain.question(workers.call(vlm.decode_frames, str(path), spec.points))

            def caption_videos(paths: list[Path]) -> int:
                inputs = prefetch_map(prepare_video, paths, workers.count, 2 * batch_size)
                while batch := list(itertools.islice(inputs, batch_size)):
                    plain.caption_batch(batch, _CAPTION_TOKENS)
                return len(paths)

            caption_videos(self.videos[:2])
            baseline = self.measure_rate(partial(caption_videos, self.videos))
        yield format_row("captioning", "videos", ours, baseline)

    def time_fine_tuning(self) -> Iterator[str]:
        captions = make_random_captions()[: 2 if self.scale.is_tiny else 64]
        arguments = self.vlm_weights, captions, self.device, self.directory
        rates = (
            self.measure_training(vlm.build_tuning_side(is_ours, *arguments), is_ours)
            for is_ours in (True, False)
        )
        yield format_row("fine-tuning", "captions", *rates)


PARTS = {
    "extraction": Bench.time_extraction,
    "workflow": Bench.time_workflow,
    "training": Bench.time_word_training,
    "captioning": Bench.time_captioning,
    "fine-tuning": Bench.time_fine_tuning,
}


def format_row(title: str, unit: str, ours: Measurement, baseline: Measurement) -> str:
    return f"{title:16}{ours} against {baseline} {unit} a second: {ours.rate / baseline.rate:.2f} times"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_bench", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="small networks and inputs, for a CPU")
    parser.add_argument("--directory", type=Path, help="a new directory, to keep the project in")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    arguments = parser.parse_args()
    for name in set(arguments.parts) - PARTS.keys():
        raise make_unknown_name_error("part", name, PARTS)
    device, scale = select_device(arguments.device), TINY if arguments.tiny else FULL
    title = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{title}, {count_usable_cores()} cores, PyTorch {torch.__version__}", flush=True)
    retain_freed_memory()
    start_time, failure_count = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as scratch:
        directory = (arguments.directory or Path(scratch, "project")).absolute()
        bench = Bench(directory, scale, device, create_project(directory, scale, device.type))
        for name in arguments.parts or PARTS:
            try:
                for line in PARTS[name](bench):
                    print(line, flush=True)
            except Exception:  # one failure should not hide the other rows
                print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
                failure_count += 1
    print(f"Finished in {time.monotonic() - start_time:.0f} s, with {failure_count} failures.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(run_program(main))
