"""Datasets whose directory and file names define splits or identify videos."""

import pytest

from capmill.datasets.annotations import list_annotation_files
from capmill.datasets.listing import list_corpus
from capmill.datasets.matching import list_video_files
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

DIRECTORIES = {"train": "train", "Validation": "val", "test": "test"}


@pytest.fixture
def write_files(here):
    def write_files(files):
        for name, text in files.items():
            (here / name).parent.mkdir(parents=True, exist_ok=True)
            (here / name).write_text(text)

    return write_files


def load_corpus(videos, captions, **options):
    settings = Annotations(videos=videos, captions=captions, **options)
    return list_corpus(settings, list_video_files(settings.videos))


def get_clips_by_path(corpus):
    return {clip.path: (clip.split, clip.captions) for clip in corpus.clips}


@pytest.mark.parametrize("file_name", ["metadata.csv", "1.txt"])
@pytest.mark.parametrize("videos", ["data", [f"data/{name}" for name in DIRECTORIES]])
@pytest.mark.parametrize("is_listed_separately", [False, True])
def test_split_directories_may_repeat_file_names(
    write_files, file_name, videos, is_listed_separately
):
    for name in DIRECTORIES:
        text = f"file_name,text\n1.mp4,a {name}" if file_name == "metadata.csv" else f"a {name}"
        write_files({f"data/{name}/1.mp4": "", f"data/{name}/{file_name}": text})
    corpus = load_corpus(
        videos, [f"data/{name}" for name in DIRECTORIES] if is_listed_separately else "data"
    )
    assert get_clips_by_path(corpus) == {
        f"data/{n}/1.mp4": (split, [f"a {n}"]) for n, split in DIRECTORIES.items()
    }
    assert not corpus.problems


def test_video_directories_define_the_split_unless_it_is_seeded(write_files):
    write_files({f"dev/{name}/{name}1.mp4": "" for name in DIRECTORIES})
    write_files({"dev/a.csv": "video,caption\ntrain1,a\nValidation1,b\ntest1,c"})
    assert [clip.split for clip in load_corpus("dev", "dev/a.csv").clips] == [
        "val",
        "test",
        "train",
    ]
    assert load_corpus("dev", "dev/a.csv", split="seeded").seeded
    assert load_corpus("dev/train", "dev/a.csv").seeded


def test_one_video_in_two_split_directories_tables_is_a_leak(write_files):
    write_files(
        {"clips/1.mp4": ""} | {f"{name}/a.csv": "video,caption\n1,a dog" for name in DIRECTORIES}
    )
    assert "leak" in [
        p.kind for p in load_corpus("clips", [f"{n}/a.csv" for n in DIRECTORIES]).problems
    ]


@pytest.mark.parametrize("directory", ["clips", "texts"])
def test_text_sidecars(write_files, directory):
    write_files({f"clips/{name}.mp4": "" for name in ("a", "test", "deep/c")})
    texts = {
        "a.txt": "A dog runs.\n\nA puppy plays.\n",
        "test.mp4.txt": "A dog runs across\nthe lawn. It barks.",
        "deep/c.txt": "one\ntwo",
        "gone.txt": "A cow.",
        "README.txt": "Our clips.",
    }
    write_files({f"{directory}/{name}": text for name, text in texts.items()})
    write_files({f"{directory}/a.json": '{"width": 9}'})
    assert get_clips_by_path(load_corpus("clips", directory)) == {
        "clips/a.mp4": (None, ["A dog runs.", "A puppy plays."]),
        "clips/test.mp4": (None, ["A dog runs across the lawn. It barks."]),
        "clips/deep/c.mp4": (None, ["one", "two"]),
        None: (None, ["A cow."]),
    }
    assert get_clips_by_path(load_corpus("clips", directory, caption_separator=""))[
        "clips/deep/c.mp4"
    ][1] == ["one two"]
    assert len(list_annotation_files(Annotations(videos="clips", captions=directory))) == 5


def test_subtitles_need_one_language_and_a_table_takes_precedence(write_files):
    cue = "1\n00:00:00,000 --> 00:00:01,000\n"
    write_files(
        {"clips/a.mp4": "", "clips/a.en.srt": f"{cue}a dog", "clips/a.de.srt": f"{cue}ein Hund"}
    )
    with pytest.raises(CapmillError, match="several languages"):
        load_corpus("clips", "clips")
    assert get_clips_by_path(load_corpus("clips", "clips", language="en")) == {
        "clips/a.mp4": (None, ["a dog"])
    }
    write_files({"clips/mine.txt": "video,caption\na,a cat"})
    corpus = load_corpus("clips", "clips")
    assert get_clips_by_path(corpus) == {"clips/a.mp4": (None, ["a cat"])}
    assert "a.en.srt" in corpus.problems[0].message
