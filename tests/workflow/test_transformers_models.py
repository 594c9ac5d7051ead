"""Fine-tuning a transformers model through the workflow, with a tiny random Qwen3-VL."""

import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from vlm.checkpoints import tiny_qwen

from capmill import Captioner
from capmill.features.spec import Weights
from capmill.features.weight_size import estimate_weight_bytes
from capmill.plan.experiments.resolver import Resolver
from capmill.plan.shipped import project_files
from capmill.settings.config import load_config
from capmill.training.trainer import Trainer

RECIPE = {
    "points": 2,
    "network": {"max_tokens": 6, "captions_per_clip": 1, "rank": 4},
    "training": {"batch_size": 4, "learning_rate": 0.01, "precision": "float32"},
}


@pytest.fixture
def qwen_project(project):
    tiny_qwen(project.directory / "qwen", "Qwen3VL")
    project.set("datasets.tiny.recipes.chat", RECIPE)
    project.set("experiments.tuned", {"extend": "vlm", "model": "qwen", "training": {"epochs": 1}})
    project.edit_captions(lambda rows: list({row[0]: row for row in rows}.values()))
    return project


def train_adapter(project, experiment="tuned", seed=0):
    directory = project.build("train", experiment=experiment, seed=seed)
    weights = load_file(directory / "adapter_model.safetensors")
    return torch.cat([tensor.flatten() for tensor in weights.values()])


@pytest.mark.parametrize(
    ("stated", "is_trained"),
    [
        ({}, False),
        ({"extend": "pretrained"}, False),
        ({"extend": "vlm"}, True),
        ({"extend": "best"}, True),
        ({"training": {"epochs": 2}}, True),
    ],
)
def test_a_model_is_fine_tuned_only_on_request(stated, is_trained):
    config = load_config({"experiments": {"other": {"model": "hf/org/name", **stated}}}, None)
    experiment = Resolver(config).resolve_model("demo", "other")
    assert experiment.is_trained == is_trained and experiment.training.learning_rate == 2.5e-4
    assert experiment.streams["frames"].backbone == "hf/org/name"


def test_a_sweep_multiplies_a_default_that_is_not_stored():
    stated = {
        "extend": "vlm",
        "model": "hf/org/name",
        "sweep": {"key": "network.rank", "times": [2]},
    }
    resolver = Resolver(load_config({"experiments": {"ranks": stated}}, None))
    [variant] = resolver.catalogue.list_rows("ranks")
    assert resolver.resolve_model("demo", variant).network.rank == 32


def test_consensus_decoding_reuses_the_adapter_and_the_directory_stands_alone(
    qwen_project, tmp_path
):
    project = qwen_project
    stated = {"streams": ["frames", "image"], "search": {"samples": 4, "neighbours": 3}}
    project.set("experiments.consensus", {"extend": "tuned", **stated})
    train_adapter(project)
    runs, captions = set(project.directory.glob("cache/training/*")), project.captions("consensus")
    assert set(project.directory.glob("cache/training/*")) == runs
    copy = shutil.copytree(
        project.directory / "results/tiny/consensus/seed0/model", tmp_path / "copy"
    )
    shutil.rmtree(project.directory / "qwen")
    rows = Captioner.load(copy).caption(sorted(project.directory.glob("clips/*"))[-4:])
    assert [row.caption for row in rows] == captions


def test_an_interrupted_run_resumes_to_the_same_weights(qwen_project, monkeypatch):
    project, run_step, step_indices = qwen_project, Trainer.step, []
    project.set("machine.checkpoint_seconds", 1e-6)
    expected = train_adapter(project)
    for name in ("cache/training", "results/tiny/tuned/seed0"):
        shutil.rmtree(project.directory / name)

    def interrupt_third_step(trainer, *arguments):
        step_indices.append(trainer.steps)
        if len(step_indices) == 3:
            raise InterruptedError
        return run_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", interrupt_third_step)
    with pytest.raises(InterruptedError):
        train_adapter(project)
    assert torch.equal(train_adapter(project), expected) and step_indices == [0, 1, 2, 2]


def test_the_adapter_depends_on_the_seed_the_videos_and_the_checkpoint(qwen_project):
    project = qwen_project
    adapters = [train_adapter(project), train_adapter(project, seed=1)]
    first, second = project.directory / "clips/000.mp4", project.directory / "clips/001.mp4"
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    adapters.append(train_adapter(project))
    tiny_qwen(project.directory / "qwen", "Qwen3VL", reply_prefix="Caption:")
    adapters.append(train_adapter(project))
    assert len({adapter.sum().item() for adapter in adapters}) == 4


def test_training_starts_from_another_adapter(qwen_project):
    training = {"start_from": "tiny_tuned", "learning_rate": 1e-9, "batch_size": 12}
    qwen_project.set("experiments.more.training", training)
    actual = train_adapter(qwen_project, "more")
    torch.testing.assert_close(actual, train_adapter(qwen_project))


def test_the_custom_loss_of_the_page_on_extending_trains(qwen_project):
    project, page = qwen_project, (project_files() / "docs/extending.md").read_text()
    code = re.search(r"`my_vlm_loss\.py`:\n\n```python\n(.*?)```", page, re.S)[1]
    (project.directory / "my_vlm_loss.py").write_text(code)
    focal = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])["experiments"]["focal"]
    focal |= {"backbones": {"frames": {"backbone": "pixels", "weights": "qwen"}}}
    project.set("experiments.focal", focal | {"training": {"epochs": 1}})
    project.set("experiments.plain", {"extend": "focal", "network": {"gamma": 0}})
    expected = train_adapter(project)
    torch.testing.assert_close(train_adapter(project, "plain"), expected, rtol=0, atol=1e-3)
    assert not torch.equal(train_adapter(project, "focal"), train_adapter(project, "plain"))


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("org/Name3.5-VL-8B-Instruct", "bfloat16", 16e9),
        ("org/Name-30B-A3B", "auto", 120e9),
        ("org/name2-256m-video", "float32", 1.024e9),
        ("org/name-4bit", "float16", 4e9),
    ],
)
def test_the_size_of_uncached_weights_comes_from_their_name(name, dtype, expected):
    assert estimate_weight_bytes(Weights(hub=name), dtype) == pytest.approx(expected)


@pytest.mark.parametrize("stage", ["train", "search", "caption"])
def test_memory_requests_follow_the_weights(project, stage):
    def get_memory_mb(model):
        stated = {"extend": "vlm", "model": model, "network": {"dtype": "bfloat16"}}
        project.set("experiments.large", stated)
        project.set("collections.all", {"videos": "clips", "model": model, "dtype": "bfloat16"})
        run = (
            {"collection": "all", "shard": 0}
            if stage == "caption"
            else {"experiment": "large", "seed": 0}
        )
        return project.plan(stage, **run)[1][-1].cost.memory_mb

    difference = get_memory_mb("hf/org/name-72B") - get_memory_mb("hf/org/name-2B")
    assert difference == pytest.approx(1.1 * 2 * 70_000)
