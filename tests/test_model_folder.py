"""A damaged, edited or foreign model folder or result raises an error, never miscaptions."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch

from capmill import Captioner
from capmill.runtime.errors import CapmillError

MODEL = "results/tiny/rsfd/seed0/model"
FIRST_RELEASE = Path(__file__).parent / "released/format1"


@pytest.fixture(params=["this release", "the first"])
def stored(request, finished, tmp_path):
    source = finished.directory if request.param == "this release" else FIRST_RELEASE
    shutil.copytree(source / "results", tmp_path / "results")
    return tmp_path


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def test_a_reordered_vocabulary_is_rejected(stored):
    edit_json(
        stored / MODEL / "vocabulary.json",
        lambda v: v.update(words=v["words"][:4] + v["words"][:3:-1]),
    )
    with pytest.raises(CapmillError, match=r"vocabulary\.json"):
        Captioner.load(stored / MODEL)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"backbone": "grid", "url": "file:///planted/resnet101-63fe2227.pth"}, "are not at file:"),
        (
            {"backbone": "resnet101", "url": "file:///planted/resnet101-63fe2227.pth"},
            "are not at file:",
        ),
        ({"backbone": "resnet101", "path": "../scores.json"}, "outside the model folder"),
        ({"backbone": "resnet101", "path": __file__}, "outside the model folder"),
        ({"backbone": "resnet101", "path": "link"}, "outside the model folder"),
    ],
)
def test_a_card_may_reference_only_its_directory_and_pinned_weights(stored, weights, message):
    (stored / MODEL / "link").symlink_to(stored / "results/tiny_rsfd.json")
    edit_json(
        stored / MODEL / "model.json", lambda card: card["streams"]["image"].update(weights=weights)
    )
    with pytest.raises(CapmillError, match=message):
        Captioner.load(stored / MODEL)


@pytest.mark.parametrize("name", [f"{MODEL}/model.json", "results/tiny_rsfd.json"])
def test_a_missing_key_raises_an_error_unless_it_is_optional(stored, name):
    path = stored / name
    original, expected = path.read_text(), Captioner.load(path).decoder.streams
    for key in json.loads(original):
        edit_json(path, lambda values, key=key: values.pop(key))
        try:
            captioner = Captioner.load(path)
        except CapmillError as error:
            assert path.name in str(error)
        else:
            assert captioner.decoder.streams == expected
        path.write_text(original)
    path.write_text('{"format": 1, "a": ' + "[" * 100_000)
    with pytest.raises(CapmillError, match="damaged"):
        Captioner.load(path)


def test_a_copied_result_does_not_load_a_newer_model(stored):
    copy = shutil.copy(stored / "results/tiny_rsfd.json", stored / "results/kept.json")
    Captioner.load(copy)
    edit_json(stored / MODEL / "model.json", lambda card: card["search"].update(beam=2))
    with pytest.raises(CapmillError, match="no longer the model"):
        Captioner.load(copy)


def test_local_backbone_weights_are_bundled_with_the_model(project, tmp_path):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit.r160_in1k").state_dict(), project.directory / "mine.pth")
    stream = {"backbone": "timm/test_vit.r160_in1k", "weights": "mine.pth"}
    project.set(
        "feature_sets.quick", {"points": 1, "precision": "float32", "streams": {"image": stream}}
    )
    project.set("experiments.rsfd.training.epochs", 4)
    directory = shutil.copytree(
        project.build("model", experiment="rsfd", seed=0), tmp_path / "copy"
    )
    expected = project.captions("rsfd")
    (project.directory / "mine.pth").unlink()
    rows = Captioner.load(directory).caption(sorted(project.directory.glob("clips/*"))[-4:])
    assert [row.caption for row in rows] == expected and len(set(expected)) > 1
    assert {path.suffix for path in directory.iterdir()} == {".json", ".safetensors"}
