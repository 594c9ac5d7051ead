"""An upgrade that changes no number retrains nothing, and a model that is replaced is kept.

Release 0.2 made project-0.2 from the clips of format1: never edit it.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from projects import Project

from capmill import Captioner
from capmill.cli.main import main
from capmill.models.card import read_card
from capmill.plan import numerics
from capmill.plan.fingerprint import hash_backbone_code
from capmill.plan.release_keys import choose_backbone_code
from capmill.settings.registry import load_settings_class

RELEASED = Path(__file__).parent
STORED = RELEASED / "project-0.2"
EXPECTED = json.loads((STORED / "expected.json").read_text())
MODEL = "results/tiny/{}/seed0/model"
# Two candidates of these clips have an expected CIDEr of exactly 5. In 0.2 rounding chose between
# them, so its captions depended on the library versions. The more probable candidate is the right one.
for clip_index, log_probability in {0: -1.5119, 3: -1.2463}.items():
    EXPECTED["pooled"]["captions"][clip_index] = "a yellow square grows"
    EXPECTED["pooled"]["log_probabilities"][clip_index] = log_probability


@pytest.fixture
def declared_numerics(monkeypatch):
    """numerics.json as refreshing it would leave it, so that only its own test fails while it is stale."""
    declared = numerics.read_declared_numerics()
    for name, fingerprint in numerics.compute_fingerprints().items():
        declared[name]["fingerprint"] = fingerprint
    monkeypatch.setattr(numerics, "read_declared_numerics", lambda: declared)
    return declared


@pytest.fixture
def old_project(tmp_path, declared_numerics):
    directory = shutil.copytree(STORED, tmp_path / "project")
    for name in ("clips", "cache"):
        shutil.copytree(RELEASED / "format1" / name, directory / name, dirs_exist_ok=True)
    shutil.copy(RELEASED / "format1/captions.csv", directory)
    return Project(directory)


@pytest.fixture
def first_release_project(tmp_path):
    return Project(shutil.copytree(RELEASED / "format1", tmp_path / "project"))


class TrainingStarted(Exception):
    pass


@pytest.fixture
def forbid_training(monkeypatch):
    def raise_error(*arguments):
        raise TrainingStarted

    monkeypatch.setattr("capmill.training.job.train_model", raise_error)


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_models_give_the_same_captions_and_digest(name):
    directory, expected = STORED / MODEL.format(name), EXPECTED[name]
    clips = [RELEASED / f"format1/clips/{number:02}.mp4" for number in range(8, 12)]
    rows = Captioner.load(directory, trust_code=True).caption(clips)
    assert [row.caption for row in rows] == expected["captions"]
    assert [row.log_probability for row in rows] == pytest.approx(
        expected["log_probabilities"], abs=2e-3
    )
    assert read_card(directory).compute_digest() == expected["digest"]


@pytest.mark.parametrize("name", ["consensus", "vmsg", "tuned"])
def test_network_settings_serialize_as_stored(name):
    """They are part of the training key and of the model's digest."""
    card = read_card(RELEASED / "format2" / MODEL.format(name))
    assert load_settings_class(card.model).parse(card.network, "network").to_dict() == card.network


@pytest.mark.parametrize("deleted", ["results", "cache/training"])
def test_an_upgrade_retrains_nothing(old_project, forbid_training, deleted):
    shutil.rmtree(old_project.directory / deleted)
    for name, expected in EXPECTED.items():
        directory = old_project.build("model", experiment=name, seed=0)
        assert read_card(directory).compute_digest() == expected["digest"]
        notice = read_card(directory).notice or ""
        assert ("contains the training captions" in notice) == (name != "tidy")


def test_an_edit_that_release_0_2_overlooked_retrains(old_project, forbid_training):
    path = old_project.directory / "my_loss.py"
    path.write_text(
        path.read_text().replace("        return", "        log.add_(size)\n        return")
    )
    with pytest.raises(TrainingStarted):
        old_project.build("train", experiment="tidy", seed=0)


def test_a_backbone_keeps_its_key_while_a_model_carries_the_same_code(old_project, monkeypatch):
    monkeypatch.chdir(old_project.directory)
    directory, name = Path(MODEL.format("tidy")), "my_backbone:Change"
    stored_code = read_card(directory).streams["motion"].weights.code
    # Release 0.2 gave the same hash with this line as without it.
    for path, is_carried in ((Path(), False), (directory / "code", True)):
        with open(path / "my_backbone.py", "a") as file:
            file.write("log.info('loaded')\n")
        assert (choose_backbone_code(name, hash_backbone_code(name)) == stored_code) == is_carried


@pytest.mark.parametrize("change", [{"version": 2}, {"fingerprint": "other code"}])
def test_other_numerics_retrain(old_project, forbid_training, declared_numerics, change):
    declared_numerics["rsfd"].update(change)
    for name in ("consensus", "tidy"):
        with pytest.raises(TrainingStarted):
            old_project.build("train", experiment=name, seed=0)


def test_the_workflow_reuses_or_keeps_the_models_that_snakemake_deletes(
    old_project, declared_numerics
):
    project, directory = old_project, old_project.directory / MODEL.format("consensus")
    (project.own_source() / "plan/numerics.json").write_text(json.dumps(declared_numerics))
    main(["init", str(project.directory)])
    shutil.rmtree(project.directory / "cache/training")
    # Snakemake deletes `model` before its job starts, and here `trained` has to come from it.
    assert "is kept" not in project.run(MODEL.format("consensus"))
    assert read_card(directory).compute_digest() == EXPECTED["consensus"]["digest"]
    assert not directory.with_name("replaced").exists()

    before = read_files(directory)
    project.set("experiments.consensus.training.epochs", 1)
    (kept,) = re.findall(r"model is kept in (\S+)\.$", project.run(MODEL.format("consensus")), re.M)
    assert read_files(project.directory / kept) == before != read_files(directory)


@pytest.mark.parametrize("stated", ["tiny_rsfd", "results/tiny_rsfd.json"])
def test_a_first_release_model_is_used_as_it_is(first_release_project, stated):
    project = first_release_project
    project.set("experiments.moved", {"trained": stated})
    project.set("collections.archive", {"videos": "clips", "model": stated})
    _, search_jobs = project.plan("search", experiment="moved", seed=0)
    assert search_jobs[-1].spec.directory == Path(MODEL.format("rsfd"))
    _, collection_jobs = project.plan("collect", collection="archive")
    assert not {job.stage.name for job in search_jobs + collection_jobs} & {"train", "model"}


def test_fine_tuning_waits_for_a_first_release_model_that_the_run_rebuilds(first_release_project):
    project = first_release_project
    main(["init", str(project.directory)])
    project.set("experiments.tuned.training.start_from", MODEL.format("rsfd"))
    output = project.run("-n", "results/tiny_tuned.json", "results/tiny_rsfd.json")
    (inputs,) = re.findall(r"input: (.*)\n *output: results/tiny/tuned/seed0/trained", output)
    assert MODEL.format("rsfd") in inputs


def test_clean_keeps_the_training_cache_of_release_0_2(old_project, monkeypatch, capsys):
    monkeypatch.chdir(old_project.directory)
    shutil.rmtree("results")
    before = read_files(Path("cache/training"))
    assert main(["clean", "--delete", "--shared"]) == 0, capsys.readouterr()
    assert read_files(Path("cache/training")) == before
