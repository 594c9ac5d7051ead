import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from archives import read_table
from ffmpeg import ffmpeg, write_test_pattern
from footage import CLIPS, MODEL, join

from capmill import Captioner
from capmill.cli.main import main
from capmill.collections.duplicates import find_duplicates
from capmill.collections.journal import Journal
from capmill.collections.rows import Caption, JournalRecord
from capmill.video.frame_statistics import FINGERPRINT_SHAPE


def write_colour(path, colour="black", filters="null"):
    ffmpeg("-f", "lavfi", "-i", f"color={colour}:s=96x64:r=25:d=4", "-vf", filters, path)
    return str(path)


def test_planted_clips_are_flagged(build):
    pattern = write_test_pattern("videos/a.mp4", 3)
    ffmpeg("-i", pattern, "-vf", "scale=192:128,fps=30", "-crf", 30, "videos/deep/copy.mkv")
    ffmpeg(
        "-i", pattern, "-vf", "trim=end_frame=1,tpad=stop=50:stop_mode=clone", "videos/frozen.mp4"
    )
    ffmpeg("-i", pattern, "-vf", "hflip", "-frames:v", 10, "videos/short.mp4")
    write_colour("videos/black.mp4")
    write_colour("videos/blue.mp4", "blue", "noise=c0s=8:c0f=t")
    # Its four sampled frames are black.
    write_colour(
        "videos/glimpse.mp4", filters="drawbox=9:9:20:20:red:fill:enable='between(t,1.7,2.3)'"
    )
    build()
    rows = {row["video"]: row for row in read_table()}
    assert {name: row["flags"] for name, row in rows.items()} == {
        "a.mp4": "",
        "black.mp4": "blank",
        "blue.mp4": "blank",
        "deep/copy.mkv": "duplicate",
        "frozen.mp4": "static",
        "glimpse.mp4": "",
        "short.mp4": "short",
    }
    assert rows["deep/copy.mkv"]["duplicate_of"] == rows["a.mp4"]["clip_id"] == "a.mp4"
    assert [name for name, row in rows.items() if not row["caption"]] == ["black.mp4", "blue.mp4"]
    details = [rows["a.mp4"][key] for key in ("width", "height", "frame_rate", "frame_count")]
    assert details == ["96", "64", "25.0", "75"]
    assert float(rows["a.mp4"]["motion"]) > 0.005 > float(rows["frozen.mp4"]["motion"])


def test_a_blank_shot_has_no_caption_in_any_output(here, capsys):
    ffmpeg("-i", CLIPS[0], "-vf", "drawbox=c=black:t=fill", "black.mp4")
    path = join("film.mp4", [CLIPS[1], "black.mp4", CLIPS[2]])
    assert main(["caption", str(MODEL), path, "--shots", "--json", "--out", "film.srt"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["flags"], "caption" in row) for row in rows] == [
        ([], True),
        (["blank"], False),
        ([], True),
    ]
    assert Path("film.srt").read_text().count("-->") == 2
    assert main(["caption", str(MODEL), "black.mp4"]) == 0
    assert capsys.readouterr().out == "black.mp4\t[blank]\n"


def test_records_without_statistics_get_them_and_are_not_captioned_again(build):
    shutil.copy(CLIPS[0], "videos")
    write_colour("videos/black.mp4")
    build()
    expected, (path,) = read_table(), Path("cache").rglob("*.jsonl")
    journal = Journal(path)
    rows = [
        Caption(
            r.caption.video,
            r.caption.caption or "a face",
            r.caption.log_probability,
            *r.caption.span,
            confidence=r.caption.confidence,
        )
        for r in journal
    ]
    journal.write(
        journal.read_header(),
        [JournalRecord(row, r.version, 0, 1) for row, r in zip(rows, journal, strict=True)],
    )
    shutil.rmtree("results")
    assert build() == [] and read_table() == expected


def test_a_recording_resumes_at_the_end_of_shots_that_another_detector_found(here):
    path, captioner = join("film.mp4", CLIPS[:4]), Captioner.load(MODEL)
    expected = captioner.caption(path, shots=True, merge=False, out="out.jsonl")
    journal = Journal(Path(".out.jsonl.capmill"))
    first = next(iter(journal))
    late_end = round(expected[1].end + 0.125, 3)  # it missed one cut, and placed the next late
    journal.write(
        journal.read_header(),
        [replace(first, count=3, caption=replace(first.caption, end=late_end))],
    )
    Path("out.jsonl").write_text("")
    rows = captioner.caption(path, shots=True, merge=False, out="out.jsonl")
    assert [row.span for row in rows] == [
        (0, late_end),
        (late_end, expected[2].end),
        expected[3].span,
    ]


def test_duplicates_equal_the_planted_copies_among_random_clips():
    rng = np.random.default_rng(0)
    cells = rng.integers(40, 200, (500, 1, 3, 4)).repeat(3, 2).repeat(4, 3) + rng.integers(
        0, 30, (500, *FINGERPRINT_SHAPE)
    )
    sources = rng.integers(0, 100, 300)  # some clips have more copies than there are candidates
    sources[:40] = 7
    cells = np.concatenate(
        [cells, cells[sources] + rng.integers(-1, 2, (300, *FINGERPRINT_SHAPE)), cells[:1]]
    )
    durations = [5] * 800 + [9]  # the last has the same frames, and another length
    records = [
        JournalRecord(
            Caption("v", start=0, end=duration, clip_id=str(index)),
            "",
            0,
            1,
            fingerprint=base64.b64encode(np.uint8(values).tobytes()).decode(),
        )
        for index, (values, duration) in enumerate(zip(cells, durations, strict=True))
    ]
    assert find_duplicates(records) == {
        str(500 + i): str(source) for i, source in enumerate(sources)
    }
