import json

import pytest

from capmill.datasets.corpus import Clip
from capmill.datasets.listing import list_corpus
from capmill.datasets.predictions import match_predictions, reject_shared_columns
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

CLIPS = [Clip(name, "test", ["a cat"]) for name in ("a", "b", "video7")]


def write_and_read(path, content, clips=CLIPS, **options):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return match_predictions(path, clips, **options).captions


@pytest.mark.parametrize(
    "row",
    [
        {"prediction": "a dog", "reference": "a cat"},
        {"caption": "a cat", "generated_caption": "a dog"},
        {"caption": "a dog", "gt_captions": ["a cat", "one cat"]},
        {"pred": ["a dog"], "text": "a cat", "split": "holdout"},
        {"caption": "a dog", "confidence": 0.3, "alternatives": [{"caption": "a cat"}]},
    ],
)
def test_an_unambiguous_prediction_column_is_selected(tmp_path, row):
    assert write_and_read(tmp_path / "p.json", [{"video": "clips/a.mp4"} | row]) == {"a": "a dog"}
    assert write_and_read(tmp_path / "p.json", {"a": row}) == {"a": "a dog"}


@pytest.mark.parametrize(
    "header", ["caption,blip", "text,caption", "pred_1,pred_2", "x,y", "gt,ref"]
)
def test_an_ambiguous_prediction_column_needs_the_column_option(tmp_path, header):
    path, content = tmp_path / "p.csv", f"video,{header}\na,a cat,a dog"
    with pytest.raises(CapmillError, match="--column NAME"):
        write_and_read(path, content)
    assert write_and_read(path, content, column=header.split(",")[1]) == {"a": "a dog"}


@pytest.mark.parametrize("column", ["prediction\na,a cat,...", "blip_pred\na,a cat,dog"])
def test_degenerate_predictions_do_not_select_another_column(tmp_path, column):
    with pytest.raises(CapmillError, match="more than one column"):
        write_and_read(tmp_path / "p.csv", f"video,caption,{column}")


@pytest.mark.parametrize("null", [None, float("nan"), "NA", "None", [], [None]])
def test_a_null_is_no_caption(tmp_path, null):
    assert write_and_read(tmp_path / "p.json", {"a": "a dog", "b": null}) == {"a": "a dog"}


def test_an_empty_text_is_a_caption_where_it_cannot_be_a_null(tmp_path):
    assert write_and_read(tmp_path / "p.json", {"a": "a dog", "b": ""}) == {"a": "a dog", "b": ""}
    assert write_and_read(tmp_path / "p.csv", "video,caption\na,a dog\nb,") == {"a": "a dog"}


def test_extra_clips_are_ignored_and_numbers_find_msrvtts_ids(tmp_path):
    assert write_and_read(tmp_path / "p.json", {"7": "a dog", "z": "a cow"}) == {"video7": "a dog"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": "a dog", "a.mp4": "a cow"}, "more than one caption"),
        ({"z": "a dog"}, "No references match z"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(3),
)
def test_invalid_predictions_raise(tmp_path, content, message):
    with pytest.raises(CapmillError, match=message):
        write_and_read(tmp_path / "p.json", content)


@pytest.mark.parametrize(
    "content",
    [
        {"a@0-1.5": "one", "a.mp4@1.50-2.27": "two", "a@5-6": "extra"},
        [
            {"video": "clips/a.mp4", "start": 0.0, "end": 1.5, "caption": "one"},
            {"video": "clips/a.mp4", "start": 1.5, "end": 2.3, "caption": "two"},
        ],
        {"version": "1", "results": {"a": [
            {"sentence": "one", "timestamp": [0, 1.5]}, {"sentence": "two", "timestamp": [1.5, 2.27]}
        ]}},
    ],
)  # fmt: skip
def test_segments_are_matched_by_id_or_by_times(tmp_path, content):
    clips = [
        Clip("a@0-1.5", "test", [], video="a", start=0, end=1.5),
        Clip("a@1.5-2.27", "test", [], video="a", start=1.5, end=2.27),
    ]
    assert write_and_read(tmp_path / "p.json", content, clips) == {
        "a@0-1.5": "one",
        "a@1.5-2.27": "two",
    }


def test_published_captions_for_part_of_msvd(data):
    clips = list_corpus(Annotations(captions=(str(data / "msvd-part/captions.csv"),)), []).clips
    captions = match_predictions(data / "predictions/swinbert_msvd_test.json", clips).captions
    assert captions.keys() == {clip.id for clip in clips if clip.split == "test"}


@pytest.mark.parametrize("reference_id", ["-abc", "'-abc.mp4"])
@pytest.mark.parametrize("prediction_id", ["-abc", "'-abc.mp4"])
def test_ids_escaped_for_spreadsheets_match(tmp_path, reference_id, prediction_id):
    content, clips = f"video,caption\n{prediction_id},a dog", [Clip(reference_id, "test", [])]
    assert write_and_read(tmp_path / "p.csv", content, clips) == {reference_id: "a dog"}


def build_lmms_samples(id_key):
    return [
        {"doc_id": index, "doc": {id_key: clip, "caption": "a cat"}, "target": "a cat",
         "resps": [[text]], "filtered_resps": [text], "input": "Caption this clip."}
        for index, (clip, text) in enumerate([("a", "a dog"), ("b", "")])
    ]  # fmt: skip


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "serialize", [format_json_lines, list, lambda rows: {"args": {}, "logs": rows}]
)
def test_lmms_eval_samples(tmp_path, serialize):
    path, expected = tmp_path / "p.json", {"a": "a dog", "b": ""}
    assert write_and_read(path, serialize(build_lmms_samples("video_name"))) == expected
    with pytest.raises(CapmillError, match="Its keys are uid"):
        write_and_read(path, serialize(build_lmms_samples("uid")))
    for id_column in ("uid", "doc.uid"):
        assert match_predictions(path, CLIPS, id_column=id_column).captions == expected


def test_llava_answers(tmp_path):
    path = tmp_path / "p.jsonl"
    answer = {"prompt": "Caption this clip.", "text": "a dog", "answer_id": "x", "metadata": {}}
    assert write_and_read(path, format_json_lines([answer | {"question_id": "a"}])) == {
        "a": "a dog"
    }
    with pytest.raises(CapmillError, match="--id-column question_id"):
        write_and_read(path, format_json_lines([answer | {"question_id": 7}]))
    assert match_predictions(path, CLIPS, id_column="question_id").captions == {"video7": "a dog"}


def test_one_column_cannot_be_predictions_and_references(tmp_path):
    path = tmp_path / "both.csv"
    path.write_text("video,caption,prediction\na,a cat,a dog")
    corpus = list_corpus(Annotations(captions=(str(path),)), [])
    reject_shared_columns(match_predictions(path, corpus.clips), corpus)
    with pytest.raises(CapmillError, match="'caption' is read as both"):
        reject_shared_columns(match_predictions(path, corpus.clips, "caption"), corpus)
