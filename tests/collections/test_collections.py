import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from archives import TABLE, plan_jobs, read_table
from footage import CLIPS, MODEL, OTHER_MODEL, deny_listing, join
from projects import CONFIG, Project
from vlm.checkpoints import tiny_smolvlm

from capmill.cli.main import main
from capmill.collections.journal import Journal
from capmill.inference.captioner import Captioner
from capmill.runtime.errors import CapmillError


def test_only_added_and_changed_videos_are_captioned(build, monkeypatch):
    monkeypatch.setattr("capmill.stages.caption.CLIPS_PER_SHARD", 4)
    for clip in CLIPS[:7]:
        shutil.copy(clip, "videos/deep")
    Path("videos/bad.mp4").write_text("<html>")
    assert len(build()) == 8 and build() == []
    first = read_table()
    assert first[0]["error"] and not first[0]["caption"]
    assert [row["caption"] for row in first[1:]] == [
        row.caption for row in Captioner.load(MODEL).caption(CLIPS[:7])
    ]

    shutil.copy(CLIPS[1], "videos/new.mp4")  # the ninth, which doubles the shards
    shutil.copy(CLIPS[2], "videos/deep/00.mp4")
    assert build() == ["deep/00.mp4", "new.mp4"]
    second = read_table()
    first[3] |= {"flags": "duplicate", "duplicate_of": "deep/00.mp4"}
    assert second[2:8] == first[2:] and second[8]["video"] == "new.mp4"
    assert [second[1]["caption"], second[8]["caption"]] == [r["caption"] for r in first[3:1:-1]]
    journals = sorted(path.name for path in Path("cache").rglob("*.jsonl"))
    assert journals == [f"{index}-of-4.jsonl" for index in range(4)]

    os.rename("videos/deep", "unplugged")
    assert build() == [] and [row["video"] for row in read_table()] == ["bad.mp4", "new.mp4"]
    os.rename("unplugged", "videos/deep")
    assert build() == [] and read_table() == second
    shutil.rmtree("results")
    assert build() == [] and read_table() == second


def test_shots_become_subtitles_and_each_model_keeps_its_own_journal(build):
    join("videos/deep/a.mp4", CLIPS[:2])
    for name in ("b.mp4", "B.mov"):
        shutil.copy(CLIPS[0], f"videos/{name}")
    build(shots=True)
    rows = [json.loads(line) for line in Path(TABLE).with_suffix(".jsonl").read_text().splitlines()]
    assert [(row["video"], row["start"], row["end"]) for row in rows[2:]] == [
        ("deep/a.mp4", 0, 2),
        ("deep/a.mp4", 2, 4),
    ]
    subtitles = Path("results/archive/subtitles")
    names = sorted(str(path.relative_to(subtitles)) for path in subtitles.rglob("*.srt"))
    assert names == ["B.mov.srt", "b.mp4.srt", "deep/a.srt"]
    cue = f"00:00:02.000 --> 00:00:04.000\n{rows[3]['caption']}\n"
    assert cue in (subtitles / "deep/a.vtt").read_text()

    assert len(build(model=str(OTHER_MODEL))) == 3 and not list(subtitles.iterdir())
    assert build(shots=True, merge=False) == []


def test_the_default_is_the_pretrained_model_with_its_weights_fetched_first(build):
    shutil.copy(CLIPS[0], "videos")
    assert [job.stage.name for job in plan_jobs(model=None)] == ["collect", "caption", "weights"]
    config = {"weights": {"smolvlm-500m": str(tiny_smolvlm(Path("tiny")))}}
    assert build(config, model=None) == ["00.mp4"] and float(read_table()[0]["log_probability"]) < 0
    assert build(config, model=None, prompt="Why?") == ["00.mp4"]


def test_an_experiments_model_is_trained_first(build):
    shutil.copy(CLIPS[0], "videos")
    Path("captions.csv").write_text("video,caption,split\n00,a,train\n01,b,val\n02,c,test\n")
    os.symlink(CLIPS[0].parent, "clips")
    jobs = plan_jobs(CONFIG | {"experiments": {"rsfd": {"seeds": [3, 4]}}}, model="tiny_rsfd")
    assert "results/tiny/rsfd/seed3/trained" in [job.output for job in jobs]
    with pytest.raises(CapmillError, match="takes no prompt"):
        plan_jobs(CONFIG, model="tiny_rsfd", prompt="Why?")


def test_a_permission_error_fails_the_job_and_is_retried(build, monkeypatch):
    def raise_permission_error(*arguments):
        raise PermissionError(13, "Permission denied")

    for clip in CLIPS[:4]:
        shutil.copy(clip, "videos")
    with monkeypatch.context() as patched, pytest.raises(CapmillError, match="Permission denied"):
        patched.setattr("capmill.video.workers.WorkerPool.call", raise_permission_error)
        build()
    assert len(build()) == 4 and all(row["caption"] for row in read_table())


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({}, {}, "holds no video files"),
        ({}, {"videos": "absent"}, "no directory at absent"),
        ({}, {"model": "absent/model"}, "no model folder at absent/model"),
        ({}, {"shots": True, "every": 2}, "Choose one"),
        ({}, {"shot": True}, "Did you mean 'shots'"),
        ({"datasets": {"archive": {"captions": "a.csv"}}}, {}, "a dataset and a collection"),
        ({"experiments": {"captions": {}}}, {}, "'captions' cannot name"),
    ],
)
def test_invalid_settings_raise_an_error_that_names_the_cause(build, config, settings, message):
    with pytest.raises(CapmillError, match=message):
        plan_jobs(config, **settings)


