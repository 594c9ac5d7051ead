"""Which backups of a model directory outlast the run."""

import os
import shutil
import time
from pathlib import Path

import pytest

from capmill.models.replaced import back_up_models, find_trained_models, prune_backups

STORED = Path(__file__).parents[1] / "released/project-0.2/results/tiny"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(STORED / "consensus/seed0/model", tmp_path / "seed0/model")


def rebuild_directory(directory, experiment):
    back_up_models([directory])
    shutil.rmtree(directory)
    if experiment:
        shutil.copytree(STORED / experiment / "seed0/model", directory)
    return prune_backups([directory])


@pytest.mark.parametrize(("experiment", "kept_count"), [("consensus", 0), ("tidy", 1), (None, 1)])
def test_a_backup_is_kept_unless_the_same_model_is_back(directory, experiment, kept_count):
    assert len(rebuild_directory(directory, experiment)) == kept_count


@pytest.mark.parametrize("name", ["notes.txt", "vocabulary.json"])
def test_a_users_edit_is_kept(directory, name):
    (directory / name).write_text("mine")
    (backup,) = rebuild_directory(directory, "consensus")
    assert (backup / name).read_text() == "mine"


def test_a_backup_is_found_by_its_training_key(directory):
    keys = [path.name for path in (STORED.parents[1] / "cache/training").iterdir()]
    backups = rebuild_directory(directory, None)
    assert list(find_trained_models(directory.parent, keys)) == backups
    assert not list(find_trained_models(directory.parent, ["another key"]))


def test_an_edited_table_is_copied_before_its_job_runs_again(project):
    table = project.directory / "results/tiny_report.tex"
    table.write_text("mine")
    os.utime(table, (later := time.time() + 5, later))
    output = project.run("results/tiny_report.html", "--forcerun", "report")
    (backup,) = project.directory.glob("results/_edited/*/*")
    assert backup.name == table.name and backup.read_text() == "mine" != table.read_text()
    assert "results/_edited" in output
