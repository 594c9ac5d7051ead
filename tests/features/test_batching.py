"""Clips that share a forward pass, with the CPU in place of a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from footage import CLIPS
from torch import nn

from capmill.features import extractor as extractor_module
from capmill.features.backbone import Network
from capmill.features.cache_writer import fill_store, open_store
from capmill.features.extractor import Extractor, load_backbone
from capmill.features.sampling import sample_clips
from capmill.features.spec import FeatureSpec, Weights, get_stated_weights
from capmill.settings.features import Stream
from capmill.video.plan import plan_windows
from capmill.video.views import View, decode_views
from capmill.video.workers import WorkerPool

CPU = torch.device("cpu")
SPEC = FeatureSpec(weights=Weights(backbone="grid"), points=2)


class BatchSensitive(Network):
    """Its output depends on a point's index and the batch size, as a kernel's rounding may."""

    view, chunk = View(4, 4), 100

    def build(self, weights):
        self.batch_sizes = []
        return nn.Identity()

    def forward(self, pixels):
        self.batch_sizes.append(len(pixels) // SPEC.points)
        indices = torch.arange(len(pixels)) + 10 * len(pixels)
        return torch.stack([pixels.sum((1, 2, 3)), indices], 1), None


def test_a_resumed_extraction_forms_the_batches_of_an_unbroken_one(tmp_path, monkeypatch):
    network = BatchSensitive("grid", None, CPU, "float32")
    monkeypatch.setattr(extractor_module, "load_backbone", lambda *_: network)
    monkeypatch.setattr(extractor_module, "to_device", lambda values, _: torch.as_tensor(values))
    extractor = Extractor(SimpleNamespace(type="accelerator"), 2)
    extractor.batch_size = 4
    store = open_store(tmp_path, SPEC, extractor)
    with WorkerPool(1, 60) as workers:
        locations = {path.name: (str(path), None, None) for path in CLIPS}
        clips = list(sample_clips(locations, SPEC.points, workers).videos.values())
        fill_store(tmp_path, clips, [SPEC], extractor, workers)
        assert network.batch_sizes == [1, 1, 2, 4, 4]
        expected = [store.read(clip.key) for clip in clips]
        for clip, features in zip(clips, expected, strict=True):
            alone = network(decode_views(clip.plan, [network.view])[0][0], False)["features"]
            assert features[:, 0] == pytest.approx(alone[:, 0], rel=1e-3)
        last_in_batch = next(c for c, x in zip(clips, expected, strict=True) if x[0, 1] == 86)
        store.get_path(last_in_batch.key).unlink()
        network.batch_sizes.clear()
        report = fill_store(tmp_path, clips, [SPEC], extractor, workers)
    assert network.batch_sizes == [4] and report.computed == {last_in_batch.key}
    np.testing.assert_array_equal([store.read(clip.key) for clip in clips], expected)


def test_xclip_keeps_the_videos_of_a_pass_apart(data):
    xclip = load_backbone(get_stated_weights(Stream(backbone="xclip")), CPU, "float32")
    paths = sorted((data / "msrvtt-mini/videos").iterdir())[:2]
    views = [decode_views(plan_windows(str(path), 16)[0], [xclip.view])[0][0] for path in paths]
    batched = xclip.extract_batch(torch.from_numpy(np.stack(views)), True)
    for view, outputs in zip(views, batched, strict=True):
        alone = xclip(view, True)
        assert outputs["features"] == pytest.approx(alone["features"], abs=1e-3)
        assert outputs["category"].tolist() == alone["category"].tolist()
    assert batched[0]["category"][0] != batched[1]["category"][0]
    # Of 16 points, the even ones are one pass of the network.
    even = xclip(views[0][::2].copy(), False)["features"]
    assert batched[0]["features"][::2] == pytest.approx(even, abs=1e-3)
