import csv
import io
import json
from pathlib import Path

import pytest
from ffmpeg import ffmpeg

from capmill.collections.rows import Caption, CaptionOptions, JournalRecord, merge_shots
from capmill.collections.writers import write_captions
from capmill.datasets.corpus import Clip
from capmill.datasets.predictions import match_predictions

SHOTS = CaptionOptions(shots=True)
MARKUP = "<b>bold</b> &amp; {\\an8}\n\n3\n00:00:09,000 --> 00:00:10,000\r\nmore"
CUES = [
    Caption("v.mp4", MARKUP, -1, 0, 1.5, confidence=0.5),
    Caption("v.mp4", start=1.5, end=59.9996, error="is damaged"),
    Caption("v.mp4", "un café", -1, 59.9996, 3723.04, confidence=0.25),
]


def read_cues(path):
    """Return each cue's start, end and text, as ffmpeg parses them. It writes styles in braces."""
    lines = ffmpeg("-i", path, "-f", "ass", "-").decode().splitlines()
    cues = [line.split(",", 9) for line in lines if line.startswith("Dialogue")]
    return [(cue[1], cue[2], cue[9]) for cue in cues]


def test_ffmpeg_reads_subtitles_and_finds_no_markup_in_them(here):
    for name in ("a.vtt", "a.srt"):
        write_captions(Path(name), CUES, SHOTS)
    (first, last), (plain, _) = read_cues("a.vtt"), read_cues("a.srt")
    assert first[:2] == plain[:2] == ("0:00:00.00", "0:00:01.50")
    assert last == read_cues("a.srt")[1] == ("0:01:00.00", "1:02:03.04", "un café")
    assert first[2].startswith("<b>bold</b> &amp; \\{")
    assert first[2].endswith(" 3 00:00:09,000 --> 00:00:10,000 more")
    assert plain[2] == "＜b＞bold＜/b＞ &amp; ｛＼an8｝ 3 00:00:09,000 --＞ 00:00:10,000 more"


def test_a_csv_escapes_formulas_and_keeps_numbers(here):
    rows = [Caption("-a\udce9.mp4", '=SUM(1,"2")\nx', -1.5, 0, 2, confidence=0.5), *CUES]
    write_captions(Path("a.CSV"), rows, CaptionOptions())
    first, second, failed, _ = csv.DictReader(io.StringIO(Path("a.CSV").read_bytes()[3:].decode()))
    assert Path("a.CSV").read_bytes().startswith(b"\xef\xbb\xbfvideo,")
    assert first == {
        "video": "'-a\\udce9.mp4",
        "caption": '\'=SUM(1,"2")\nx',
        "confidence": "0.5",
        "log_probability": "-1.5",
        "warnings": "",
        "error": "",
    } | dict.fromkeys(
        "clip_id flags width height frame_rate frame_count motion duplicate_of review".split(), ""
    )
    assert second["caption"] == MARKUP and failed["error"] == "is damaged"


def test_a_json_row_keeps_a_start_and_a_confidence_of_zero(here):
    write_captions(Path("a.jsonl"), [Caption("v", "a\u2028b", -1, 0, 2, confidence=0)], SHOTS)
    (line,) = Path("a.jsonl").read_text().splitlines()
    assert json.loads(line) == {
        "video": "v",
        "caption": "a\u2028b",
        "log_probability": -1,
        "start": 0,
        "end": 2,
        "confidence": 0,
    }


def test_only_adjacent_shots_of_one_video_are_merged():
    captions = {"one": ["a", "a", "b", None, None, "b"], "two": ["b", "b"]}
    records = [
        JournalRecord(
            Caption(video, text, -1, n, n + 1, confidence=0.9 - n / 10), "", n, len(texts)
        )
        for video, texts in captions.items()
        for n, text in enumerate(texts)
    ]
    merged = [record.caption for record in merge_shots(records, SHOTS)]
    assert [(c.video, c.start, c.end) for c in merged] == [
        *(("one", start, end) for start, end in [(0, 2), (2, 3), (3, 4), (4, 5), (5, 6)]),
        ("two", 0, 2),
    ]
    assert merged[0].confidence == 0.8
    for options in (CaptionOptions(shots=True, merge=False), CaptionOptions(every=1)):
        assert list(merge_shots(records, options)) == records


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("shots", [False, True])
def test_a_table_with_every_column_is_read_as_predictions(here, name, shots):
    options = CaptionOptions(shots=shots, transcribe=True)
    details = {"width": 4, "height": 3, "frame_rate": 25.0, "frame_count": 50, "motion": 0.1}
    details |= {
        "flags": ["static", "duplicate"],
        "duplicate_of": "my own b.mp4",
        "review": "accepted",
    }
    row = Caption("my a.mp4", "a cat", -1, 0, 2, transcript="hello there", **details)
    write_captions(Path(name), [row.with_clip_id(options)], options)
    clip = (
        Clip("my a@0-2", "test", [], video="my a", start=0, end=2)
        if shots
        else Clip("my a", "test", [])
    )
    assert match_predictions(name, [clip]).captions == {clip.id: "a cat"}
