import datetime
import json
import random

import openpyxl
import pytest

from capmill.datasets.corpus import read_corpus
from capmill.datasets.listing import list_corpus
from capmill.datasets.spans import format_clip_id, parse_clip_id, parse_seconds, round_span
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

EXPECTED = [("v1@0-1.5", 0, 1.5, ["a door opens"]), ("v1@1.5-75", 1.5, 75, ["a cat sits"])]
TABLE = "video,{}\nv1,{},a door opens\nv1,{},a cat sits"
FORMATS = {
    "seconds.csv": TABLE.format("start,end,caption", "0,1.5", "1.50,7.5E+01"),
    "clock.csv": TABLE.format("Start Time,stop_time,caption", "0:00,0:01.5", "00:00:01.500,1:15"),
    "ms.csv": TABLE.format("start_ms,end (ms),caption", "0,1500", "1500,75000"),
    "lengths.csv": TABLE.format("start,duration,caption", "0s,1.5s", "1.5 s,73.5"),
    "pairs.csv": TABLE.format("timestamp,caption", '"[0, 1.5]"', "0:01.5 - 1:15"),
    "commas.csv": "video;start;end;caption\nv1;0;1,5;a door opens\nv1;1,5;75;a cat sits",
    "charades.txt": "v1 0.0 1.5##a door opens\nv1 1.5 75.0##a cat sits\n",
    "tabs.txt": "v1\t00.00.00.000\t00.00.01.500\ta door opens\nv1\t1.5\t75\ta cat sits",
    "activitynet.json": json.dumps({"v1": {
        "duration": 80, "timestamps": [[1.5, 75], [0, 1.5]], "sentences": [" a cat sits", "a door opens"]
    }}),
    "youcook.json": json.dumps({"database": {"v1": {"duration": 80, "annotations": [
        {"segment": [0, 1.5], "id": 0, "sentence": "a door opens"},
        {"segment": [1.5, 75], "id": 1, "sentence": "a cat sits"},
    ]}}}),
    "v1.srt": "1\r\n00:00:00,000 --> 00:00:01,500\r\n<i>a door</i>\r\nopens\r\n"
    "2\r\n00:00:01,500 --> 00:01:15,000\r\n{\\an8}a cat sits",
    "v1.en.vtt": "WEBVTT\n\nNOTE mine\n\nfirst\n00:00.000 --> 00:01.500 align:start\n"
    "<v Ann>a door&nbsp;opens\n\n00:01.500 --> 01:15.000\na <00:02.000>cat sits\n\nNOTE end\n",
}  # fmt: skip


def load_corpus(path, content=None, files=(), **settings):
    if content is not None:
        path.write_text(content, newline="")
    return list_corpus(Annotations(captions=(str(path),), **settings), files)


def list_segments(corpus):
    return [(clip.id, clip.start, clip.end, clip.captions) for clip in corpus.clips]


@pytest.mark.parametrize("name", FORMATS)
def test_every_segment_format_gives_the_same_clips(tmp_path, name):
    corpus = load_corpus(tmp_path / name, FORMATS[name], [("v1.mp4", "clips/v1.mp4")])
    assert list_segments(corpus) == EXPECTED and not corpus.problems
    assert {(clip.video, clip.path) for clip in corpus.clips} == {("v1", "clips/v1.mp4")}
    whole = load_corpus(tmp_path / name, segments=False)
    assert [(c.id, sorted(c.captions)) for c in whole.clips] == [
        ("v1", ["a cat sits", "a door opens"])
    ]


def test_times_in_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["video", "start", "end", "caption"])
    workbook.active.append(["v1", 0, datetime.time(0, 0, 1, 500_000), "a door opens"])
    workbook.active.append(["v1", 1.5, datetime.timedelta(seconds=75), "a cat sits"])
    workbook.save(tmp_path / "a.xlsx")
    assert list_segments(load_corpus(tmp_path / "a.xlsx")) == EXPECTED


def test_the_same_times_are_one_clip_and_no_times_are_the_whole_video(tmp_path):
    content = "video,start,end,caption\nv1,0,2,one\nv1.mp4,0.0,0:02,two\nv1,,,all"
    corpus = load_corpus(tmp_path / "a.csv", content)
    assert list_segments(corpus) == [("v1", None, None, ["all"]), ("v1@0-2", 0, 2, ["one", "two"])]
    corpus.write(tmp_path / "corpus.json")
    assert read_corpus(tmp_path / "corpus.json") == corpus


def test_a_list_of_recordings_splits_their_segments(tmp_path):
    (tmp_path / "test_list.txt").write_text("v1")
    (tmp_path / "events.csv").write_text(FORMATS["seconds.csv"])
    assert load_corpus(tmp_path).count_splits()["test"] == {"videos": 1, "clips": 2, "captions": 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "video,start,caption\nv1,0,a dog", "needs a start and an end"),
        ("a.csv", "video,start_frame,end_frame,caption\nv1,0,9,a dog", "in frames"),
        ("a.csv", "video,start,end,caption\nv1,0,,a dog", "row 2: '' in the column 'end'"),
        ("a.csv", 'video,start,end,caption\nv1,0,"1,500",a dog', "'1,500' in the column 'end'"),
        ("a.txt", FORMATS["charades.txt"] + "v1 a dog runs", "line 3: expected"),
        ("a.txt", "v1\ttrain\ta dog runs", "more fields"),
        ("a.json", '{"v1": {"timestamps": [[0, 1]], "sentences": []}}', "1 timestamps for 0"),
        ("v1.srt", "1\n00:00:01 --> soon\na dog", "line 2"),
    ],
)
def test_invalid_times_raise(tmp_path, name, content, message):
    with pytest.raises(CapmillError, match=message):
        load_corpus(tmp_path / name, content)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (
            "video_id,url,start time,end time,caption\nvideo7,http://x.org,137.7,149.4,a dog",
            "video7",
        ),
        ("videoID,start,end,caption\nabc_000005_000015,5,15,a dog", "abc_000005_000015"),
        ("VideoID,Start,End,Description\nmv89psg6zh4,33,46,a dog", "mv89psg6zh4_33_46"),
        ("youtube_id,time_start,time_end,caption\ntalk,5,15,a dog", "talk_000005_000015"),
        ("video,timestamp,caption\nv1,2024-03-01 10:15,a dog", "v1"),
    ],
)
def test_source_times_are_not_segments(tmp_path, content, name):
    corpus = load_corpus(tmp_path / "a.csv", content, [(f"{name}.mp4", "file")])
    assert (
        list_segments(corpus) == [(name, None, None, ["a dog"])] and corpus.clips[0].path == "file"
    )


def test_a_users_numbered_videos_keep_their_segments(tmp_path):
    rows = "".join(f"video{n},1,2,a dog\n" for n in range(500))
    for start, columns in (("start", {}), ("start time", {"start": "start time"})):
        corpus = load_corpus(
            tmp_path / "a.csv", f"video,{start},end,caption\n{rows}", columns=columns
        )
        assert {clip.span for clip in corpus.clips} == {(1, 2)}


def test_spans_round_trip_through_ids_and_clock_times():
    rng = random.Random(0)
    for _ in range(300):
        span = round_span(rng.randrange(10**7) / 1000, rng.randrange(200) * 10)
        assert parse_clip_id(format_clip_id("a@b", span)) == ("a@b", span)
        assert parse_seconds(str(datetime.timedelta(seconds=span.start))) == pytest.approx(
            span.start
        )
