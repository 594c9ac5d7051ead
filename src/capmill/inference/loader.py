"""From clips to batches of model inputs: cached features where there are any, else decoded ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np

from capmill.datasets.corpus import Clip
from capmill.features.bank import ClipFeatures
from capmill.features.extractor import BackboneInput, Extractor
from capmill.features.reader import FeatureReader
from capmill.features.spec import FeatureSpec
from capmill.settings.machine import Machine
from capmill.video.frame_statistics import FrameStatistics, decode_with_statistics
from capmill.video.plan import FramePlan
from capmill.video.segments import plan_clip
from capmill.video.views import decode_views
from capmill.video.workers import WorkerPool

AnyClip = TypeVar("AnyClip", bound=Clip)


@dataclass
class LoadedClip(Generic[AnyClip]):
    """A clip with its `features`, unless it is blank or has an `error`.

    The caller may supply `plans`, `error` and `transcript`.
    """

    clip: AnyClip
    plans: Sequence[FramePlan] = ()  # one for each of the loader's `point_counts`
    error: Exception | None = None
    features: ClipFeatures | None = None
    faults: set[str] = field(default_factory=set)  # damage found while decoding
    statistics: FrameStatistics | None = None  # if the loader computes them
    transcript: str = ""  # for the prompt


class ClipLoader:
    """Loads the `streams` that a model reads. Use it as a context manager."""

    def __init__(
        self,
        streams: Mapping[str, FeatureSpec],
        extractor: Extractor,
        reader: FeatureReader | None = None,
        with_statistics: bool = False,
        with_thumbnails: bool = False,
    ) -> None:
        self.extractor, self.reader, self.with_thumbnails = extractor, reader, with_thumbnails
        self.with_statistics = with_statistics
        self.cached = [name for name, spec in streams.items() if reader and spec.is_stored]
        self.decoded = {name: spec for name, spec in streams.items() if name not in self.cached}
        self.point_counts = sorted({spec.points for spec in self.decoded.values()})
        self.workers = WorkerPool(extractor.threads, Machine.from_environment().video_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.workers.__exit__(*error)

    def load_batches(
        self, batches: Iterable[Sequence[LoadedClip[AnyClip]]]
    ) -> Iterator[list[LoadedClip[AnyClip]]]:
        for results in self.extractor.extract_batches(self._read_clip, batches):
            for item, outcome in results:
                if not isinstance(outcome, dict):
                    item.error, item.features = outcome, None
                elif item.features:
                    computed = {name: outcome[spec] for name, spec in self.decoded.items()}
                    item.features = item.features.with_streams(computed)
            yield [item for item, _ in results]

    def _read_clip(self, item: LoadedClip[Any]) -> list[BackboneInput]:
        """Read the cached streams into `item`, and return the inputs for the others."""
        if item.error:
            return []
        clip, inputs, times = item.clip, [], dict[str, tuple[float, ...]]()
        if self.decoded and not item.plans:
            span = clip.start, clip.end
            item.plans = self.workers.call_with_retry(plan_clip, clip.path, self.point_counts, span)
        for plan in item.plans:
            specs = {n: spec for n, spec in self.decoded.items() if spec.points == len(plan.frames)}
            times |= dict.fromkeys(specs, tuple(time - plan.start for time in plan.times))
            decode = partial(self._decode_views, item, plan)
            inputs += self.extractor.decode_inputs(plan, specs.values(), decode)
            if item.statistics and item.statistics.is_blank:
                return []
        cached = {name: self.reader.read(clip, name) for name in self.cached} if self.reader else {}
        item.features = ClipFeatures(cached, clip.category, times, item.transcript)
        return inputs

    def _decode_views(
        self, item: LoadedClip[Any], plan: FramePlan, views: list[Any]
    ) -> list[np.ndarray]:
        if self.with_statistics and not item.statistics:
            arguments = decode_with_statistics, plan, views, self.with_thumbnails
            arrays, faults, item.statistics = self.workers.call_with_retry(*arguments)
        else:
            arrays, faults = self.workers.call_with_retry(decode_views, plan, views)
        item.faults.update(faults)
        return arrays
