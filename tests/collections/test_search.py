import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from archives import read_table
from ffmpeg import ffmpeg
from footage import CLIPS

from capmill import Collection
from capmill.cli.main import main
from capmill.collections.index_file import encode_embedding, get_index_path, write_index
from capmill.collections.rows import Caption, CaptionOptions, JournalRecord
from capmill.collections.search import ClipSearcher
from capmill.inference import embedding
from capmill.runtime.errors import CapmillError

TEXTS = {
    "man.mp4": ("A man is running.", None),
    "b.mp4": ("A woman runs to the Café.", None),
    "news/c.mp4": ("A festival is happening.", "The mayor opens the new bridge, at last."),
    "d.mp4": ("A bridge, and a new mayor.", None),
    "e.mp4": ("一只黑猫在睡觉", None),
}


@pytest.fixture
def find_videos(here):
    rows = [
        Caption(name, text, start=0, end=1, transcript=speech)
        for name, (text, speech) in TEXTS.items()
    ]
    vectors = map(encode_embedding, np.eye(5) + 0.1)
    records = [
        JournalRecord(row, "", 0, 1, embedding=v) for row, v in zip(rows, vectors, strict=True)
    ]
    write_index(get_index_path("archive"), records, CaptionOptions())

    def search(query, picture=None):
        load_embedder = picture and (lambda: lambda text: np.array(picture, np.float32))
        return [
            result.row.video
            for result in ClipSearcher("archive", load_embedder).search_clips(query, 9)
        ]

    return search


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("MAN", ["man.mp4"]),
        ("cafe", ["b.mp4"]),
        ("woman running", ["b.mp4", "man.mp4"]),
        ('"new bridge"', ["news/c.mp4"]),
        ("“New bridges”", []),
        ('festival "new mayor"', ["d.mp4"]),
        ("黑猫", ["e.mp4"]),
        ("\") OR * NEAR( -- '", []),
    ],
)
def test_text_queries(find_videos, query, expected):
    assert find_videos(query) == expected


def test_the_picture_ranks_all_clips_and_a_phrase_still_filters(find_videos):
    picture = [0.01, 0.02, 0.03, 0.04, 0.05]
    assert find_videos("animal", picture) == [*TEXTS][::-1]
    assert find_videos("woman", [0.01] * 5)[0] == "b.mp4"
    assert find_videos("mayor", picture)[:2] == ["news/c.mp4", "e.mp4"]  # spoken, and not guessed
    assert find_videos('"is running"', picture) == ["man.mp4"]


def test_corrections_are_searched_at_once(find_videos):
    Path("corrections").mkdir()
    Path("corrections/archive.csv").write_text(
        "video,caption,status\nman.mp4,A horse,\nb.mp4,,rejected\n"
    )
    assert find_videos("horses") == ["man.mp4"] and find_videos("running") == []


def test_bad_requests_name_their_cause(find_videos):
    with pytest.raises(CapmillError, match="limit of 500"):
        find_videos("a" * 501)
    with pytest.raises(CapmillError, match=r"snakemake .*results/other_captions"):
        Collection("other")


def test_siglip_finds_what_no_caption_says_and_embeds_each_clip_once(build, monkeypatch, capsys):
    embedded, encode = [], embedding.encode_embedding
    monkeypatch.setattr(embedding, "encode_embedding", lambda v: embedded.append(1) or encode(v))
    shutil.copy(CLIPS[0], "videos")
    build()
    assert build(index=True) == [] and len(embedded) == 1
    ffmpeg("-f", "lavfi", "-i", "mandelbrot=s=224x224:r=5", "-t", 2, "videos/z.mp4")
    assert build(index=True) == ["z.mp4"] and len(embedded) == 2
    capsys.readouterr()
    assert main(["search", "archive", "a", "fractal", "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert first["video"] == "z.mp4" and first["score"] > second["score"]
    assert first["caption"] == read_table()[1]["caption"]
