"""Trains and decodes with every variant on the fake device, and prints the results as JSON."""

import json
import tempfile
from pathlib import Path

import torch
from fake_device import DEVICE, FakeDeviceMode
from networks import CAPTIONS, VARIANTS, make_tiny_task

from capmill.models import rsfd, word_batches
from capmill.settings.registry import load_model_class
from capmill.training.checkpoint import Checkpoint
from capmill.training.loop import train_model
from capmill.training.trainer import Trainer

OPTIMISER = {"averaging": 1, "clip_norm": 5, "clip_value": 5, "weight_decay": 1e-3}


def run_variant(name, network, device, syncs):
    task = make_tiny_task(name, network, device, label_smoothing=0.1, **OPTIMISER)
    torch.manual_seed(0)
    model = load_model_class(name).create(task)
    batches, clips = model.batches(task), task.features[:3]
    trainer = Trainer(model, task.training, task.precision, task.device, batches.steps)
    syncs.clear()
    losses = [trainer.step(batches.batch(0, step), 1e-3) for step in range(2)]
    report = {"training_syncs": list(syncs), "losses": [loss.item() for loss in losses]}
    steps, step = [], model.eval().step
    model.step = lambda *args: steps.append(1) or step(*args)
    searches = {
        "search": lambda: [result[0].text for result in model.search(clips, 3)],
        "sample": lambda: [result.text for result in model.sample(clips[:1], 4, 0.7)[0]],
        "explain": lambda: [word.probability for word in model.explain(clips[:1], ["w1 w2"])[0]],
    }
    for key, search in searches.items():
        syncs.clear()
        steps.clear()
        report[key] = {"output": search(), "syncs": len(syncs), "steps": len(steps)}
    return report


def count_epoch_syncs(syncs):
    """Count scalar reads in epochs of one and four steps, with dropout and cached features."""
    word_batches.spare_memory = lambda device: 1e9
    counts = []
    for size in (24, 6):
        task = make_tiny_task(
            "vmsg", {"dropout": 0.1}, DEVICE, epochs=1, batch_size=size, **OPTIMISER
        )
        syncs.clear()
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = Checkpoint(Path(directory, "checkpoint.pt"), 1e9)
            checkpoint.is_due = lambda epoch_ended: False
            model = load_model_class("vmsg")
            train_model(model, task, task.features, CAPTIONS, checkpoint, lambda epoch: None)
        counts.append(syncs.count("aten._local_scalar_dense.default"))
    return counts


def trigger_device_errors(syncs):
    """Check that the fake device detects synchronisation and mixed devices."""
    x = torch.ones(3, device=DEVICE)
    syncs.clear()
    x.sum().item(), x.nonzero(), x[x > 0], x.cpu(), x.tolist(), torch.ones(3).to(DEVICE)
    try:
        x + torch.ones(3)
    except RuntimeError as error:
        return [len(syncs), str(error)]
    return None


if __name__ == "__main__":
    rsfd._LABEL_DROPOUT = 0
    on_cpu = [run_variant(name, network, "cpu", []) for name, network in VARIANTS]
    with FakeDeviceMode() as device:
        report = {
            "cpu": on_cpu,
            "device": [
                run_variant(name, network, DEVICE, device.syncs) for name, network in VARIANTS
            ],
            "epoch_syncs": count_epoch_syncs(device.syncs),
            "device_errors": trigger_device_errors(device.syncs),
        }
    print(json.dumps(report))
