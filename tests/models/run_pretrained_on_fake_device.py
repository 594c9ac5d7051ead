"""Runs the pretrained networks and the captioner on the fake device, and prints JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from fake_device import DEVICE, FakeDeviceMode
from footage import CLIPS, MODEL

from benchmarks import random_inputs
from capmill import Captioner
from capmill.features.extractor import Extractor
from capmill.features.spec import FeatureSpec
from capmill.inference.model_source import ModelSource
from capmill.models.vlm.smolvlm import SmolVlm
from capmill.settings.registry import BACKBONES
from capmill.training.trainer import Trainer
from capmill.video.plan import plan_windows
from capmill.video.views import decode_views

CPU = torch.device("cpu")


def run_backbone(weights, device, syncs):
    """Extract features from a real video, as the features stage does."""
    points = BACKBONES[weights.backbone].points_multiple
    source, extractor = (
        FeatureSpec.from_backbone(weights, None, points, "float32"),
        Extractor(device, 1),
    )
    extractor.get_backbone(source).chunk = 2 * points if device != CPU else points
    extractor.batch_size = 2
    (plan,) = plan_windows(str(CLIPS[0]), points)
    inputs = extractor.decode_inputs(plan, [source], lambda views: decode_views(plan, views)[0])
    syncs.clear()
    [[(_, first), (_, second)]] = extractor.extract_batches(lambda _: inputs, [range(2)])
    np.testing.assert_allclose(first[source], second[source], rtol=0.01, atol=0.01)
    output = first[source].ravel()[:64].tolist()
    return {"output": output, "syncs": len(syncs), "whole": inputs[0].needs_resize}


def run_vlm(directory, device, syncs):
    task = random_inputs.make_vlm_task(device, "float32", directory)
    torch.manual_seed(0)
    model, clips = SmolVlm.create(task), task.features[:2]
    batches = model.batches(task)
    trainer = Trainer(model, task.training, task.precision, device, batches.steps)
    syncs.clear()
    losses = [trainer.step(batches.batch(0, step), 1e-2) for step in range(2)]
    report = {"training_syncs": list(syncs), "losses": [loss.item() for loss in losses]}
    steps = []
    model.eval().language.register_forward_hook(lambda *_: steps.append(1))
    searches = {
        "search": lambda: [result[0].text for result in model.search(clips, 2)],
        "sample": lambda: [result.text for result in model.sample(clips, 3, 0.7)[1]],
        "explain": lambda: [np.log(w.probability) for w in model.explain(clips[:1], ["a b"])[0]],
    }
    for key, search in searches.items():
        syncs.clear()
        steps.clear()
        report[key] = {"output": search(), "syncs": len(syncs), "steps": len(steps)}
    return report


def run_captioner(model, device):
    captioner = Captioner(ModelSource(origin=model), device)
    return [result.caption for result in captioner.caption(CLIPS[:3])]


def run_all(directory, weights, device, syncs):
    return {
        "backbones": {
            name: run_backbone(backbone_weights, device, syncs)
            for name, backbone_weights in weights.items()
        },
        "vlm": run_vlm(directory / "vlm", device, syncs),
        "captions": run_captioner(MODEL, device),
    }


if __name__ == "__main__":
    directory, weights = Path(sys.argv[1]), {}
    for name in sys.argv[2:]:
        (directory / name).mkdir()
        weights[name] = random_inputs.write_random_weights(name, directory / name)
    on_cpu = run_all(directory, weights, CPU, [])
    with FakeDeviceMode() as device:
        print(
            json.dumps({"cpu": on_cpu, "device": run_all(directory, weights, DEVICE, device.syncs)})
        )
