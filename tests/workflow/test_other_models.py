"""Rows that are not trained here as shipped: captions from a file, a finished model, one's own code."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from projects import CONFIG, draw, write_table

from capmill import Captioner
from capmill.plan.shipped import project_files
from capmill.runtime.errors import CapmillError

COLOURS = ["red", "green", "blue", "yellow"]
RIGHT = [f"a {colour} square grows" for colour in COLOURS]
MODEL = "results/tiny/rsfd/seed0/model"
FIRST_RELEASE = Path(__file__).parents[1] / "released/format1" / MODEL


def test_predictions_need_no_videos_and_files_are_seeds(project):
    names = [path.stem for path in sorted(project.directory.glob("clips/*"))]
    shutil.rmtree(project.directory / "clips")
    project.set("datasets.tiny.videos", [])
    project.set("experiments.theirs", {"predictions": ["all.csv", "test.json"]})
    write_table(
        project.directory / "all.csv",
        [*zip(names, RIGHT * 5, strict=True), ("other", "a")],
        ("video", "prediction"),
    )
    (project.directory / "test.json").write_text(json.dumps(dict.fromkeys(names[16:], "cows sing")))
    result = project.result("theirs")
    assert [run["metrics"]["ROUGE-L"] for run in result["runs"]] == pytest.approx([100, 0])
    assert (
        result["runs"][0]["validation"]["ROUGE-L"] == pytest.approx(100)
        and result["validation"] is None
    )

    (project.directory / "test.json").write_text(json.dumps(dict.fromkeys(names[17:], "cows sing")))
    with pytest.raises(CapmillError, match="no caption for 1 of the 4 test clips: 016"):
        project.build("predictions", experiment="theirs", seed=1)
    project.set("datasets.tiny.allow_missing", True)
    assert len(project.json(project.build("predictions", experiment="theirs", seed=1))) == 3


@pytest.fixture
def with_new_clips(project):
    for number, colour in enumerate(COLOURS):
        draw(project.directory / f"new/{number}.mp4", colour, 70 + number)
    write_table(project.directory / "new.csv", enumerate(RIGHT), ("video", "caption"))
    project.set("datasets.new", {"videos": "new", "captions": "new.csv", "split": "test"})
    return project


@pytest.mark.parametrize("trained", ["tiny_rsfd", "kept"])
def test_a_finished_model_captions_another_dataset_but_not_its_own_training_videos(
    with_new_clips, trained
):
    project = with_new_clips
    shutil.copytree(project.directory / MODEL, project.directory / "kept")
    project.set("experiments.moved", {"trained": trained})
    before = sorted(project.directory.glob("cache/training/*"))
    assert project.captions("moved", "new") == RIGHT
    assert sorted(project.directory.glob("cache/training/*")) == before
    shutil.copy(project.directory / "clips/001.mp4", project.directory / "new/1.mp4")
    with pytest.raises(CapmillError, match="was trained on 1 of the test clips: 1"):
        project.captions("moved", "new")


def test_a_starting_model_must_not_have_seen_the_test_clips(project):
    project.set("datasets.second", {**CONFIG["datasets"]["tiny"], "captions": "second.csv"})
    swapped = {"train": "test", "test": "train", "val": "val"}
    shutil.copy(project.directory / "captions.csv", project.directory / "first.csv")
    project.edit_captions(lambda rows: [(v, c, swapped[s]) for v, c, s in rows])
    (project.directory / "captions.csv").rename(project.directory / "second.csv")
    shutil.copytree(project.directory / MODEL, project.directory / "start")
    project.set("experiments.tuned.training.start_from", "start")
    with pytest.raises(CapmillError, match="was trained on 12 of the test clips"):
        project.build("train", dataset="second", experiment="tuned", seed=0)


def test_of_a_first_release_directory_the_result_says_that_it_cannot_tell(project):
    project.set("experiments.tuned.training", {"start_from": str(FIRST_RELEASE), "epochs": 1})
    assert any("cannot tell" in note for note in project.result("tuned")["notes"])


def test_the_page_on_extending_works(project, tmp_path):
    page = (project_files() / "docs/extending.md").read_text()
    files = dict(re.findall(r"^`(\w+\.py)`:\n\n```python\n(.*?)```", page, re.S | re.M))
    for name, code in files.items():
        (project.directory / name).write_text(code)
    project.set(
        "experiments", yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])["experiments"]
    )
    target = "results/tiny/mine/seed0/captions.json"
    project.run(target)
    assert [row["caption"] for row in project.json(target)] == RIGHT

    directory = shutil.copytree(
        project.directory / "results/tiny/mine/seed0/model", tmp_path / "copy"
    )
    with pytest.raises(CapmillError, match=r"holds code of its own.*--trust-code"):
        Captioner.load(directory)
    clip = project.directory / "clips/016.mp4"
    assert Captioner.load(directory, trust_code=True).caption(clip)[0].caption == RIGHT[0]

    module = project.json(directory / "model.json")["model"].partition(":")[0]
    (project.directory / f"{module}.py").write_text(files[f"{module}.py"] + "\nCHANGED = True\n")
    assert "train" in project.would_run(target)


@pytest.mark.parametrize("stated", [{"trained": "theirs"}, {"training": {"start_from": "theirs"}}])
def test_a_config_runs_no_code_that_a_directory_names_unless_it_says_so(project, stated):
    directory = shutil.copytree(project.directory / MODEL, project.directory / "theirs")
    (directory / "model.json").write_text(
        json.dumps(project.json(directory / "model.json") | {"model": "theirs_model:Model"})
    )
    (project.directory / "theirs_model.py").write_text("open('ran', 'w').close()")
    project.set("experiments.moved", stated)
    with pytest.raises(CapmillError, match="trust_code: true"):
        project.captions("moved")
    assert not (project.directory / "ran").exists()


@pytest.mark.parametrize("stated", [{"trained": MODEL}, {"training": {"start_from": MODEL}}])
def test_a_first_release_directory_is_never_rebuilt_for_being_named(project, stated):
    shutil.rmtree(project.directory / MODEL)
    shutil.copytree(FIRST_RELEASE, project.directory / MODEL)
    project.set("experiments.moved", stated)
    _, jobs = project.plan("search", experiment="moved", seed=0)
    assert "rsfd" not in {job.wildcards.get("experiment") for job in jobs}


def test_a_recipe_may_name_the_starting_model_and_the_experiment_its_points(project):
    project.set(
        "datasets.second",
        CONFIG["datasets"]["tiny"] | {"recipes": {"rsfd": {"training": {"start_from": MODEL}}}},
    )
    project.set("experiments.more", {"extend": "rsfd", "points": 16})
    plan, _ = project.plan("train", dataset="second", experiment="more", seed=0)
    chosen = plan.resolver.resolve_model("second", "more")
    assert (chosen.network.width, chosen.streams["image"].points) == (32, 16)


def test_a_model_of_imported_features_reads_those_of_the_dataset_that_it_is_moved_to(
    with_new_clips,
):
    project = with_new_clips
    project.set("feature_sets.quick.streams.image", {"files": "captions.csv"})
    project.set("experiments.moved", {"trained": "tiny_rsfd"})
    with pytest.raises(CapmillError, match="import the same kind of features"):
        project.plan("search", dataset="new", experiment="moved", seed=0)
    project.set("feature_sets.theirs.streams.image", {"files": "new.csv"})
    project.set("datasets.new.features", "theirs")
    _, jobs = project.plan("search", dataset="new", experiment="moved", seed=0)
    imports = {
        job.wildcards["dataset"]: job.spec.files for job in jobs if job.stage.name == "imported"
    }
    assert imports == {"tiny": ("captions.csv",), "new": ("new.csv",)}


def test_id_column_selects_the_clip_ids_of_predictions(project):
    project.set("datasets.tiny.allow_missing", True)
    (project.directory / "theirs.csv").write_text("uid,blip2\n016,a red box\n017,a green box\n")
    project.set("experiments.theirs", {"predictions": "theirs.csv", "column": "blip2"})
    with pytest.raises(CapmillError, match="`id_column: NAME`"):
        project.build("predictions", experiment="theirs", seed=0)
    project.set("experiments.theirs.id_column", "uid")
    rows = project.json(project.build("predictions", experiment="theirs", seed=0))
    assert {row["image_id"]: row["caption"] for row in rows} == {
        "016": "a red box",
        "017": "a green box",
    }
