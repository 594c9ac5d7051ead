"""Files that a job reads through a directory, or through a project's own code, are its inputs too."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from projects import Project, write_table

from capmill.features.spec import Weights
from capmill.plan.fingerprint import compute_files_fingerprint, hash_backbone_code
from capmill.plan.graph import Plan
from capmill.settings.config import load_config
from capmill.stages.weights import require_weights
from capmill.storage.features import StreamStore

STORED = Path(__file__).parents[1] / "released/format1"
BACKBONE = """
import sys
from pathlib import Path

import numpy as np

from capmill.features.backbone import Backbone
from capmill.video.views import View

sys.path.insert(0, str(Path(__file__).parent / "lib"))
from backbone_gain import GAIN


class Scaled(Backbone):
    view = View(resize=(2, 2), crop=None)

    def __call__(self, view, classify):
        with open("calls.txt", "a") as file:
            file.write("called")
        scale = np.load(Path(__file__).with_name("scale.npy"))
        return {"features": np.full((len(view), 2), scale * GAIN)}
"""


@pytest.fixture
def small_project(tmp_path, monkeypatch):
    project = Project(shutil.copytree(STORED, tmp_path / "project"))
    shutil.rmtree(project.directory / "results")
    monkeypatch.chdir(project.directory)
    monkeypatch.syspath_prepend(project.directory / "lib")  # restores sys.path afterwards
    Path("lib").mkdir()
    Path("lib/backbone_gain.py").write_text("GAIN = 3")
    Path("scaled_backbone.py").write_text(BACKBONE)
    np.save("scale.npy", 1.0)
    project.set("feature_sets.colours.streams.image", "scaled_backbone:Scaled")
    project.set("datasets.tiny.allow_copies", True)
    write_table(
        "captions.csv",
        [(f"0{n}", "a red square", split) for n, split in enumerate(("train", "val", "test"))],
    )
    return project


def extract_maximum(project):
    index = project.json(project.build("gather", experiment="rsfd"))
    store, key = index["entries"]["00"]["image"].split("/")
    return StreamStore(project.directory / "cache/features" / store).read(key).max()


def test_a_backbones_key_covers_the_files_that_it_loads_and_imports(small_project, caplog):
    def compute_key():
        return hash_backbone_code("scaled_backbone:Scaled")

    original = compute_key()
    assert extract_maximum(small_project) == 3
    assert compute_key() == original and "not in the key" not in caplog.text
    np.save("scale.npy", 2.0)
    assert extract_maximum(small_project) == 6
    rescaled = compute_key()
    Path("lib/backbone_gain.py").write_text("GAIN = 10")
    assert compute_key() != rescaled


def test_a_file_that_cannot_be_followed_is_reported(small_project, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("capmill"), "propagate", True)
    Path("scaled_backbone.py").write_text(BACKBONE.replace('"scale.npy"', '"scale" + ".npy"'))
    extract_maximum(small_project)
    assert "scale.npy, which is not in the key" in caplog.text


def test_a_subdirectory_of_predictions_is_watched(small_project):
    small_project.set("experiments.theirs", {"predictions": "theirs"})
    Path("theirs/test").mkdir(parents=True)
    digests = set()
    for caption in ("a cow", "a red square"):
        write_table("theirs/test/rows.csv", [("00", caption)], ("video", "prediction"))
        _, jobs = small_project.plan("predictions", experiment="theirs", seed=0)
        digests.add(jobs[-1].spec.digest)
    assert len(digests) == 2


def test_a_subdirectory_of_weights_is_watched_and_in_the_key(small_project):
    Path("checkpoint/encoder").mkdir(parents=True)
    Path("checkpoint/encoder/loop").symlink_to("..")
    hashes = set()
    for content in ("1", "22"):
        Path("checkpoint/encoder/weights.bin").write_text(content)
        hashes.add(compute_files_fingerprint("checkpoint", "The weights"))
        plan = Plan(load_config({}))
        output = require_weights(
            plan, Weights(backbone="scaled_backbone:Scaled", path="checkpoint")
        )
        hashes.add(plan.jobs[str(output)].spec.weights.code)
    assert len(hashes) == 4
