"""The training key follows the numerics of the code, and nothing else of it."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import make_tiny_task

from capmill.features.bank import ClipFeatures
from capmill.models.base import TrainingTask
from capmill.models.card import read_card
from capmill.plan import fingerprint, numerics
from capmill.runtime.syntax_hash import DocstringRemover, hash_tree
from capmill.settings.registry import load_model_class
from capmill.settings.training import TrainingSettings
from capmill.training.trainer import Trainer

# By numerics version: the loss, the gradient's norm and the weights' norm after each of three steps.
KNOWN_NUMBERS = json.loads(Path(__file__).with_name("known_numbers.json").read_text())
ADAPTER = Path(__file__).parents[1] / "released/format2/results/tiny/tuned/seed0/model"


def test_the_numerics_file_is_up_to_date():
    declared = {name: e["fingerprint"] for name, e in numerics.read_declared_numerics().items()}
    assert declared == numerics.compute_fingerprints(), (
        "Code that training or search imports has changed. If trained weights or captions change, "
        "raise the version in plan/numerics.json. Then run `python scripts/refresh_numerics.py`."
    )


def create_vlm_task():
    card = read_card(ADAPTER)
    ((name, source),) = card.locate_streams(ADAPTER).items()
    config = json.loads(Path(source.weights.path, "config.json").read_text())
    shape = (3, source.points, 64 * config["text_config"]["hidden_size"])
    arrays = np.random.default_rng(0).normal(size=shape).astype(np.float16)
    return TrainingTask(
        network=load_model_class("vlm").Settings(rank=4, alpha=8),
        training=TrainingSettings(batch_size=3, learning_rate=0.02),
        seed=5,
        streams={name: source},
        features=[ClipFeatures({name: array}) for array in arrays],
        captions=[["A red square.", "A red ball"], ["It goes down."], ["the dog goes over"]],
        vocabulary=None,
        starting_model=None,
        device=torch.device("cpu"),
        precision="float32",
    )


def measure_steps(name):
    settings = {"learning_rate": 0.01, "label_smoothing": 0.1, "weight_decay": 0.01}
    task = create_vlm_task() if name == "vlm" else make_tiny_task(name, **settings)
    torch.manual_seed(task.seed)
    model = load_model_class(name).create(task)
    batches = model.batches(task)
    trainer, rows = Trainer(model, task.training, task.precision, task.device, batches.steps), []
    for epoch in range(3):
        torch.manual_seed(epoch)
        loss = trainer.step(batches.batch(epoch, 0), model.learning_rate(task.training, epoch, 3))
        gradients = [p.grad for p in trainer.parameters if p.grad is not None]
        norms = [
            torch.cat([t.flatten() for t in ts]).norm() for ts in (gradients, trainer.parameters)
        ]
        rows.append([value.item() for value in (loss, *norms)])
    return rows


@pytest.mark.parametrize("name", ["rsfd", "vmsg", "vlm"])
def test_the_numerics_version_gives_its_known_numbers(name):
    version = numerics.read_declared_numerics()[name]["version"]
    np.testing.assert_allclose(measure_steps(name), KNOWN_NUMBERS[name][str(version)], rtol=1e-3)


def hash_source(source):
    return hash_tree(DocstringRemover().visit(ast.parse(source)))


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("def f(x):\n a = x\n return a", "def f(x):\n 'Text.'\n b = x # c\n return b", True),
        ("def f(x):\n a = 1\n return [a for a in x], a", "def f(x):\n a = 1\n return [b for b in x], a", True),
        ("def f():\n a = 1\n def g():\n  nonlocal a\n  a = 2", "def f():\n b = 1\n def g():\n  nonlocal b\n  b = 2", True),
        ("def f():\n a, b = g()\n return a - b", "def f():\n a, b = g()\n return b - a", False),
        ("def f(x):\n return [a for a in x], a", "def f(x):\n return [b for b in x], b", False),
        ("def f():\n global a\n a = 1", "def f():\n global b\n b = 1", False),
        ("def f():\n a = 1\n return locals()", "def f():\n b = 1\n return locals()", False),
        ("def f(a, b):\n return a", "def f(b, a):\n return b", False),
        ("class C:\n a = 1", "class C:\n b = 1", False),
        ("a = 1", "a = 1.0", False),
    ],
)  # fmt: skip
def test_only_the_names_of_local_variables_are_normalized(first, second, is_equal):
    assert (hash_source(first) == hash_source(second)) == is_equal


@pytest.fixture
def compute_id_after_edit(tmp_path, monkeypatch):
    """Edits a copy of the package, and gives RSFD's part of the training key."""
    package = shutil.copytree(
        fingerprint.PACKAGE, tmp_path / "capmill", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(fingerprint, "PACKAGE", package)

    def clear_caches():
        fingerprint._parse_package_module.cache_clear()
        numerics._hash_training_closures.cache_clear()

    def compute_id(module, old, new, compute=lambda: numerics.compute_code_ids("rsfd")[0]):
        source = (package / module).read_text()
        assert old in source
        (package / module).write_text(source.replace(old, new))
        clear_caches()
        return compute()

    yield compute_id
    clear_caches()


def test_the_key_follows_any_code_that_training_imports(compute_id_after_edit):
    original = numerics.compute_code_ids("rsfd")[0]
    assert compute_id_after_edit("training/loop.py", "previous_count", "earlier_count") == original
    assert compute_id_after_edit("runtime/device.py", "torch.bfloat16", "torch.float16") != original


def test_the_caption_key_follows_decoding_code_and_no_planning_code(compute_id_after_edit):
    compute = numerics.compute_search_code_id
    original = compute()
    assert compute_id_after_edit("stages/search.py", '"gather"', '"other"', compute) == original
    edit = ("inference/decoding/decoder.py", "round(p, 4)", "round(p, 3)")
    assert compute_id_after_edit(*edit, compute) != original


@pytest.mark.parametrize("line", ["log.mul_({})", "progress.add({})", "raise Skip({})"])
def test_a_projects_code_is_hashed_whole(here, line):
    hashes = set()
    for value in (1, 2):
        (here / "mine.py").write_text(f"def compute_loss(log, progress):\n    {line.format(value)}")
        hashes.add(numerics.compute_code_ids("mine:Model")[0])
        hashes.add(fingerprint.hash_backbone_code("mine:Backbone"))
    assert len(hashes) == 4
