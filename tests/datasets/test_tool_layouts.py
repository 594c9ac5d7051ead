"""The layouts of Label Studio, of video generators' trainers, and of further benchmarks."""

import json
import re
from pathlib import Path

import pytest
import yaml

from capmill.datasets.annotations import list_annotation_files, read_listings
from capmill.datasets.listing import list_corpus
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations, PredictionAnnotations

pytestmark = pytest.mark.usefixtures("here")

CAPTIONS = {"cat.mp4": "a cat sits down", "dog.mp4": "a dog runs off"}
EXPECTED = {name: [caption] for name, caption in CAPTIONS.items()}


def read_corpus(name, content=None, files=tuple(CAPTIONS), **settings):
    if content is not None:
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return list_corpus(Annotations(captions=name, **settings), [(file, file) for file in files])


def read_captions(*arguments, **settings):
    return {clip.id: clip.captions for clip in read_corpus(*arguments, **settings).clips}


def get_suggested_settings(name, content):
    """The settings that the error message quotes before it offers an alternative."""
    with pytest.raises(CapmillError) as error:
        read_corpus(name, content)
    suggestion = str(error.value).partition("Otherwise")[0]
    return yaml.safe_load("\n".join(re.findall("`([^`]+)`", suggestion)))


def build_annotation(text, is_cancelled=False, field_name="summary", **value):
    result = {"type": "textarea", "from_name": field_name, "value": {"text": [text], **value}}
    return {"id": 9, "result": [result], "was_cancelled": is_cancelled, "ground_truth": False}


def build_task(name, *annotations, prefix="0a1b2c3d"):
    data = {"video": f"/data/upload/4/{prefix}-{name}", "caption": "a draft by a model"}
    return {"id": 1, "file_upload": f"{prefix}-{name}", "data": data, "annotations": annotations}


def test_label_studio_json_gives_the_submitted_texts():
    cancelled = build_annotation("skipped", is_cancelled=True)
    tasks = [build_task(name, build_annotation(text), cancelled) for name, text in CAPTIONS.items()]
    assert read_captions("export.json", tasks) == EXPECTED
    assert read_captions("export.json", files=()) == EXPECTED
    for task in tasks:
        task["data"] = {"$undefined$": task["data"]["video"]}
    assert read_captions("export.json", tasks) == EXPECTED


def test_label_studio_regions_and_several_text_fields():
    region = build_annotation("a cat sits", field_name="caption", start=1, end=2.5)
    tasks = [build_task("cat.mp4", region, build_annotation("blurred", field_name="remarks"))]
    assert read_captions("export.json", tasks) == {"cat.mp4@1-2.5": ["a cat sits"]}
    timeline = build_annotation("a cat sits", ranges=[{"start": 3, "end": 40}])
    with pytest.raises(CapmillError, match="in frames"):
        read_captions("export.json", [build_task("cat.mp4", timeline)])


@pytest.mark.parametrize("empty_name", [None, "", " "])
def test_label_studio_results_without_a_field_name(empty_name):
    cat = build_task("cat.mp4", build_annotation(CAPTIONS["cat.mp4"], field_name=empty_name))
    for name in (empty_name, "summary"):
        dog = build_task("dog.mp4", build_annotation(CAPTIONS["dog.mp4"], field_name=name))
        assert read_captions("export.json", [cat, dog]) == EXPECTED
    cow = build_task("cow.mp4", build_annotation("blurred", field_name="remarks"))
    with pytest.raises(CapmillError, match="no `from_name`"):
        read_captions("export.json", [cat, dog, cow])


def test_upload_prefixes_are_stripped_only_where_unambiguous():
    table = "video,caption\n/data/upload/1/0a1b2c3d-cat.mp4,a cat\n"
    assert [clip.path for clip in read_corpus("export.csv", table).clips] == ["cat.mp4"]
    corpus = read_corpus("export.csv", files=["0a1b2c3d-cat.mp4", "cat.mp4"])
    assert [clip.path for clip in corpus.clips] == ["0a1b2c3d-cat.mp4"]
    corpus = read_corpus("export.csv", table + "/data/upload/1/ffffffff-cat.mp4,another cat")
    assert "two-ids" in [problem.kind for problem in corpus.problems]
    assert read_corpus("a.csv", "video,caption\n20240101-cat.mp4,a cat").clips[0].path is None


def test_booleans_are_not_captions():
    with pytest.raises(CapmillError, match="'ground_truth' holds numbers, booleans"):
        read_captions("a.json", [{"video": "cat", "ground_truth": False}])


