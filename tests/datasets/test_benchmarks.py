import csv
import json

import pytest

from capmill.datasets.listing import list_corpus
from capmill.settings.dataset import Annotations

SPLITS = ("train", "val", "test")


def load_corpus(*paths, files=(), **settings):
    return list_corpus(Annotations(captions=tuple(map(str, paths)), **settings), files)


def get_split_ids(corpus):
    return [{clip.id for clip in corpus.get_split(split)} for split in SPLITS]


def get_problem_kinds(corpus):
    return {(problem.kind, problem.severity) for problem in corpus.problems}


@pytest.mark.parametrize(
    ("sample", "counts"),
    [
        ("msrvtt", [6513, 497, 2990]),
        ("msrvtt-mini/captions.json", [600, 100, 150]),
        ("msvd", [1200, 100, 670]),
        ("layouts/msrvtt_nested_val.json", [0, 497, 0]),
        ("layouts/msvd_coco_test.json", [0, 0, 670]),
        ("layouts/msvd_corpus_test.csv", [0, 0, 670]),
    ],
)
def test_sample_split_counts(data, sample, counts):
    assert [len(clips) for clips in get_split_ids(load_corpus(data / sample))] == counts


def test_every_copy_of_msrvtt_gives_the_same_splits(data, tmp_path):
    official = load_corpus(data / "msrvtt")
    sentences = [(clip.id, text) for clip in official.clips for text in clip.captions]
    combined, coco = tmp_path / "MSRVTT_data.json", tmp_path / "MSR_VTT.json"
    videos = [{"video_id": clip.id, "split": "train"} for clip in official.clips]
    combined.write_text(
        json.dumps(
            {"videos": videos, "sentences": [{"video_id": v, "caption": c} for v, c in sentences]}
        )
    )
    coco.write_text(
        json.dumps({"annotations": [{"image_id": v, "caption": c, "id": 1} for v, c in sentences]})
    )
    beside_retrieval = load_corpus(combined, data / "msrvtt/retrieval")
    for copy in (load_corpus(coco), beside_retrieval):
        assert get_split_ids(copy) == get_split_ids(official) and copy.benchmark == "msrvtt"
        assert copy.count_splits() == official.count_splits()
    assert ("retrieval-split", "warning") in get_problem_kinds(beside_retrieval)
    assert ("retrieval-split", "error") in get_problem_kinds(load_corpus(data / "msrvtt/retrieval"))
    assert (
        get_split_ids(load_corpus(data / "layouts/msrvtt_nested_val.json"))[1]
        == get_split_ids(official)[1]
    )


def test_every_copy_of_msvd_gives_the_published_lists(data, tmp_path):
    published = [set((data / f"msvd/{split}_list.txt").read_text().split()) for split in SPLITS]
    renamed = load_corpus(data / "msvd")
    rows = [(clip.id, text) for clip in renamed.clips for text in clip.captions]
    (tmp_path / "AllVideoDescriptions.txt").write_text(
        "# About, this\n# file\n\n" + "\n".join(map(" ".join, rows))
    )
    with open(tmp_path / "corpus.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["VideoID", "Start", "End", "WorkerID", "Language", "Description"])
        table.writerows(
            [*clip.rsplit("_", 2), 1, "English", text]
            for clip, text in [*rows, ("gone_1_2", "a dog")]
        )
        table.writerow([*rows[0][0].rsplit("_", 2), 1, "German", "ein\nHund"])
    numbers = {clip.id: f"video{int(clip.alias[3:]) - 1}" for clip in renamed.clips}
    (tmp_path / "from0.txt").write_text(
        "\n".join(f"{numbers[clip]}\t{text}" for clip, text in rows)
    )
    for copy in (renamed, *map(load_corpus, tmp_path.iterdir())):
        assert get_split_ids(copy) == published and copy.benchmark == "msvd"
        assert sum(split["captions"] for split in copy.count_splits().values()) == 80_827
    for sample in ("msvd_coco_test.json", "msvd_corpus_test.csv"):
        assert get_split_ids(load_corpus(data / "layouts" / sample))[2] == published[2]


def test_a_renamed_copy_matches_files_by_either_name(data):
    corpus = load_corpus(data / "msvd", files=[("vid1.avi", "x"), ("-7KMZQEsJW4_205_208.avi", "y")])
    assert [(clip.id, clip.path) for clip in corpus.clips[:2]] == [
        ("-4wsuPCjDBc_5_15", "x"),
        ("-7KMZQEsJW4_205_208", "y"),
    ]


def test_an_incomplete_benchmark_gets_a_warning(data):
    subset = load_corpus(data / "msrvtt/train_val_videodatainfo.json")
    assert subset.benchmark is None and get_problem_kinds(subset) == {("wrong-size", "warning")}
    assert not get_problem_kinds(load_corpus(data / "msrvtt-mini/captions.json"))
