import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from archives import read_table
from ffmpeg import decode_with_ffmpeg, ffmpeg
from footage import CLIPS, MODEL, join
from projects import Project

from capmill.cli.main import main
from capmill.datasets.webdataset import list_tar_files, unpack_tar_files

EXPORT = Path("results/archive_export")


@pytest.fixture
def export(build):
    """Three shots, a blank one, and a repeat of the first."""
    ffmpeg("-i", CLIPS[0], "-vf", "drawbox=c=black:t=fill", "black.mp4")
    join("videos/deep/test .. $(x).mp4", [*CLIPS[:3], "black.mp4", CLIPS[0]])

    def run(**settings):
        build(stage="export", shots=True, export=settings)
        return json.loads(Path("results/archive/export.json").read_text())

    return run


def read_metadata():
    return [json.loads(line) for line in (EXPORT / "metadata.jsonl").read_text().splitlines()]


def check_dataset(capsys, **settings):
    Path("config.yaml").write_text(yaml.safe_dump({"datasets": {"back": settings}}))
    capsys.readouterr()
    assert main(["check", "back"]) == 0
    return capsys.readouterr().out


def test_a_videofolder_is_filtered_and_loads(export, capsys):
    import datasets
    import pyarrow.parquet

    summary = export(caption_prefix="TOK,")
    assert (summary["kept"], summary["removed"]) == (3, {"blank": 1, "duplicate": 1})
    rows, captions = read_metadata(), [f"TOK, {row['caption']}" for row in read_table()[:3]]
    assert [(EXPORT / row["file_name"]).with_suffix(".txt").read_text() for row in rows] == captions
    for row, source in zip(rows, CLIPS, strict=False):
        clip, original = (
            decode_with_ffmpeg(p, range(99), (64, 64)).astype(int)
            for p in (EXPORT / row["file_name"], source)
        )
        assert clip.shape == original.shape and abs(clip - original).mean((1, 2, 3)).max() < 4
    assert pyarrow.parquet.read_table(f"{EXPORT}.parquet")["caption"].to_pylist() == captions
    loaded = datasets.load_dataset("videofolder", data_dir=str(EXPORT), cache_dir="hf")
    assert list(loaded) == ["train"] and list(loaded["train"]["caption"]) == captions
    for source in (EXPORT / "metadata.jsonl", EXPORT):
        assert (
            check_dataset(capsys, videos=str(EXPORT), captions=str(source)).count("1 captions") == 3
        )


def test_webdataset_shards_load(export, capsys):
    import webdataset

    export(format="webdataset", keep_flags="duplicate")
    assert sorted(path.name for path in EXPORT.iterdir()) == ["000000.tar"]
    samples = list(webdataset.WebDataset(str(EXPORT / "000000.tar"), shardshuffle=False))
    assert [s["txt"].decode() for s in samples] == [
        r["caption"] for r in read_table() if r["caption"]
    ]
    assert all(sample["mp4"][4:8] == b"ftyp" for sample in samples)
    export(format="webdataset")
    assert check_dataset(capsys, captions=str(EXPORT)).count("1 captions") == 3


def test_a_tar_member_cannot_leave_its_directory(here):
    with tarfile.open("a.tar", "w") as archive:
        archive.add(CLIPS[0], "../../outside.mp4")
        archive.add(CLIPS[0], "./in/a.mp4")
    directory = unpack_tar_files(["a.tar"], Path("cache"))
    assert {path.parent for path in Path().rglob("*.mp4")} == {directory}


def test_corrections_encode_nothing_again_and_edits_are_kept(export):
    export()
    names = [Path(row["file_name"]) for row in read_metadata()]
    inodes, rows = [(EXPORT / name).stat().st_ino for name in names], read_table()
    (EXPORT / names[2].with_suffix(".txt")).write_text("my own caption")
    (EXPORT / "notes.txt").write_text("mine")
    Path("corrections").mkdir()
    lines = [
        f"{r['video']},{r['start']},{r['end']},{rest}"
        for r, rest in zip(rows, [",=fixed", "rejected,"], strict=False)
    ]
    Path("corrections/archive.csv").write_text(
        "\n".join(["video,start,end,status,caption", *lines])
    )
    assert export()["removed"] == {"rejected": 1, "blank": 1, "duplicate": 1}
    texts = {path.name: path.read_text() for path in EXPORT.glob("*.txt")}
    assert texts == {
        f"{names[0].stem}.txt": "=fixed",
        f"{names[2].stem}.txt": "my own caption",
        "notes.txt": "mine",
    }
    assert {path.stat().st_ino for path in EXPORT.glob("*.mp4")} == {inodes[0], inodes[2]}

    assert export(min_confidence=1, keep_flags=["duplicate"])["removed"]["min_confidence"] == 2
    assert [row["caption"] for row in read_metadata()] == ["=fixed"]
    assert (EXPORT / names[2].with_suffix(".txt")).read_text() == "my own caption"
    assert export(min_duration=60)["kept"] == 0 and read_metadata() == []


def test_the_directory_is_a_target_that_a_rerun_keeps(here):
    main(["init", "project"])
    project = Project(here / "project")
    shutil.copytree(CLIPS[0].parent, here / "videos", ignore=lambda _, names: sorted(names)[2:])
    collections = {"archive": {"videos": "../videos", "model": str(MODEL)}}
    (project.directory / "config.yaml").write_text(yaml.safe_dump({"collections": collections}))
    assert "2 clips are in results/archive_export" in project.run("results/archive_export")
    assert not project.would_run("results/archive_export/")
    shutil.rmtree(project.directory / EXPORT)
    assert project.would_run("results/archive_export") == {"export"}


def test_an_archive_beside_annotations_is_no_webdataset(here):
    Path("captions.csv").touch()
    Path("YouTubeClips.tar").touch()
    assert list_tar_files(["."]) == [] != list_tar_files(["YouTubeClips.tar"])
