"""Initialisation and serialisation of the word-level models."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import SIZES, VARIANTS, VOCABULARY, make_tiny_task, random_clips, tiny_model

from capmill.features.bank import FeatureBank
from capmill.features.spec import FeatureSpec
from capmill.models.card import ModelCard, read_card
from capmill.plan.experiments.resolver import get_builtin_resolver
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import load_model_class
from capmill.text.vocabulary import build_vocabulary
from capmill.training.trainer import Trainer

CPU = torch.device("cpu")
RELEASED = Path(__file__).parents[1] / "released/format1/results/tiny"


def load_model(directory):
    card = read_card(directory)
    return load_model_class(card.model).load(card, directory, CPU)


@pytest.mark.parametrize(("name", "network"), VARIANTS)
def test_save_and_load_round_trip(tmp_path, name, network):
    model, clips = tiny_model(name, **network), random_clips(3)
    streams, state = {"image": FeatureSpec(points=4)}, model.save(tmp_path)
    card = ModelCard(model=name, network=model.settings.to_dict(), streams=streams, state=state)
    card.with_checksums(tmp_path).write(tmp_path / "model.json")
    assert load_model(tmp_path).search(clips, 3) == model.search(clips, 3)


def test_format_1_model_loads_without_unused_parameters():
    model = load_model(RELEASED / "lstm-mean/seed0/model")
    assert model.output.out_features == 14
    assert not [name for name in model.state_dict() if name.startswith("attend")]


@pytest.mark.parametrize(
    "edit",
    [
        lambda v: v["words"].insert(5, v["words"].pop(6)),
        lambda v: v["words"].__setitem__(-1, "red"),
        lambda v: v["words"].__setitem__(-1, "yellow box"),
        lambda v: v["words"].__setitem__(0, "pad"),
        lambda v: v["words"].pop(),
        lambda v: [v[key].pop() for key in ("words", "counts", "classes")],
        lambda v: v["classes"].__setitem__(-1, 7),
        lambda v: v.update(max_words=9),
        lambda v: v.update(words=3),
        lambda v: v.pop("counts"),
    ],
)
def test_edited_format_1_vocabulary_is_rejected(tmp_path, edit):
    directory = shutil.copytree(RELEASED / "rsfd/seed0/model", tmp_path / "model")
    vocabulary = json.loads((directory / "vocabulary.json").read_text())
    edit(vocabulary)
    (directory / "vocabulary.json").write_text(json.dumps(vocabulary))
    with pytest.raises(CapmillError, match=r"vocabulary\.json"):
        load_model(directory)


def test_fine_tuned_format_1_vocabulary_may_be_unsorted(tmp_path):
    directory = shutil.copytree(RELEASED / "rsfd/seed0/model", tmp_path / "model")
    for name, old, new in [
        ("vocabulary.json", "0, 8, 8, 8", "0, 0, 8, 9"),
        ("model.json", '"random"', '"the starting model\'s"'),
    ]:
        (directory / name).write_text((directory / name).read_text().replace(old, new))
    assert load_model(directory).data.vocabulary.counts[4:7] == [0, 8, 9]


def test_stream_kind_is_independent_of_its_name():
    task = make_tiny_task("vmsg")
    kinds = {"image": "sound", "category": "vectors", "audio": "vectors"}
    streams = {name: FeatureSpec(points=4, kind=kind) for name, kind in kinds.items()}
    model = load_model_class("vmsg").create(replace(task, streams=streams))
    assert [tuple(layer.weight.shape) for layer in model.projections] == [(4, 9), (6, 1), (6, 5)]


def test_notes_and_facts():
    task = make_tiny_task("rsfd", {"category_labels": True})
    model = load_model_class("rsfd").create(task)
    assert not model.notes and model.facts == {"embeddings": "random", "category_labels": True}
    constant_features = FeatureBank({"image": [np.ones((4, 9))] * 8}, [None] * 8)
    no_rare_words = replace(VOCABULARY, classes=[1] * len(VOCABULARY))
    model = load_model_class("rsfd").create(
        replace(task, features=constant_features, vocabulary=no_rare_words)
    )
    assert not model.facts["category_labels"]
    assert [note[:25] for note in model.notes] == [
        "No word is low-frequency,",
        "The stream 'image' barely",
    ]


def test_fine_tuning_preserves_token_and_label_ids():
    starting_model = tiny_model("rsfd", category_labels=True, labels="zb")
    vocabulary, _ = build_vocabulary([["new w3"]], 1, 9, 0.015, 0.0015)
    task = make_tiny_task("rsfd", {"category_labels": True})
    model = load_model_class("rsfd").create(
        replace(task, vocabulary=vocabulary, starting_model=starting_model)
    )
    assert model.data.vocabulary.words == [*VOCABULARY.words, "new"]
    assert model.categories == ["z", "b", "a"]
    assert torch.equal(model.output.weight[:-1], starting_model.output.weight)
    assert torch.equal(
        model.category_embedding.weight[:-1], starting_model.category_embedding.weight
    )


def test_the_documented_model_learns_its_captions():
    page, module = (RELEASED.parents[4] / "docs/extending.md").read_text(), {"__name__": __name__}
    exec(re.search(r"`my_model.py`:\n\n```python\n(.*?)```", page, re.S)[1], module)
    captions = [[f"w{n} w{n + 1}"] for n in range(8)]
    task = replace(
        make_tiny_task("rsfd"), network=module["GruSettings"](width=32), captions=captions
    )
    model = module["Gru"].create(task)
    trainer, batches = Trainer(model, task.training, "float32", CPU, 2), model.batches(task)
    for step in range(160):
        trainer.step(batches.batch(*divmod(step, 2)), 0.02)
    assert [
        [candidates[0].text] for candidates in model.eval().search(task.features, 3)
    ] == captions


def test_glove_initialises_embeddings(tmp_path):
    path, words = tmp_path / "glove.txt", ["other", "w0 . .", "w0", "w3"]
    path.write_text("".join(f"{word} {' '.join([str(n)] * 10)}\n" for n, word in enumerate(words)))
    task = make_tiny_task("vmsg", glove=str(path))
    model = load_model_class("vmsg").create(task)
    assert model.facts["embeddings"] == "GloVe, for 2 of 24 words"
    assert model.embedding.weight[[4, 7]].tolist() == [[2] * 10, [3] * 10]
    path.write_text("w0 1 2 3\n")
    with pytest.raises(CapmillError, match="3 numbers"):
        load_model_class("vmsg").create(task)


@pytest.mark.parametrize("dataset", ["msrvtt", "msvd"])
def test_every_shipped_word_level_experiment_learns(dataset):
    resolver = get_builtin_resolver()
    entries = resolver.catalogue.entries
    names = [name for name, entry in entries.items() if entry.stated.get("model") in SIZES]
    experiments = [resolver.resolve_model(dataset, name) for name in names]
    distinct = {(experiment.model, experiment.network): experiment for experiment in experiments}
    assert len(distinct) > 10
    for (name, network), experiment in distinct.items():
        # At the paper's tau, captions this short keep one phrase, which leaves nothing to attend to.
        tau = {"tau": 0.4} if name == "vmsg" else {}
        task = make_tiny_task(name, network.to_dict() | SIZES[name] | tau)
        settings = experiment.training.model_copy(update={"weight_decay": 0})
        model = load_model_class(name).create(task)
        trainer, batch = (
            Trainer(model, settings, "float32", CPU, 1),
            model.batches(task).batch(0, 0),
        )
        before = {key: value.clone() for key, value in model.named_parameters()}
        losses = [trainer.step(batch, 1e-2).item() for _ in range(4)]
        assert losses[-1] < 0.99 * losses[0]
        assert not [key for key, value in model.named_parameters() if value.equal(before[key])]
