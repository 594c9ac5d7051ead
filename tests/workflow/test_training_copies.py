"""A model is not tested on copies of its training clips that lie in another dataset."""

import shutil
from pathlib import Path

import av
import pytest
from projects import Project, write_table

from capmill.runtime.errors import CapmillError

RELEASED = Path(__file__).parents[1] / "released"


def remux_video(source, target):
    with av.open(source) as reader, av.open(target, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in reader.demux(video=0):
            if packet.dts is not None:
                packet.stream = stream
                writer.mux(packet)


@pytest.fixture
def project_with_copies(tmp_path):
    project = Project(shutil.copytree(RELEASED / "format1", tmp_path / "project"))
    shutil.rmtree(project.directory / "results")
    (project.directory / "other").mkdir()
    splits = {"01": "test", "09": "test", "10": "train", "11": "val"}  # tiny trains on 01 alone
    for name in splits:
        remux_video(
            project.directory / f"clips/{name}.mp4", project.directory / f"other/{name}.mkv"
        )
    write_table(
        project.directory / "other.csv", [(n, "a box", split) for n, split in splits.items()]
    )
    project.set(
        "datasets.other", {"videos": "other", "captions": "other.csv", "features": "colours"}
    )
    project.set("experiments.rsfd.training.epochs", 1)
    return project


def read_notes(project, experiment):
    path = project.build("search", dataset="other", experiment=experiment, seed=0)
    return " ".join(project.json(path.with_name("words.json"))["notes"])


def test_a_remuxed_training_clip_stops_the_run_unless_allowed(project_with_copies):
    project = project_with_copies
    project.set("experiments.moved", {"trained": "tiny_rsfd"})
    project.set("experiments.tuned.training", {"start_from": "tiny_rsfd", "epochs": 1})
    for experiment in ("moved", "tuned"):
        with pytest.raises(CapmillError, match=r"1 of the test clips are copies .*: 01\."):
            read_notes(project, experiment)
    project.set("datasets.other.allow_copies", True)
    for experiment in ("moved", "tuned"):
        assert "1 of the test clips are copies" in read_notes(project, experiment)


def test_a_directory_without_training_vectors_gives_a_note(project_with_copies):
    directory = RELEASED / "project-0.2/results/tiny/consensus/seed0/model"
    project_with_copies.set("experiments.moved", {"trained": str(directory)})
    assert "cannot tell whether test clips are remuxed" in read_notes(project_with_copies, "moved")
