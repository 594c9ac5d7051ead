"""Rough time, memory and disk, from the size of the input."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from glob import glob

from capmill.features.spec import get_stated_weights
from capmill.features.weight_size import estimate_weight_bytes
from capmill.plan.dataset_summary import DatasetSummary
from capmill.runtime.cpu_flags import has_avx512_bfloat16
from capmill.settings.experiment import Experiment
from capmill.settings.features import Stream
from capmill.settings.machine import count_usable_cores
from capmill.settings.registry import get_backbone_entry

# Effective GFLOP/s, fitted to the minutes in docs/measurements.md. The GPU's is assumed.
CORE_SPEED, BFLOAT16_CORE_SPEED, GPU_SPEED = 100, 550, 4000
_PREFILL_GFLOPS = 150  # a language model's pass over one clip's visual tokens
_VLM_BATCH_MB = 400  # the activations of each concurrent batch of a vision-language model
BYTES_PER_ROW = 11_000  # of a collection, on disk
_DECODE_SECONDS = 0.02  # for each video, whatever the device


@dataclass(frozen=True)
class Cost:
    gflops: float = 0  # on the device
    seconds: float = 0  # independent of the device
    memory_mb: float = 2000
    disk_bytes: float = 0
    float32_gflops: float = 0  # the part of `gflops` that the config pins to float32
    batch_memory_mb: float = 0  # additional, for each concurrent batch
    shares_gpu: bool = False  # it needs only a small part of a card

    def __add__(self, other: "Cost") -> "Cost":
        """The cost of running both in sequence."""
        return Cost(
            self.gflops + other.gflops,
            self.seconds + other.seconds,
            max(self.memory_mb, other.memory_mb),
            self.disk_bytes + other.disk_bytes,
            self.float32_gflops + other.float32_gflops,
            max(self.batch_memory_mb, other.batch_memory_mb),
        )

    def with_precision(self, precision: str) -> "Cost":
        return replace(self, float32_gflops=self.gflops if precision == "float32" else 0)

    def estimate_seconds(self, speed: float, bfloat16_speed: float | None = None) -> float:
        other_seconds = (self.gflops - self.float32_gflops) / (bfloat16_speed or speed)
        return self.seconds + self.float32_gflops / speed + other_seconds


def count_local_gpus() -> int:
    """Counted without torch. WSL shows one device, however many cards there are."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([card for card in visible.split(",") if card.strip() not in ("", "-1")])
    return len(glob("/dev/nvidia[0-9]*") or glob("/dev/dxg"))


def estimate_local_speeds(device: str, cores: int) -> tuple[float, float]:
    """GFLOP/s in float32, and with `precision: auto`."""
    if device != "cpu" and count_local_gpus():
        return GPU_SPEED, GPU_SPEED
    cores = min(cores, count_usable_cores())
    return cores * CORE_SPEED, cores * (
        BFLOAT16_CORE_SPEED if has_avx512_bfloat16() else CORE_SPEED
    )


def estimate_batch_memory_mb(streams: Iterable[Stream]) -> float:
    return _VLM_BATCH_MB if any(stream.kind in ("tokens", "pixels") for stream in streams) else 0


def _estimate_stored_bytes(streams: Iterable[Stream]) -> float:
    """For one clip."""
    widths = ((s, get_backbone_entry(s.backbone).width if s.backbone else 2048) for s in streams)
    return 2 * sum((s.points or 0) * width for s, width in widths if s.kind != "category")


def estimate_text_cost(data: DatasetSummary) -> Cost:
    return Cost(seconds=data.captions / 20_000, memory_mb=1500 + data.captions / 150)


def estimate_probing_cost(clips: float) -> Cost:
    return Cost(seconds=clips * _DECODE_SECONDS, memory_mb=2000 + clips / 50)


def estimate_features_cost(streams: Collection[Stream], points: int, clips: float) -> Cost:
    names = {stream.backbone for stream in streams if stream.backbone}
    gflops = points * sum(get_backbone_entry(name).gflops for name in names)
    seconds = clips * _DECODE_SECONDS * points / 8
    return Cost(
        clips * gflops, seconds, 6000 + 200 * points, clips * _estimate_stored_bytes(streams)
    )


def estimate_weights_mb(streams: Iterable[Stream], dtype: str) -> float:
    """The memory for the checkpoint of a transformers model, which its `pixels` stream names."""
    checkpoints = [get_stated_weights(stream) for stream in streams if stream.kind == "pixels"]
    return sum(estimate_weight_bytes(w, dtype) for w in checkpoints if w.hub or w.path) * 1.1 / 1e6


def _estimate_memory_mb(experiment: Experiment, data: DatasetSummary) -> float:
    features = data.clips * _estimate_stored_bytes(experiment.streams.values()) / 1e6
    dtype = experiment.network.to_dict().get("dtype", "auto")
    weights = estimate_weights_mb(experiment.streams.values(), dtype)
    return experiment.network.cost().memory_mb + weights + features + data.captions / 150


def estimate_training_cost(experiment: Experiment, data: DatasetSummary) -> Cost:
    model = experiment.network.cost()
    epochs = experiment.training.get_epoch_count(experiment.network, data.captions)
    training = experiment.training
    samples = training.self_critical_epochs * training.self_critical_samples * data.clips
    gflops = (epochs * data.captions + 3 * samples) * model.training_gflops
    memory_mb = _estimate_memory_mb(experiment, data)
    cost = Cost(gflops, data.clips / 200, memory_mb, 1e6 * model.disk_mb)
    return replace(cost, shares_gpu=model.shares_gpu).with_precision(training.precision)


def estimate_search_cost(
    experiment: Experiment | None, data: DatasetSummary, streams: Iterable[Stream]
) -> Cost:
    """`experiment` is None for a model directory of which only `streams` are known."""
    clips = data.held_out
    if experiment is None:
        return Cost(200 * clips, clips / 10, 8000 + estimate_weights_mb(streams, "auto"))
    search, network = experiment.search, experiment.network
    gflops = network.cost().search_gflops * (search.beam + search.samples) + 13 * search.rerank
    gflops += _PREFILL_GFLOPS if "tokens" in network.reads else 0
    memory_mb = _estimate_memory_mb(experiment, data) + 2000 * len(experiment.pool)
    cost = Cost(clips * gflops, clips / (10 if search.samples else 200), memory_mb)
    return cost.with_precision(experiment.precision)


def estimate_scoring_cost(data: DatasetSummary) -> Cost:
    return Cost(seconds=10 + data.captions / 4000, memory_mb=3500 + data.captions / 100)
