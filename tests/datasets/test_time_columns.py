import json

import pytest

from capmill.datasets.listing import list_corpus
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

EXPECTED_IDS = ["talk@0-4.2", "talk@75.5-80"]
SECONDS = ("0,4.2", "75.5,80")
CLOCKS = ("00:00:00.000,00:00:04.200", "00:01:15.500,00:01:20.000")
MILLISECONDS = ("0,4200", "75500,80000")
PAIRS = ('"[0, 4.2]"', '"[75.5, 80]"')


def read_clip_ids(directory, names, values, **settings):
    path = directory / "captions.csv"
    path.write_text(f"video,{names},caption\ntalk,{values[0]},a walk\ntalk,{values[1]},applause")
    return [clip.id for clip in list_corpus(Annotations(captions=str(path), **settings), []).clips]


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("ts", PAIRS),
        ("Begin Time - ss.msec,End Time - ss.msec", SECONDS),
        ("Begin Time - msec,End Time - msec", MILLISECONDS),
        ("Start (mm:ss),End (mm:ss)", ("00:00,00:04.2", "01:15.5,01:20")),
        ("start (hh:mm:ss.ms),end (hh:mm:ss.ms)", CLOCKS),
        ("start_ms,end_ms", CLOCKS),
        ("startMs,endMs", MILLISECONDS),
        ("timestamp_start,timestamp_end", SECONDS),
        ("From,To", SECONDS),
    ],
)
def test_time_columns_are_read_in_their_unit(tmp_path, names, values):
    assert read_clip_ids(tmp_path, names, values) == EXPECTED_IDS
    keys = ("start", "end") if "," in names else ("span",)
    columns = dict(zip(keys, names.split(","), strict=True))
    assert read_clip_ids(tmp_path, names, values, columns=columns) == EXPECTED_IDS


@pytest.mark.parametrize(
    ("names", "values", "columns"),
    [
        ("onset,offset", SECONDS, {"start": "onset", "end": "offset"}),
        ("t0,t1", SECONDS, {"start": "t0", "end": "t1"}),
        ("Anfang,Ende", SECONDS, {"start": "Anfang", "end": "Ende"}),
        ("von,bis", CLOCKS, {"start": "von", "end": "bis"}),
        ("eventStartMs,eventEndMs", MILLISECONDS, {"start": "eventStartMs", "end": "eventEndMs"}),
        ("when", PAIRS, {"span": "when"}),
        ("window_ms", ("0-4200", "75500-80000"), {"span": "window_ms"}),
    ],
)
def test_unused_time_columns_raise_and_the_suggested_settings_work(
    tmp_path, names, values, columns
):
    with pytest.raises(CapmillError, match="segments: false") as error:
        read_clip_ids(tmp_path, names, values)
    setting = ", ".join(f'{key}: "{name}"' for key, name in columns.items())
    assert f"`columns: {{{setting}}}`" in str(error.value)
    assert read_clip_ids(tmp_path, names, values, columns=columns) == EXPECTED_IDS
    assert read_clip_ids(tmp_path, names, values, segments=False) == ["talk"]


def test_a_single_time_column_raises(tmp_path):
    with pytest.raises(CapmillError, match="not read: timestamp_sec"):
        read_clip_ids(tmp_path, "timestamp_sec", ("2.1", "77"))


def test_times_inside_caption_cells_raise(tmp_path):
    path = tmp_path / "captions.json"
    entries = [{"text": "a walk", "start": 0, "end": 4.2}]
    path.write_text(json.dumps([{"video": "talk", "descriptions": entries}]))
    with pytest.raises(CapmillError, match="'descriptions' hold times"):
        list_corpus(Annotations(captions=str(path)), [])


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("from,to", ("Ann,Bo", "Bo,Ann")),
        ("width,height", ("720,1280", "720,1280")),
        ("resolution", ('"[720, 1280]"', '"[720, 1280]"')),
        ("words,letters", ("2,6", "1,8")),
        ("duration,lead_time", ("10:00,7.5", "10:00,9")),
        ("timestamp", ("1700000000", "1700000100")),
        ("aspect", ("16:10", "16:10")),
        ("caption_id,worker_id", ("1,2", "3,4")),
    ],
)
def test_other_columns_are_not_taken_for_times(tmp_path, names, values):
    assert read_clip_ids(tmp_path, names, values) == ["talk"]
