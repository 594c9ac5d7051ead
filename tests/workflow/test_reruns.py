"""The table in docs/caching.md, row by row."""

import os
import shutil

import pytest
from projects import CONFIG, draw

from capmill.cli.main import main
from capmill.features.backbones.grid import Grid
from capmill.stages import features
from capmill.video.views import View

RSFD, VMSG = "results/tiny_rsfd.json", "results/tiny_vmsg.json"
FEATURES = "results/tiny/rsfd/features.json"
AFTER_SEARCH = {"model", "search", "score", "result"}
AFTER_TRAINING = {"train", *AFTER_SEARCH}


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_move_a_comment_a_message_other_cores_another_experiment_or_model_rerun_nothing(project):
    source = project.own_source()
    edit_file(
        source / "training/loop.py",
        '"""The training loop',
        '# A comment.\n"""The one training loop',
    )
    edit_file(source / "training/loop.py", "Resuming at epoch", "Going on at epoch")
    edit_file(source / "training/loop.py", "The loss became", "The loss turned into")
    edit_file(
        source / "settings/registry.py",
        "MODELS = {",
        'MODELS = {\n    "other": ModelEntry("vmsg:Vmsg", "vmsg:VmsgSettings"),',
    )
    project.set("experiments.new", {"model": "other"})
    project.set("machine.video_seconds", 99)
    assert project.would_run("results/tiny_report.html", "--cores", "8") == set()


def test_the_beam_reruns_search_and_scoring(project):
    project.set("experiments.rsfd.search.beam", 2)
    assert project.would_run(RSFD) == AFTER_SEARCH


def test_the_learning_rate_reruns_that_training(project):
    project.set("experiments.rsfd.training.learning_rate", 0.1)
    assert project.would_run(RSFD) == AFTER_TRAINING and project.would_run(VMSG) == set()


def test_one_models_code_reruns_that_training(project):
    edit_file(project.own_source() / "models/phrases.py", "10_000", "1000")
    assert project.would_run(VMSG) == AFTER_TRAINING and project.would_run(RSFD) == set()


def test_captions_rerun_the_text_stages_and_no_features(project):
    project.edit_captions(lambda rows: [*rows, ("000", "a crimson square", "train")])
    assert project.would_run(RSFD) == {"corpus", "check", "vocabulary", "gather", *AFTER_TRAINING}


def test_one_video_added_replaced_touched_or_removed_costs_its_features_alone(project):
    before = project.store()
    draw(project.directory / "clips/new.mp4", "red", 50)
    draw(project.directory / "clips/001.mp4", "green", 51)
    os.utime(project.directory / "clips/001.mp4", (1e9, 1e9))  # older than what it replaces
    os.utime(project.directory / "clips/002.mp4")
    (project.directory / "clips/003.mp4").unlink()
    project.edit_captions(lambda rows: [*rows, ("new", "a red square", "train")])
    project.set("datasets.tiny.allow_missing", "train")
    project.build("gather", experiment="rsfd")
    (manifest,) = project.json(FEATURES)["manifests"]
    assert project.json(manifest)["computed"] == ["001", "new"]
    assert project.store().items() > before.items() and project.would_run(RSFD) >= AFTER_TRAINING


def test_new_captions_hide_no_other_change(project):
    project.edit_captions(lambda rows: rows[1:])
    edit_file(project.own_source() / "features/backbones/grid.py", "127.5", "128")
    assert project.would_run(RSFD) >= {"check", "features"}


def test_an_older_file_alone_is_noticed(project):
    os.utime(project.directory / "clips/001.mp4", (1e9, 1e9))
    assert project.would_run(RSFD) >= {"frames", "features"}


def test_a_backbones_settings_rerun_that_stream_and_what_reads_it(project):
    before = project.store()
    project.set("experiments.rsfd.streams", ["image", "audio"])
    assert project.would_run(VMSG) == set()
    project.build("gather", experiment="rsfd")
    stores = sorted(path.name.split("-")[0] for path in project.directory.glob("cache/features/*"))
    (grid,) = project.directory.glob("cache/features/grid*")
    assert (
        stores == ["audio", "grid"]
        and {p.name: p.stat().st_mtime_ns for p in grid.glob("*/*.zip")} == before
    )
    project.set("feature_sets.quick.points", 4)
    assert project.would_run(VMSG) == {"frames", "features", "gather", *AFTER_TRAINING}


def test_a_backbones_preprocessing_is_in_its_features_key(project, monkeypatch):
    before = project.json(FEATURES)["entries"]["000"]["image"]
    monkeypatch.setattr(Grid, "view", View(resize=8, crop=4, interpolation="box"))
    monkeypatch.setattr(features, "compute_fingerprint", lambda *modules: "as after that edit")
    shutil.rmtree(project.directory / "results")
    after = project.json(project.build("gather", experiment="rsfd"))["entries"]["000"]["image"]
    assert (
        after.split("/")[0] != before.split("/")[0] and after.split("/")[1] == before.split("/")[1]
    )


def test_the_first_node_decides_a_datasets_precision(tmp_path, monkeypatch):
    def select_on_node(precision):
        monkeypatch.setattr(
            "capmill.runtime.device.select_precision", lambda name, device: precision
        )
        return features.select_shared_precision(tmp_path / "precision", "cpu")

    assert [select_on_node(name) for name in ("bfloat16", "float32")] == ["bfloat16"] * 2


