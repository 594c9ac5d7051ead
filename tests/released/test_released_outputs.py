"""The `--out` files and the collection in outputs1/, which release 0.2.0 wrote. Never edit them."""

import json
import os
import shutil
from codecs import BOM_UTF8
from pathlib import Path

import pytest
from archives import read_table
from footage import CLIPS, MODEL

from capmill.inference.captioner import Captioner
from capmill.plan.graph import Plan
from capmill.settings.config import load_config

FIXTURE = Path(__file__).parent / "outputs1"
MTIME = 1_700_000_000  # the journals record it, and git does not


@pytest.fixture(autouse=True)
def captioned_videos(here, monkeypatch):
    """Restores the released project, and collects the names of the videos that get captioned."""
    shutil.copytree(FIXTURE, here, dirs_exist_ok=True)
    shutil.copytree(MODEL, "model")
    os.makedirs("videos/day")
    for clip, path in [(CLIPS[1], "videos/a.mp4"), (CLIPS[2], "videos/day/b.mp4")]:
        os.utime(shutil.copy(clip, path), (MTIME, MTIME))
    names, original = [], Captioner.generate_records

    def record_batches(self, remaining, *arguments, **options):
        names.extend(video.name for video in remaining.videos)
        return original(self, remaining, *arguments, **options)

    monkeypatch.setattr(Captioner, "generate_records", record_batches)
    return names


def build_collection():
    plan = Plan(load_config({}))
    jobs = plan.jobs[str(plan.require("collect", collection="talks"))].list_upstream()
    for job in reversed(jobs):
        job.stage.run(job.spec)


def assert_unchanged(path):
    assert Path(path).read_bytes().removeprefix(BOM_UTF8) == (FIXTURE / path).read_bytes()


@pytest.mark.parametrize(
    ("out", "videos", "every", "row_count"),
    [("table.csv", "videos", None, 2), ("a.srt", "videos/a.mp4", 0.5, 4)],
)
def test_an_output_file_resumes_without_captioning(captioned_videos, out, videos, every, row_count):
    for _ in range(2):
        rows = Captioner.load("model").caption(videos, every=every, out=out)
        assert len(rows) == row_count and not captioned_videos
        assert_unchanged(out)


def test_a_collection_is_rebuilt_without_captioning(captioned_videos):
    build_collection()
    assert not captioned_videos
    for path in ("a.vtt", "day/b.srt"):
        assert_unchanged(f"results/talks/subtitles/{path}")
    # The table gains columns. With no checksum from 0.2, the old one may hold edits, and is kept.
    (backup,) = Path("results/talks/edited").glob("*/talks_captions.csv")
    assert backup.read_bytes() == (FIXTURE / "results/talks_captions.csv").read_bytes()
    for old, new in zip(read_table(backup), read_table("results/talks_captions.csv"), strict=True):
        assert list(old.items()) == list(new.items())[: len(old)] and new["frame_count"]
    lines = (
        (root / "results/talks_captions.jsonl").read_text().splitlines()
        for root in (FIXTURE, Path())
    )
    assert all(
        json.loads(old).items() < json.loads(new).items() for old, new in zip(*lines, strict=True)
    )


def test_edits_to_a_released_collection_survive():
    names = ["talks_captions.csv", "talks/subtitles/a.srt"]
    for name in [*names, "talks/subtitles/a.de.srt"]:
        Path("results", name).write_text(name)
    build_collection()
    (backup,) = Path("results/talks/edited").iterdir()
    assert [(backup / name).read_text() for name in names] == names
    assert Path("results/talks/subtitles/a.de.srt").read_text() == "talks/subtitles/a.de.srt"


def test_a_released_table_recognises_its_videos_by_other_paths(captioned_videos, here):
    os.utime("videos/day/b.mp4")
    Captioner.load("model").caption(here / "videos", out="table.csv")
    assert captioned_videos == ["videos/day/b.mp4"]
    assert_unchanged("table.csv")


@pytest.mark.parametrize(
    ("remove", "row_count"), [(os.remove, 1), (lambda p: os.truncate(p, 0), 2)]
)
def test_a_released_journal_restores_an_emptied_table_but_not_a_deleted_one(remove, row_count):
    remove("table.csv")
    Captioner.load("model").caption("videos/a.mp4", out="table.csv")
    assert Path("table.csv").read_text().count("videos/") == row_count


def test_a_released_segments_transient_failure_is_retried(captioned_videos):
    journal = Path(".a.srt.capmill")
    error = '"error":"could not be read (No such file or directory)"'
    journal.write_text(journal.read_text().replace('"error":null', error, 1))
    rows = Captioner.load("model").caption("videos/a.mp4", every=0.5, out="a.srt")
    assert captioned_videos == ["videos/a.mp4"] and [row.error for row in rows] == [None] * 4
