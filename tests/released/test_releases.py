"""Each release's stored data loads. The releases wrote the fixtures here: never edit them."""

import json
import shutil
from pathlib import Path

import pytest
from projects import Project

from capmill import Captioner
from capmill.cli.main import main
from capmill.inference.model_source import ModelSource, find_model
from capmill.text.store import read_vocabulary

STORED = Path(__file__).parent / "format1"
CAPTIONED = {
    (stored.parent.name, name): rows
    for stored in sorted(STORED.parent.glob("format*/captioned.json"))
    for name, rows in json.loads(stored.read_text()).items()
}
CLIPS = [STORED / f"clips/{number:02}.mp4" for number in range(8, 12)]


@pytest.mark.parametrize(("release", "name"), CAPTIONED)
@pytest.mark.parametrize("path", ["results/tiny_{}.json", "results/tiny/{}/seed0/model"])
def test_models_and_results_give_the_same_captions(release, name, path):
    rows = Captioner.load(STORED.parent / release / path.format(name)).caption(CLIPS)
    captions, log_probabilities = zip(*CAPTIONED[release, name], strict=True)
    assert tuple(row.caption for row in rows) == captions
    assert [row.log_probability for row in rows] == pytest.approx(log_probabilities, abs=2e-3)


def test_a_released_journal_of_the_pretrained_model_keeps_its_settings():
    identity = "c6ac83812716939425eafe2bfd5de31d"  # as in 0.2.0 and 0.3.0
    source = ModelSource(origin=find_model(None)).match_journal(identity.__eq__)
    assert source.compute_identity() == identity and source.has_earlier_defaults


def test_the_vocabulary_loads():
    vocabulary, _ = read_vocabulary(STORED / "results/tiny/rsfd/vocabulary.zarr")
    assert vocabulary.decode(vocabulary.encode("A red square grows.")) == "a red square grows"


def test_the_feature_store_stays_valid(tmp_path):
    project = Project(shutil.copytree(STORED, tmp_path / "project"))
    main(["init", str(project.directory)])
    before = sorted(project.directory.glob("cache/features/*/*/*.zip")), project.store()
    project.run("results/tiny/vmsg/features.json")
    assert (sorted(project.directory.glob("cache/features/*/*/*.zip")), project.store()) == before