@pytest.mark.parametrize(
    ("name", "content", "location"),
    [
        ("a.csv", "video,caption\ncat,a cat\ncat,None\ncat,", "row 3"),
        ("a.json", {"cat": ["a cat", "None", None]}, "row 1"),
        ("a.json", {"videos": [], "sentences": [{"video_id": "cat", "caption": text} for text in ("a cat", "None")]}, "cat"),
    ],
)  # fmt: skip
def test_null_markers_are_reported(name, content, location):
    corpus = read_corpus(name, content, files=["cat.mp4"])
    (problem,) = corpus.problems
    assert (problem.kind, problem.videos) == ("null-caption", [f"'None' ({location})"])
    assert corpus.clips[0].captions == ["a cat"]


def test_media_path_and_prompt_columns():
    rows = [{"media_path": name, "caption": text} for name, text in CAPTIONS.items()]
    assert read_captions("a.json", rows) == EXPECTED
    rows = [
        {"video": n, "prompt": t, "negative_prompt": "low quality"} for n, t in CAPTIONS.items()
    ]
    assert read_captions("a.json", rows) == EXPECTED


def test_prompts_that_are_instructions_are_not_captions():
    rows = [{"video": name, "prompt": f"Describe {name} briefly"} for name in CAPTIONS]
    captioned = [row | {"caption": CAPTIONS[row["video"]]} for row in rows]
    assert read_captions("a.json", captioned) == EXPECTED
    answered = [row | {"answer": CAPTIONS[row["video"]]} for row in rows]
    assert read_captions("a.json", **get_suggested_settings("a.json", answered)) == EXPECTED
    with pytest.raises(CapmillError, match="no header with the column 'caption'"):
        read_captions("a.json", [row | {"prompt": "Describe it"} for row in rows])


@pytest.mark.parametrize("path", [".", "prompt.txt", "videos.txt", ("videos.txt", "prompt.txt")])
def test_parallel_lists(path):
    Path("videos.txt").write_text("\n".join(CAPTIONS) + "\n\n")
    Path("prompt.txt").write_text("\n".join(CAPTIONS.values()))
    assert read_captions(path) == EXPECTED
    assert len(list_annotation_files(Annotations(captions=path))) == 2
    Path("prompt.txt").write_text("a dog runs off")
    with pytest.raises(CapmillError, match=r"2 lines and prompt\.txt has 1"):
        read_captions(path)


def test_tvc():
    descriptions = [{"desc": "a cat", "desc_id": 1}, {"desc": "a pet", "desc_id": 2}]
    row = {"vid_name": "cat", "duration": 9, "ts": [1, 2.5], "clip_id": 70, "descs": descriptions}
    assert read_captions("a.jsonl", row) == {"cat@1-2.5": ["a cat", "a pet"]}


def test_dream_references_are_never_read_as_predictions():
    messages = [
        {"role": "user", "content": [{"reference": None, "text": "Describe it."}]},
        {"role": "assistant", "content": [{"reference": "a cat", "text": ""}]},
    ]
    row = {"messages": messages, "dataset": "DREAM/stock", "idx": 5, "vid": 5}
    assert read_captions("a.jsonl", row) == {"5": ["a cat"]}
    with pytest.raises(CapmillError):
        read_listings(PredictionAnnotations(captions="a.jsonl", columns={"caption": "messages"}))


def test_the_settings_suggested_for_didemo_work():
    rows = [{"video": "cat", "description": "a cat", "times": [[4, 4], [3, 4], [3, 4]]}]
    assert read_captions("a.json", **get_suggested_settings("a.json", rows)) == {
        "cat@15-25": ["a cat"]
    }


def test_the_settings_suggested_for_lsmdc_work():
    times = "00.01.05.200\t00.01.07.400\t00.01.04.700\t00.01.07.900"
    table = f"cat\t{times}\tA cat, old, fat, grey, slow, calm, deaf, sits.\ndog\t{times}\tIt runs."
    captions = read_captions("a.csv", **get_suggested_settings("a.csv", table))
    assert list(captions) == ["cat", "dog"] and captions["dog"] == ["It runs."]


def test_the_settings_suggested_for_sharegpt4video_work():
    entries = [
        {"idx": "1", "content": "the first frame is dark", "time_stamp": "0.0"},
        {"idx": "-1", "content": "a cat sits", "time_stamp": "-1"},
    ]
    row = {"video_id": "cat", "timestamp": ["00:03:10.000", "00:03:14.000"], "captions": entries}
    assert read_captions("a.jsonl", **get_suggested_settings("a.jsonl", row)) == {
        "cat": ["a cat sits"]
    }
