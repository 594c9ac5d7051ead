"""`quick`, with real SigLIP weights; and `pretrained`, `vlm` and `best`, with a tiny random SmolVLM2."""

import shutil

import pytest
from vlm.checkpoints import tiny_qwen, tiny_smolvlm

from capmill import Captioner
from capmill.runtime.errors import CapmillError

COLOURS = ["red", "green", "blue", "yellow"]


def caption_with_copied_model(project, experiment, tmp_path):
    shutil.copytree(project.directory / f"results/tiny/{experiment}/seed0/model", tmp_path / "copy")
    files = sorted(project.directory.glob("clips/*"))[-4:]
    return [found.caption for found in Captioner.load(tmp_path / "copy").caption(files)]


def test_test_captions_reach_nothing_and_the_model_directory_stands_alone(project, tmp_path):
    directory = "results/tiny/quick/seed0/model"
    project.set("feature_sets.modern.points", 1)
    project.set(
        "experiments.quick", {"training": {"epochs": 6}, "search": {"samples": 20, "rerank": 2}}
    )
    captions, card = project.captions("quick"), project.json(f"{directory}/model.json")
    assert (
        len(project.json(f"{directory}/neighbours.json")["captions"]) == 12
    )  # training clips only
    assert card["language_model"]["hub"] == "distilbert/distilgpt2"
    assert [caption.split()[1] for caption in captions] == COLOURS
    assert caption_with_copied_model(project, "quick", tmp_path) == captions

    project.edit_captions(
        lambda rows: [(v, "a zebra sings" if s == "test" else c, s) for v, c, s in rows]
    )
    shutil.rmtree(project.directory / "cache/training")
    project.build("model", experiment="quick", seed=0)
    assert project.json(f"{directory}/model.json")["files"] == card["files"]


def test_captions_in_another_language_are_not_judged_as_english(project):
    search = {"samples": 20, "rerank": 2, "rerank_weight": 0, "fluency_weight": 0.1}
    project.set("experiments.rsfd", {"search": search, "training": {"epochs": 1}})
    colours = {"red": "rotes", "green": "grünes", "blue": "blaues", "yellow": "gelbes"}
    german = {word: f"ein {colour} Bild" for word, colour in colours.items()}
    project.edit_captions(
        lambda rows: [
            (v, next((german[w] for w in c.split() if w in german), c), s) for v, c, s in rows
        ]
    )
    directory = project.build("model", experiment="rsfd", seed=0)
    assert project.json(directory / "model.json")["language_model"] is None


@pytest.fixture
def small_vlm(project):
    tiny_smolvlm(project.directory / "base")
    project.set("weights", {"smolvlm-500m": "base"})
    project.set("feature_sets.quick.precision", "float32")
    training = {"epochs": 12, "batch_size": 4, "learning_rate": 0.02, "precision": "float32"}
    project.set(
        "datasets.tiny.recipes.vlm",
        {"points": 1, "network": {"max_tokens": 12}, "training": training},
    )
    project.edit_captions(lambda rows: [row for row in rows if row[1].startswith("A ")])
    return project


def test_best_reuses_the_adapter_and_can_pool_another_model(small_vlm, tmp_path):
    project = small_vlm
    project.set("experiments.best.pool", "rsfd")
    project.set("experiments.best.backbones.image.points", 1)
    project.set("experiments.best.search", {"samples": 8, "rerank": 2, "rerank_weight": 1})
    tuned = project.captions("vlm")
    assert tuned == [f"A {colour} square grows." for colour in COLOURS]
    project.build("train", experiment="rsfd", seed=0)
    trained = sorted(project.directory.glob("cache/training/*"))
    assert (
        project.captions("best") == tuned
        and sorted(project.directory.glob("cache/training/*")) == trained
    )
    shutil.rmtree(project.directory / "base")
    assert caption_with_copied_model(project, "best", tmp_path) == tuned