def test_a_starting_model_is_built_first_in_the_same_run(project):
    project.set("experiments.tuned.training.start_from", "results/tiny/rsfd/seed0/model")
    project.set("experiments.tuned.training.epochs", 1)
    project.build("train", experiment="tuned", seed=0)
    project.set("experiments.rsfd.training.learning_rate", 0.1)
    output = project.run("-n", "results/tiny/tuned/seed0/trained")
    assert output.count("rule train:") == 2 and "rule model:" in output


@pytest.mark.parametrize(
    ("path", "text", "expected_rules"),
    [
        ("results/tiny/rsfd/seed0/model", None, AFTER_SEARCH),
        ("results/tiny/rsfd/seed0/model/vocabulary.json", "{}", AFTER_SEARCH),
        (RSFD, "", {"result"}),
    ],
)
def test_a_lost_or_damaged_output_is_not_up_to_date(project, path, text, expected_rules):
    if text is None:
        shutil.rmtree(project.directory / path)
    else:
        (project.directory / path).write_text(text)
    assert project.would_run(RSFD) == expected_rules


def test_an_emptied_page_is_not_up_to_date(project):
    (project.directory / "results/tiny_report.html").write_text("")
    assert project.would_run("results/tiny_report.html") == {"report"}


def test_a_damaged_model_in_the_cache_is_trained_again(project, finished):
    for path in project.directory.glob("cache/training/*/model/vocabulary.json"):
        path.write_text(path.read_text()[:50])
    shutil.rmtree(project.directory / "results/tiny/rsfd/seed0")
    assert project.captions("rsfd") == finished.captions("rsfd")


def test_a_second_dataset_with_the_same_videos_needs_no_features_or_training(project):
    before = project.store()
    shutil.copytree(project.directory / "clips", project.directory / "copies")
    project.set("datasets.second", {**CONFIG["datasets"]["tiny"], "videos": "copies"})
    models_before = sorted(project.directory.glob("cache/training/*"))
    project.build("train", dataset="second", experiment="rsfd", seed=0)
    assert (
        project.store() == before
        and sorted(project.directory.glob("cache/training/*")) == models_before
    )


def test_a_change_is_not_forgotten_when_its_job_was_killed(project):
    project.set("experiments.rsfd.training.learning_rate", 0.1)
    shutil.rmtree(project.directory / "results/tiny/rsfd/seed0/trained")
    assert project.would_run(RSFD) == AFTER_TRAINING


def test_a_change_is_noticed_without_snakemakes_records(project):
    shutil.rmtree(project.directory / ".snakemake")
    project.set("experiments.rsfd.training.learning_rate", 0.1)
    assert project.would_run(RSFD) >= AFTER_TRAINING


@pytest.fixture
def clean(project, monkeypatch, capsys):
    monkeypatch.chdir(project.directory)

    def run(*options):
        code = main(["clean", *options])
        return code, "".join(capsys.readouterr())

    return run


def test_clean_removes_only_what_is_no_longer_reached(project, clean):
    user_defined = [
        project.directory / "cache/features/notes.txt",
        next(project.directory.glob("cache/features/*/*/")) / "mine.zarr.zip",
    ]
    for path in user_defined:
        path.write_text("mine")
    assert clean() == (0, "0.0 MB is no longer reached.\n")
    draw(project.directory / "clips/001.mp4", "green", 51)
    before = project.store()
    assert "(1 files)" in clean()[1] and project.store() == before
    clean("--delete")
    assert len(project.store()) == len(before) - 1 and all(path.exists() for path in user_defined)


def test_clean_keeps_what_the_config_reaches_when_the_results_are_gone(project, clean):
    shutil.rmtree(project.directory / "results")
    os.utime(project.directory / "captions.csv")
    assert clean() == (0, "0.0 MB is no longer reached.\n")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("datasets.tiny.features", "quik"),
        ("datasets.tiny.videos", "unmounted"),
        ("datasets.tiny.captions", "caption.csv"),
        ("datasets.tiny.recipes.rsfd.streams", ["imgae"]),
        ("datasets.tiny.recipes.rsfd.streams", ["motion"]),
        ("feature_sets.quick.streams.image", "gird"),
        ("feature_sets.quick.streams", {"imgae": "grid"}),
        ("experiments.rsfd.features", "modren"),
        ("experiments.rsfd.training.start_from", "nowhere"),
    ],
)
def test_clean_deletes_nothing_while_any_of_the_config_is_mistyped(project, clean, key, value):
    shutil.rmtree(project.directory / "results")
    before = sorted(project.directory.glob("cache/**/*"))
    project.set(key, value)
    code, output = clean("--delete")
    assert code == 1 and "Nothing is removed" in output
    assert sorted(project.directory.glob("cache/**/*")) == before


def test_clean_leaves_a_shared_cache_alone(project, finished, tmp_path, clean):
    other = finished.copy(tmp_path / "other")
    other.set("machine.cache", str(project.directory / "cache"))
    shutil.rmtree(other.directory / "results")
    other.build("gather", experiment="rsfd")
    project.set("feature_sets.quick.points", 4)
    before = project.store()
    assert "left alone" in clean("--delete")[1] and project.store() == before
