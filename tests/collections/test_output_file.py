"""The `--out` file. A fake model makes it cheap to simulate a kill at any byte."""

import csv
import errno
import os
import random
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from capmill.collections.output_file import CaptionFile
from capmill.collections.rows import Caption, CaptionOptions, JournalRecord
from capmill.collections.videos import list_videos
from capmill.runtime.errors import CapmillError

SHOTS = CaptionOptions(shots=True)


def run_captioning(out, names=("a.mp4",), model="model", options=SHOTS, overwrite=False, busy=()):
    """Each letter in a video file is a shot. Return the rows, and the shots that were captioned."""
    captioned = []

    def generate_records(remaining):
        for video in remaining.videos:
            if video.name in busy or video.version is None:
                caption = Caption(video.name, error="is busy")
                yield [JournalRecord(caption, video.version, 0, 1, retry=True)]
                continue
            letters = Path(video.path).read_text()
            for n in range(video.done_count, len(letters)):
                captioned.append((video.name, n))
                caption = Caption(video.name, letters[n], -1, n, n + 1, confidence=0.5)
                yield [JournalRecord(caption, video.version, n, len(letters))]

    file = CaptionFile(Path(out), model, options, list_videos(names), overwrite)
    return [(row.video, row.caption) for row in file.write_captions(generate_records)], captioned


@pytest.fixture(autouse=True)
def videos(here, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    Path("a.mp4").write_text("xxyz")
    Path("b.mp4").write_text("z")


@pytest.mark.parametrize("out", ["c.jsonl", "c.csv", "c.vtt", "c.srt"])
def test_a_run_that_is_killed_at_any_offset_resumes(out):
    rows, _ = run_captioning(out)
    file, journal = Path(out), Path(f".{out}.capmill")
    expected, recorded = file.read_bytes(), journal.read_bytes()
    assert rows == [("a.mp4", "x"), ("a.mp4", "y"), ("a.mp4", "z")]
    for offset in range(recorded.index(b"\n") + 1, len(recorded), 23):
        journal.write_bytes(recorded[:offset])
        file.write_bytes(b"")
        done = recorded[: offset + 1].count(b"\n") - 1
        assert run_captioning(out) == (rows, [("a.mp4", n) for n in range(done, 4)])
        assert file.read_bytes() == expected
    for offset in range(0, len(expected) + 1, 3):
        file.write_bytes(expected[:offset])
        assert run_captioning(out) == (rows, []) and file.read_bytes() == expected


def test_rows_are_flushed_and_a_partial_video_resumes_first():
    def generate_records(remaining):
        yield [JournalRecord(Caption("a.mp4", "x", -1, 0, 1), remaining.videos[0].version, 0, 4)]
        assert Path("c.jsonl").read_text().count("\n") == 1
        with pytest.raises(CapmillError, match="Another run is writing"):
            run_captioning("c.jsonl", options=windows)
        raise KeyboardInterrupt

    windows = CaptionOptions(every=1)
    file = CaptionFile(Path("c.jsonl"), "model", windows, list_videos(["a.mp4"]), False)
    with pytest.raises(KeyboardInterrupt):
        list(file.write_captions(generate_records))
    _, captioned = run_captioning("c.jsonl", ["b.mp4", "a.mp4"], options=CaptionOptions(every=1.0))
    assert captioned == [("a.mp4", 1), ("a.mp4", 2), ("a.mp4", 3), ("b.mp4", 0)]


def test_only_new_changed_and_retryable_videos_are_captioned():
    assert run_captioning("c.csv", ["a.mp4", "./a.mp4", "b.mp4"], busy=["b.mp4"])[0][3:] == [
        ("b.mp4", None)
    ]
    assert run_captioning("c.csv", ["b.mp4"]) == ([("b.mp4", "z")], [("b.mp4", 0)])
    assert Path("c.csv").read_text().count("\n") == 5
    Path("a.mp4").write_text("q")
    Path("b.mp4").unlink()
    assert run_captioning("c.csv", ["a.mp4", "b.mp4"]) == (
        [("b.mp4", "z"), ("a.mp4", "q")],
        [("a.mp4", 0)],
    )
    assert Path("c.csv").read_text().count("\n") == 3


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (None, {"model": "other"}, "another model"),
        (None, {"options": CaptionOptions(shots=True, merge=False)}, "other options"),
        (None, {"names": ["b.mp4"]}, r"subtitles of a\.mp4"),
        (lambda file: Path(".c.srt.capmill").unlink(), {}, "no journal"),
        (lambda file: file.write_text(file.read_text().replace("y", "w")), {}, "been changed"),
        (lambda file: file.write_text(file.read_text() + "mine"), {}, "been changed"),
    ],
)
def test_a_foreign_or_edited_file_requires_overwrite(change, arguments, reason):
    run_captioning(file := Path("c.srt"))
    if change:
        change(file)
    before = file.read_bytes()
    with pytest.raises(CapmillError, match=reason):
        run_captioning(file, **arguments)
    assert file.read_bytes() == before
    assert run_captioning(file, **arguments, overwrite=True)[1][0][1] == 0


