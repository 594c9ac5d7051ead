"""Running backbones on batches of clips, while later clips are decoded."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeGuard, TypeVar

import numpy as np
import torch

from capmill.features.backbone import Backbone, Network
from capmill.features.resizing import resize_frames, should_resize_on_device
from capmill.features.spec import FeatureSpec, Weights
from capmill.features.weights import locate_weights
from capmill.runtime.device import get_batch_multiplier
from capmill.runtime.errors import CapmillError
from capmill.runtime.prefetch import prefetch_map
from capmill.runtime.project_code import is_project_code
from capmill.runtime.tensors import to_device
from capmill.settings.registry import load_backbone_class
from capmill.storage.project_inputs import InputMonitor
from capmill.video.container import VideoDecodeError
from capmill.video.plan import FramePlan
from capmill.video.sound import SoundView
from capmill.video.views import FullFrameView, View
from capmill.video.workers import WorkerError

Item = TypeVar("Item")
Arrays = dict[FeatureSpec, np.ndarray]  # the requested streams, and any that cost nothing extra
Outcome = Arrays | VideoDecodeError | WorkerError
ViewDecoder = Callable[[list[View | SoundView]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class BackboneInput:
    """One clip's decoded view for one backbone."""

    path: str
    spec: FeatureSpec  # any of the backbone's requested streams
    classify: bool
    values: np.ndarray
    needs_resize: bool


def load_backbone(weights: Weights, device: torch.device, precision: str) -> Backbone:
    backbone_class = load_backbone_class(weights.title)
    return backbone_class(weights.title, locate_weights(weights), device, precision)


