import random

import pytest

from capmill.datasets.listing import list_corpus
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

SRT_CUE = "1\n00:00:01,000 --> 00:00:03,000\n"
VTT_CUE = "WEBVTT\n\n00:01.000 --> 00:03.000\n"


def read_captions(directory, files, **settings):
    for name, content in files.items():
        (directory / name).write_text(content)
    corpus = list_corpus(Annotations(captions=str(directory), **settings), [])
    assert not corpus.problems
    return {clip.id: clip.captions for clip in corpus.clips}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.vtt", VTT_CUE + "a dog\n \nruns", "a dog runs"),
        ("a.vtt", VTT_CUE + "<ruby>犬<rt>いぬ</rt></ruby>と<ruby>猫<rt>ねこ</ruby>", "犬と猫"),
        ("a.vtt", VTT_CUE + "&lt;b&gt; &amp;amp; {y:i}", "<b> &amp; {y:i}"),
        ("a.vtt", VTT_CUE + "a dog\n\n00:04.000 --> 00:05.000\n\n", "a dog"),
        ("a.vtt", VTT_CUE + "a dog\n \n2\n00:04.000 --> 00:05.000\n\n", "a dog"),
        ("a.srt", SRT_CUE + "<s>a</s> {y:i}dog\\N{\\i1}runs", "a dog runs"),
        ("a.srt", SRT_CUE + "1 < 2 &amp; {sings} 3 > 2", "1 < 2 & {sings} 3 > 2"),
        ("a.srt", SRT_CUE + "open\n10:00 - 11:00", "open 10:00 - 11:00"),
        ("a.srt", SRT_CUE + "a dog\n\n2\n00:00:04,000 --> 00:00:05,000\n\n", "a dog"),
    ],
)
def test_cue_text(tmp_path, name, content, expected):
    assert read_captions(tmp_path, {name: content}) == {"a@1-3": [expected]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.srt", SRT_CUE + "a dog\n\n2\n00:00:04,000 -> 00:00:05,000\na cat", "line 6"),
        ("a.vtt", VTT_CUE + "a dog\n\n00:04.000 \u2013> 00:05.000\na cat", "line 6"),
        ("a.vtt", VTT_CUE + "a dog\n\nruns", "line 6"),
        ("a.vtt", "a dog runs", "WEBVTT on line 1"),
    ],
)
def test_text_outside_a_valid_cue_raises(tmp_path, name, content, message):
    with pytest.raises(CapmillError, match=message):
        read_captions(tmp_path, {name: content})


@pytest.mark.parametrize("seed", range(5))
def test_rolling_subtitles_give_each_line_once(tmp_path, seed):
    lines = random.Random(seed).choices(["stir it", "add salt", "wait"], k=8)
    content, previous = "WEBVTT\nKind: captions\n\n", " "
    for second, line in enumerate(lines):
        content += f"00:0{second}.000 --> 00:0{second}.990\n{previous}\n<c>{line}</c>\n\n"
        content += f"00:0{second}.990 --> 00:0{second + 1}.000\n{line}\n \n\n"
        previous = line
    expected = {f"a@{second}-{second}.99": [line] for second, line in enumerate(lines)}
    assert read_captions(tmp_path, {"a.vtt": content}) == expected


def test_ordinary_subtitles_keep_a_repeated_line(tmp_path):
    content = VTT_CUE + "run\n\n00:03.000 --> 00:04.000\nrun\nfaster"
    assert read_captions(tmp_path, {"a.vtt": content})["a@3-4"] == ["run faster"]


def test_a_tagged_file_replaces_an_untagged_one(tmp_path):
    files = {"a.srt": SRT_CUE + "ein Hund", "a.en.srt": SRT_CUE + "a dog"}
    with pytest.raises(CapmillError, match="language: en"):
        read_captions(tmp_path, files)
    files |= {"b.en-US.srt": SRT_CUE + "a cat", "b.enm.srt": SRT_CUE + "catte"}
    files |= {"c.srt": SRT_CUE + "a cow"}
    expected = {"a@1-3": ["a dog"], "b@1-3": ["a cat"], "c@1-3": ["a cow"]}
    assert read_captions(tmp_path, files, language="en") == expected