def test_subtitles_require_one_video_and_an_unknown_extension_is_rejected():
    with pytest.raises(CapmillError, match="one video, not of 2"):
        run_captioning("c.vtt", ["a.mp4", "b.mp4"])
    with pytest.raises(CapmillError, match=r"must end in one of \.jsonl"):
        run_captioning("a.mp4", overwrite=True)
    assert sorted(os.listdir()) == ["a.mp4", "b.mp4"]


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [(row["video"], row["caption"]) for row in csv.DictReader(file)]


def read_output_and_journal(name):
    return Path(name).read_bytes(), Path(f".{name}.capmill").read_bytes()


def write_video(path, letters):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(letters)


def test_one_name_in_two_directories_is_two_videos():
    for card in "AB":
        write_video(f"card{card}/clip.mp4", card)
        os.utime(f"card{card}/clip.mp4", (1, 1))
    for card in "ABAB":
        with chdir(f"card{card}"):
            assert run_captioning("../c.csv", ["."])[0][0][1] == card
    assert read_rows("c.csv") == [("./clip.mp4", "A"), ("cardB/clip.mp4", "B")]


def test_each_video_has_one_row_whatever_the_working_directory_and_spelling(here):
    generator, expected = random.Random(0), {}
    directories = {"p": ".", "q": "card", "r": "other", "s": "card/card"}
    for letter, directory in directories.items():
        write_video(f"{directory}/clip.mp4", letter)
    os.symlink(here, "link")
    for _ in range(60):
        letter, cwd = generator.choice("pqrs"), here / generator.choice([*directories.values()])
        path = here / generator.choice([".", "link"]) / directories[letter] / "clip.mp4"
        with chdir(cwd):
            name = generator.choice([str(path), os.path.relpath(path)])
            rows, captioned = run_captioning(here / "c.csv", [name])
        assert bool(captioned) == (letter not in expected)
        assert rows == [(expected.setdefault(letter, rows[0][0]), letter)]
        assert read_rows("c.csv") == [(name, letter) for letter, name in expected.items()]
    assert len(set(expected.values())) == 4


def test_a_copied_project_or_a_moved_output_file_resumes():
    write_video("one/videos/clip.mp4", "x")
    with chdir("one"):
        run_captioning("out/c.csv", ["videos"])
    shutil.copytree("one", "two")
    with chdir("two"):
        assert run_captioning("out/c.csv", ["videos"])[1] == []
        os.renames("out", "deep/out")
        assert run_captioning("deep/out/c.csv", ["videos"])[1] == []
        assert read_rows("deep/out/c.csv") == [("videos/clip.mp4", "x")]


@pytest.mark.parametrize("line_count", [None, 0, 1])
def test_deleted_rows_do_not_return(line_count):
    run_captioning(file := Path("c.csv"))
    if line_count is None:
        file.unlink()
    else:
        file.write_bytes(b"".join(file.read_bytes().splitlines(True)[:line_count]))
    run_captioning(file, ["b.mp4"])
    assert read_rows(file) == [("b.mp4", "z")]
    assert b"a.mp4" not in Path(".c.csv.capmill").read_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        {"names": ["typo"]},
        {"names": ["typo"], "overwrite": True},
        {"busy": ["a.mp4"], "overwrite": True},
    ],
)
def test_a_run_that_captions_nothing_leaves_the_file_unchanged(arguments):
    run_captioning("c.csv")
    before = read_output_and_journal("c.csv")
    with pytest.raises(CapmillError, match=r"c\.csv is unchanged"):
        run_captioning("c.csv", **arguments)
    assert read_output_and_journal("c.csv") == before


@pytest.mark.parametrize(("function", "target"), [("fsync", None), ("replace", "c.csv")])
def test_a_failed_rewrite_keeps_the_file_and_the_next_run_finishes(monkeypatch, function, target):
    original = getattr(os, function)

    def raise_disk_full(*arguments):
        if target is None or Path(arguments[1]).name == target:
            raise OSError(errno.ENOSPC, "No space left on device")
        original(*arguments)

    run_captioning("c.csv", ["a.mp4", "b.mp4"])
    before = Path("c.csv").read_bytes()
    Path("a.mp4").write_text("q")
    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(os, function, raise_disk_full)
        run_captioning("c.csv")
    assert Path("c.csv").read_bytes() == before
    run_captioning("c.csv")
    assert read_rows("c.csv") == [("b.mp4", "z"), ("a.mp4", "q")]


def test_a_rewrite_keeps_the_files_mode_and_symbolic_link():
    os.symlink("target.csv", "c.csv")
    run_captioning("c.csv")
    os.chmod("target.csv", 0o600)
    run_captioning("c.csv", ["b.mp4"])
    assert len(read_rows("target.csv")) == 4 and os.stat("target.csv").st_mode & 0o777 == 0o600


def test_a_journal_of_a_newer_format_is_rejected():
    Path(".c.csv.capmill").write_text('{"format": 3}\n')
    with pytest.raises(CapmillError, match="newer capmill"):
        run_captioning("c.csv")
