"""RSFD's features of a generated project, by capmill and by batched PyTorch, with loading left out."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.generated_project import Scale
from benchmarks.random_inputs import build_random_network
from capmill.features.cache_writer import fill_store
from capmill.features.extractor import Extractor
from capmill.features.sampling import sample_clips
from capmill.features.spec import FeatureSpec, Weights
from capmill.features.weights import pin_weights
from capmill.runtime.device import autocast, select_precision
from capmill.runtime.prefetch import prefetch_map
from capmill.settings.registry import BACKBONES
from capmill.video.plan import plan_windows
from capmill.video.views import FullFrameView, View, decode_views
from capmill.video.workers import WorkerPool


class ExtractionSides:
    """Each method starts from the video files, and returns their count."""

    def __init__(
        self, directory: Path, scale: Scale, device: torch.device, workers: WorkerPool
    ) -> None:
        self.directory, self.points, self.workers = directory, scale.points, workers
        self.device, self.precision = device, select_precision("auto", device)
        self.extractor = Extractor(device, workers.count)
        self.specs: list[FeatureSpec] = []
        self.views: list[View] = []
        self.networks: list[torch.nn.Module] = []
        for name in dict.fromkeys([scale.image, scale.motion]):
            path = directory / "weights" / name / "weights.safetensors"
            weights = pin_weights(Weights(backbone=name, path=str(path)))
            spec = FeatureSpec(weights=weights, precision=self.precision, points=scale.points)
            view = self.extractor.get_backbone(spec).view
            assert isinstance(view, View)
            network = build_random_network(name, BACKBONES[name].code.partition(":")[0])
            self.specs.append(spec)
            self.views.append(view)
            self.networks.append(network.eval().to(device))

    def extract_with_capmill(self, videos: Sequence[Path]) -> int:
        """Unlike the baseline, this also hashes the files and stores the features."""
        locations = {path.stem: (str(path), None, None) for path in videos}
        clips = sample_clips(locations, self.points, self.workers).videos.values()
        with TemporaryDirectory(dir=self.directory) as store:
            report = fill_store(Path(store), clips, self.specs, self.extractor, self.workers)
        return len(report.computed)

    @torch.inference_mode()
    def extract_plainly(self, videos: Sequence[Path]) -> int:
        """The workers resize the frames, and all of a video's points form one batch."""
        for arrays in self._decode_videos(videos, self.views):
            for network, array in zip(self.networks, arrays, strict=True):
                pixels = torch.tensor(array, device=self.device).squeeze(1).movedim(-1, 1)
                with autocast(self.precision, self.device):
                    network((pixels / 255 - 0.45) / 0.225).cpu()
        return len(videos)

    def decode_only(self, videos: Sequence[Path]) -> int:
        """The same frames, without resizing."""
        views = [FullFrameView(frames=view.frames, gap=view.gap) for view in self.views]
        return sum(1 for _ in self._decode_videos(videos, views))

    def _decode_videos(
        self, videos: Sequence[Path], views: Sequence[View]
    ) -> Iterator[list[np.ndarray]]:
        def decode_video(path: Path) -> list[np.ndarray]:
            (plan,) = self.workers.call(plan_windows, str(path), self.points)
            return self.workers.call(decode_views, plan, views)[0]

        return prefetch_map(decode_video, videos, self.workers.count)