@pytest.mark.parametrize(("copy_count", "expected"), [(1, None), (9, 32)])
def test_a_repeat_limit_is_in_the_training_key_only_if_it_applies(small_vlm, copy_count, expected):
    project = small_vlm
    project.edit_captions(lambda rows: [(v, f"{text} " * copy_count, s) for v, text, s in rows])
    project.set("datasets.tiny.recipes.vlm.training.epochs", 1)
    cards = []
    for max_repeat in ("auto", None):
        project.set("experiments.vlm.network", {"max_repeat": max_repeat})
        cards.append(project.json(project.build("train", experiment="vlm", seed=0) / "model.json"))
    assert [card["state"].get("max_repeat") for card in cards] == [expected, None]
    assert (cards[0]["training"]["key"] == cards[1]["training"]["key"]) == (expected is None)


def test_a_pretrained_model_is_scored_without_training_even_where_all_is_test(small_vlm, tmp_path):
    project = small_vlm
    project.set("datasets.tiny.split", "test")
    result = project.result("pretrained")
    assert (result["clips"], result["validation"], result["runs"][0]["training"]) == (
        20,
        None,
        None,
    )
    assert (
        caption_with_copied_model(project, "pretrained", tmp_path)
        == project.captions("pretrained")[-4:]
    )


def test_the_pretrained_model_extracts_only_the_clips_that_it_captions(small_vlm):
    project = small_vlm

    def count_stored_features():
        return len(list(project.directory.glob("cache/features/smolvlm*/*/*.zip")))

    def build_captions(experiment):
        path = project.build("search", experiment=experiment, seed=0)
        return {row["image_id"]: row["caption"] for row in project.json(path)}

    target = "results/tiny/pretrained/features.json"
    project.run(target)
    assert (
        count_stored_features() == len(project.json(target)["entries"]) == 8
    )  # 4 to validate and 4 to test
    project.edit_captions(lambda rows: [(v, c, "test" if v == "000" else s) for v, c, s in rows])
    alone = build_captions("pretrained")
    assert count_stored_features() == 9 and len(alone) == 5 and "000" in alone

    project.build("train", experiment="vlm", seed=0)
    assert count_stored_features() == 20
    project.set("experiments.moved", {"trained": "tiny_pretrained"})
    assert build_captions("moved") == alone


@pytest.mark.parametrize(
    ("stated", "clips"),
    [
        ({"extend": "pretrained"}, 8),
        ({"extend": "pretrained", "search": {"samples": 4}}, 20),
        ({"extend": "pretrained", "search": {"samples": 4}, "pool": "rsfd"}, 20),
        ({"extend": "vlm"}, 20),
        ({"trained": "tiny_rsfd"}, 20),  # whose test clips are checked against those for training
    ],
)
def test_whatever_reads_training_clips_has_their_features(small_vlm, stated, clips):
    small_vlm.set("experiments.row", stated)
    index = small_vlm.json(small_vlm.build("gather", experiment="row"))
    assert len(index["entries"]) == clips and index["left_out"] == []


def test_the_pretrained_model_needs_its_test_videos(small_vlm):
    (small_vlm.directory / "clips/016.mp4").write_bytes(b"no video")
    with pytest.raises(CapmillError, match="Unreadable test videos"):
        small_vlm.build("gather", experiment="pretrained")
    small_vlm.set("datasets.tiny.allow_missing", True)
    index = small_vlm.json(small_vlm.build("gather", experiment="pretrained"))
    assert [clip["video"] for clip in index["left_out"]] == ["016"] and len(index["entries"]) == 7


def test_any_chat_model_is_an_experiment_and_its_frames_are_not_stored(project, tmp_path):
    tiny_qwen(project.directory / "qwen")
    project.set("experiments.other", {"model": "qwen", "points": 1, "network": {"max_tokens": 4}})
    before, captions = project.store(), project.captions("other")
    assert (
        project.store() == before
        and caption_with_copied_model(project, "other", tmp_path) == captions
    )
