"""The GPU code path of the models and backbones, tested on a fake device."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import VARIANTS, VOCABULARY, make_random_batch, make_tiny_task, tiny_model

from capmill.features.bank import FeatureBank
from capmill.models.rsfd import Rsfd
from capmill.runtime.cuda_graphs import should_use_cuda_graphs
from capmill.runtime.tensors import map_tensors
from capmill.settings.registry import BACKBONES

parametrize_variants = pytest.mark.parametrize("variant", range(len(VARIANTS)))


# One of each class.
NETWORKS = "resnet18 xclip siglip smolvlm-500m resnet101 x3d_m hara_resnet34 c3d".split()


def run_script(name, *arguments):
    if torch.__version__ < "2.10":
        pytest.skip("the fake device needs PyTorch 2.10 or later")
    script = Path(__file__).with_name(name)
    paths = [str(script.parents[1]), str(script.parents[2]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    process = subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def report():
    return run_script("run_on_fake_device.py")


@pytest.fixture(scope="module")
def pretrained():
    with tempfile.TemporaryDirectory() as directory:  # the weights take 2 GB
        return run_script("run_pretrained_on_fake_device.py", directory, *NETWORKS)


def test_fake_device_detects_syncs_and_mixed_devices(report):
    assert report["device_errors"] == [6, "aten.add.Tensor got tensors on two devices."]


@parametrize_variants
def test_training_step_has_no_sync_and_matches_cpu_loss(report, variant):
    assert report["device"][variant]["training_syncs"] == []
    assert report["device"][variant]["losses"] == pytest.approx(
        report["cpu"][variant]["losses"], 1e-4
    )


def test_training_loop_reads_one_scalar_per_epoch(report):
    assert report["epoch_syncs"] == [1, 1]


@parametrize_variants
def test_decoding_syncs_once_per_step_and_matches_cpu(report, variant):
    device, cpu = report["device"][variant], report["cpu"][variant]
    for search in ("search", "sample"):
        assert device[search]["syncs"] == device[search]["steps"] > 1
        assert device[search]["output"] == cpu[search]["output"]
    assert device["explain"]["syncs"] <= device["explain"]["steps"] + 1
    assert device["explain"]["output"] == pytest.approx(cpu["explain"]["output"], abs=2e-4)


def test_every_network_class_is_covered():
    others = {entry.code for entry in BACKBONES.values()} - {BACKBONES[n].code for n in NETWORKS}
    assert others == {"audio:Audio", "grid:Grid", "pixels:Pixels", "pixels:BoundedPixels"}


@pytest.mark.parametrize("name", NETWORKS)
def test_backbone_syncs_only_for_outputs_and_matches_cpu(pretrained, name):
    device, cpu = (pretrained[side]["backbones"][name] for side in ("device", "cpu"))
    assert device["syncs"] == (2 if name in ("x3d_m", "hara_resnet34") else 1)  # with the category
    assert device["output"] == pytest.approx(
        cpu["output"], abs=2e-3 * max(cpu["output"])
    )  # float16
    assert device["whole"] and not cpu["whole"]


def test_vlm_training_has_no_sync_and_decoding_syncs_once_per_step(pretrained):
    device, cpu = pretrained["device"]["vlm"], pretrained["cpu"]["vlm"]
    assert device["training_syncs"] == []
    assert device["losses"] == pytest.approx(cpu["losses"], 1e-4)
    for search in ("search", "sample"):
        assert device[search]["syncs"] == device[search]["steps"] > 1
        assert device[search]["output"] == cpu[search]["output"]
    assert device["explain"]["output"] == pytest.approx(cpu["explain"]["output"], abs=1e-3)


def test_captioner_matches_cpu(pretrained):
    expected = [f"a {colour} square grows" for colour in ("red", "green", "blue")]
    assert pretrained["device"]["captions"] == pretrained["cpu"]["captions"] == expected


def test_replayable_is_not_inherited(monkeypatch):
    class Inheriting(Rsfd): ...

    class Replayable(Rsfd):
        replayable = True

    model, gpu = tiny_model("rsfd"), torch.device("cuda")
    subclasses = [kind(model.settings, model.data) for kind in (Inheriting, Replayable)]
    assert [should_use_cuda_graphs(other, gpu, True) for other in subclasses] == [False, True]
    assert should_use_cuda_graphs(model, gpu, True)
    assert not should_use_cuda_graphs(model, gpu, False)
    assert not should_use_cuda_graphs(model, torch.device("cpu"), True)


@pytest.mark.parametrize(("name", "network"), [VARIANTS[3], VARIANTS[4]])
def test_loss_compiles_to_one_graph_per_bucket(name, network):
    model, graphs = tiny_model(name, stock_layers=True, **network), []
    compiled = torch.compile(
        model.loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for lengths in [(7, 6, 5, 3, 1), (6, 6, 5, 5, 1)]:
        batch = make_random_batch(model, lengths, bucketed=True)
        model.train()
        torch.manual_seed(0)
        loss = compiled(batch)
        torch.manual_seed(0)
        torch.testing.assert_close(loss, model.loss(batch))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_epoch_has_at_most_five_batch_shapes(name):
    rng, task = np.random.default_rng(0), make_tiny_task(name, batch_size=64)
    lengths = 2 + rng.gamma(3.5, 2.1, (320, 20)).astype(int)  # approximates MSR-VTT's lengths
    task = replace(
        task,
        captions=[["w1 " * length for length in video] for video in lengths],
        vocabulary=replace(VOCABULARY, max_words=28 if name == "rsfd" else 15),
        features=FeatureBank({"image": rng.random((320, 4, 9))}, [None] * 320),
    )
    model = tiny_model(name).create(task)
    batches = model.batches(replace(task, device=torch.device("meta")))
    shapes = {
        repr(map_tensors(lambda x: tuple(x.shape), batches.batch(0, step)))
        for step in range(batches.steps)
    }
    assert batches.steps == 100 and len(shapes) <= 5