class Extractor:
    """On a CPU, each forward pass uses one thread, so the core count changes no feature.

    On a GPU, the threads only decode, and `batch_size` consecutive clips share each forward pass.
    """

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self.threads = device, threads
        self.batch_size = get_batch_multiplier(device)
        self._backbones: dict[tuple[Weights, str], Backbone] = {}
        self._monitors: dict[Weights | None, InputMonitor] = {}
        self._load_lock = threading.Lock()
        self._cores = threading.Semaphore(threads)
        self._point_pool = ThreadPoolExecutor(threads)

    def get_backbone(self, spec: FeatureSpec) -> Backbone:
        assert spec.weights
        key = spec.weights, spec.precision
        with self._load_lock:
            if key not in self._backbones:
                if is_project_code(spec.backbone):
                    self._monitors[spec.weights] = InputMonitor(spec.backbone, spec.weights.path)
                with self._watch_reads(spec):
                    self._backbones[key] = load_backbone(spec.weights, self.device, spec.precision)
            return self._backbones[key]

    def decode_inputs(
        self, plan: FramePlan, specs: Collection[FeatureSpec], decode_views: ViewDecoder
    ) -> list[BackboneInput]:
        """Decode the clip once for all `specs`. A backbone runs once for all of its outputs."""
        groups: dict[Backbone, list[FeatureSpec]] = defaultdict(list)
        for spec in specs:
            groups[self.get_backbone(spec)].append(spec)
        views, inputs = [self._select_view(plan, backbone) for backbone in groups], []
        for group, view, values in zip(groups.values(), views, decode_views(views), strict=True):
            classify = any(spec.output == "category" for spec in group)
            needs_resize = isinstance(view, FullFrameView)
            inputs.append(BackboneInput(plan.path, group[0], classify, values, needs_resize))
        return inputs

    def extract_batches(
        self, decode: Callable[[Item], list[BackboneInput]], batches: Iterable[Sequence[Item]]
    ) -> Iterator[list[tuple[Item, Outcome]]]:
        """Yield each batch's items with their outcomes. No forward pass spans two batches."""
        on_cpu = self.device.type == "cpu"

        def prepare_item(
            entry: tuple[Item, bool],
        ) -> tuple[Item, bool, Outcome, list[BackboneInput]]:
            try:
                inputs = decode(entry[0])
            except (VideoDecodeError, WorkerError) as error:
                return *entry, error, []
            if not on_cpu:
                return *entry, {}, inputs
            arrays: Arrays = {}
            with self._cores:  # the spare thread decodes meanwhile
                self._run_backbones([(arrays, backbone_input) for backbone_input in inputs])
            return *entry, arrays, []

        entries = ((x, n == len(batch)) for batch in batches for n, x in enumerate(batch, 1))
        depth = max(4 * (self.threads + 1), 2 * self.batch_size)
        results: list[tuple[Item, Outcome]] = []
        pending: list[tuple[Arrays, BackboneInput]] = []
        for item, is_last, outcome, inputs in prefetch_map(
            prepare_item, entries, self.threads + 1, depth
        ):
            results.append((item, outcome))
            if isinstance(outcome, dict):
                pending += [(outcome, backbone_input) for backbone_input in inputs]
            if is_last or len(results) % self.batch_size == 0:
                self._run_backbones(pending)
                pending = []
            if is_last:
                yield results
                results = []

    def _run_backbones(self, jobs: Iterable[tuple[Arrays, BackboneInput]]) -> None:
        """Add the outputs for each input to the `Arrays` that it is paired with."""
        groups = defaultdict(list)
        for arrays, item in jobs:
            backbone = self.get_backbone(item.spec)
            # An uncropped view has the shape of its video.
            has_fixed_shape = self._is_batched(backbone) and backbone.view.has_fixed_size
            shape = None if has_fixed_shape else item.values.shape
            groups[backbone, item.classify, len(item.values), shape].append((arrays, item))
        for (backbone, *_), group in groups.items():
            outputs = self._run_backbone(backbone, [item for _, item in group])
            for (arrays, item), clip_outputs in zip(group, outputs, strict=True):
                for output, values in clip_outputs.items():
                    arrays[item.spec.with_output(output)] = _cast_output(
                        backbone, values, item.path
                    )

    def _run_backbone(
        self, backbone: Backbone, inputs: list[BackboneInput]
    ) -> list[dict[str, np.ndarray]]:
        if self.device.type == "cpu" and getattr(backbone, "is_pointwise", False):
            return [self._run_points(backbone, item.values) for item in inputs]
        if not self._is_batched(backbone):
            with self._watch_reads(inputs[0].spec):
                return [backbone(item.values, item.classify) for item in inputs]
        clips = []
        for item in inputs:
            pixels = to_device(item.values, self.device)
            clips.append(resize_frames(backbone.view, pixels) if item.needs_resize else pixels)
        return backbone.extract_batch(torch.stack(clips), inputs[0].classify)

    def _run_points(self, backbone: Backbone, points: np.ndarray) -> dict[str, np.ndarray]:
        """Run each distinct point once, on any free core, so that one clip can use several."""
        keys = [point.tobytes() for point in points]
        distinct = dict(zip(keys, points, strict=True))
        outputs = self._point_pool.map(lambda x: backbone(x[None], False), distinct.values())
        features = dict(zip(distinct, (output["features"] for output in outputs), strict=True))
        return {"features": np.concatenate([features[key] for key in keys])}

    def _select_view(self, plan: FramePlan, backbone: Backbone) -> View | SoundView:
        if self._is_batched(backbone) and plan.has_one_size and self.device.type != "mps":
            view = backbone.view
            if should_resize_on_device(view, plan.upright_size):
                return FullFrameView(frames=view.frames, gap=view.gap)
        return backbone.view

    def _is_batched(self, backbone: Backbone) -> TypeGuard[Network]:
        """A project's own network is excluded, because it may mix the points of one pass."""
        is_shipped = isinstance(backbone, Network) and not is_project_code(backbone.name)
        return is_shipped and self.device.type != "cpu"

    def _watch_reads(self, spec: FeatureSpec) -> AbstractContextManager[None]:
        monitor = self._monitors.get(spec.weights)
        return monitor.watch_reads() if monitor else nullcontext()


def _cast_output(backbone: Backbone, values: np.ndarray, path: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        stored = values.astype(backbone.stored_as)
    if not np.isfinite(stored).all():
        raise CapmillError(
            f"{backbone.name} gave values that are not finite, or too large to store, for {path}. "
            "Check its weights."
        )
    return stored