def test_snakemake_builds_the_table_once_and_clean_keeps_the_cache(here):
    main(["init", "."])
    shutil.copytree(CLIPS[0].parent, "my videos")
    collection = {"videos": "my videos", "model": str(MODEL), "every": 1}
    Path("config.yaml").write_text(yaml.safe_dump({"collections": {"archive": collection}}))
    project = Project(here)
    project.run("results/archive_captions.html")
    assert len(read_table()) == 24
    kept = sorted(Path("cache").rglob("*"))
    assert main(["clean", "--delete"]) == 0 and sorted(Path("cache").rglob("*")) == kept
    assert "Nothing to be done" in project.run(TABLE)

    edited = [Path(TABLE), Path("results/archive/subtitles/00.srt")]
    for path in edited:
        path.write_text("EDITED")
    Path("results/archive/_outputs.json").rename("manifest")
    Path("results/archive/_outputs.json").write_text("makes the job fail")
    project.run(TABLE, "--force", fails=True)
    assert [path.read_text() for path in edited] == ["EDITED"] * 2
    assert Path("results/archive_captions.html").exists()
    Path("manifest").replace("results/archive/_outputs.json")
    assert "results/archive/edited/" in project.run(TABLE, "--force")
    assert len(read_table()) == 24 and edited[1].read_text() == "EDITED"
    assert read_backups() == {"archive_captions.csv": "EDITED"}


def read_backups():
    backups = Path("results/archive/edited")
    files = (path for path in backups.rglob("*") if path.is_file())
    return {"/".join(path.relative_to(backups).parts[1:]): path.read_text() for path in files}


def test_edited_and_added_files_survive_and_unedited_ones_are_replaced(build):
    for name in ("kept", "changed", "removed", "deep/unedited"):
        shutil.copy(CLIPS[1], f"videos/{name}.mp4")
    build(every=1)
    subtitles = Path("results/archive/subtitles")
    for name in ("kept.srt", "changed.srt", "removed.srt", "kept.de.srt"):
        (subtitles / name).write_text(name)
    Path(TABLE).write_text("edited table")
    shutil.copy(CLIPS[2], "videos/changed.mp4")
    os.remove("videos/removed.mp4")
    shutil.rmtree("videos/deep")
    build(every=1)
    assert read_backups() == {
        "archive_captions.csv": "edited table",
        "archive/subtitles/changed.srt": "changed.srt",
    }
    in_place = ["kept.de.srt", "kept.srt", "removed.srt"]
    assert [(subtitles / name).read_text() for name in in_place] == in_place
    assert set(os.listdir(subtitles)) == {*in_place, "kept.vtt", "changed.srt", "changed.vtt"}
    assert "blue" in (subtitles / "changed.srt").read_text() and len(read_table()) == 4


def test_clashing_and_long_names_get_their_own_subtitles(build):
    os.mkdir("videos/b.srt")
    names = ["a.mp4", "a.avi", "a.avi.mp4", "A.avi", "b.mp4", "b.srt/c.mp4", "é" * 126 + ".ts"]
    for name in names:
        shutil.copy(CLIPS[1], f"videos/{name}")
    build(every=2)
    files = [path for path in Path("results/archive/subtitles").rglob("*.srt") if path.is_file()]
    assert len({str(path).casefold() for path in files}) == len(names) == len(read_table())


def test_an_unlistable_directory_is_an_error_row(build, monkeypatch):
    for directory in ("videos", "videos/deep"):
        shutil.copy(CLIPS[1], directory)
    deny_listing(monkeypatch, "deep")
    build()
    assert [(row["video"], row["error"]) for row in read_table()] == [
        ("01.mp4", ""),
        ("deep", "cannot be opened (Permission denied)"),
    ]


def test_clean_purges_removed_videos_and_keeps_those_of_unmounted_disks(build, monkeypatch, capsys):
    removed = ["removed.mp4", "client/a.mp4"]
    kept = ["kept.mp4", "fixed-mount/a.mp4", "auto-mount/day/a.mp4", "link/a.mp4"]
    os.mkdir("disk")
    os.symlink("../disk", "videos/link")
    for name in removed + kept:
        Path("videos", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CLIPS[1], f"videos/{name}")
    monkeypatch.setattr(os.path, "ismount", lambda p: p.endswith("auto-mount") and os.path.isdir(p))
    build(model=str(OTHER_MODEL))
    build()
    collection = {"videos": "videos", "model": str(MODEL)}
    Path("config.yaml").write_text(yaml.safe_dump({"collections": {"archive": collection}}))
    os.remove("videos/removed.mp4")
    os.remove("videos/fixed-mount/a.mp4")
    for directory in ("videos/client", "videos/auto-mount", "disk"):
        shutil.rmtree(directory)
    build()

    def list_recorded_videos():
        journals = map(Journal, Path("cache").rglob("*.jsonl"))
        return [sorted(record.caption.video for record in journal) for journal in journals]

    assert main(["clean"]) == 0 and "(2 videos)" in capsys.readouterr().out
    assert list_recorded_videos() == [sorted(removed + kept)] * 2
    assert main(["clean", "--delete"]) == 0 and "videos/fixed-mount" in capsys.readouterr().out
    assert list_recorded_videos() == [sorted(kept)] * 2
