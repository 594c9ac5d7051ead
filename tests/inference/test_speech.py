"""Transcripts of real readings, with Whisper's smallest checkpoint."""

import re
from pathlib import Path

import pytest
from ffmpeg import ffmpeg
from footage import MODEL

from capmill import Captioner
from capmill.cli.main import main
from capmill.collections.rows import Caption, CaptionOptions, JournalRecord, SpokenWord
from capmill.collections.transcripts import build_cues
from capmill.collections.videos import VideoFile
from capmill.inference import speech
from capmill.runtime.errors import CapmillError
from capmill.video.workers import WorkerPool

SPEECH = {"transcribe": True, "speech_model": "openai/whisper-tiny"}
NOISES = [
    "anullsrc=r=16000",
    "anoisesrc=a=0.3:c=pink:seed=1",
    "sine=440",
    "aevalsrc='0.2*exp(-3*mod(t,0.5))*(sin(1644*t*(1+mod(floor(2*t),4)/4))+sin(2071*t))'",
]


def count_word_errors(expected, actual):
    expected, actual = (re.findall(r"[a-z']+", text.lower()) for text in (expected, actual))
    row = list(range(len(actual) + 1))
    for index, word in enumerate(expected, 1):
        previous, row = row, [index]
        for column, other in enumerate(actual):
            row.append(
                min(previous[column] + (word != other), previous[column + 1] + 1, row[-1] + 1)
            )
    return row[-1]


@pytest.fixture(scope="module")
def recording(data, tmp_path_factory):
    """Windows of 10 s: the three readings, each after a noise, and then a melody. Also the texts."""
    path, readings = (
        tmp_path_factory.mktemp("speech") / "talk.mp4",
        sorted(data.glob("speech/*.wav")),
    )
    sources = [NOISES[0]]
    for reading, noise in zip(readings, NOISES[1:], strict=True):
        sources += [f"amovie={reading},adelay=500", noise]
    parts = "".join(
        f"{s},aresample=16000,aformat=cl=mono,apad,atrim=0:10[a{i}];" for i, s in enumerate(sources)
    )
    graph = parts + "".join(f"[a{i}]" for i in range(7)) + "concat=7:0:1;testsrc2=s=64x64:r=5:d=70"
    ffmpeg("-filter_complex", graph, "-pix_fmt", "yuv420p", path)
    return path, [
        text for reading in readings for text in ("", reading.with_suffix(".txt").read_text())
    ] + [""]


def test_each_sentence_is_in_its_clip_and_noise_gives_nothing(recording, here):
    path, texts = recording
    rows = Captioner.load(MODEL).caption(path, every=10, out="talk.vtt", **SPEECH)
    assert [bool(row.transcript) for row in rows] == list(map(bool, texts))
    errors = sum(
        count_word_errors(text, row.transcript) for text, row in zip(texts, rows, strict=True)
    )
    assert errors <= 0.25 * len(" ".join(texts).split())
    starts = re.findall(r"00:00:(\d)\d\.\d+ -->", Path("talk.transcript.vtt").read_text())
    assert set(starts) == {"1", "3", "5"}
    Path("talk.transcript.vtt").write_text("edited")
    assert Captioner.load(MODEL).caption(path, every=10, out="talk.vtt", **SPEECH) == rows
    Captioner.load(MODEL).caption(path, every=70, out="talk.vtt", overwrite=True, **SPEECH)
    assert Path("talk.transcript.vtt").read_text() == "edited"


def test_blocks_divide_no_sentence_and_are_reused_after_a_kill(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(speech, "BLOCK_SECONDS", 14)  # which ends within the first reading
    (path, texts), options = recording, CaptionOptions(language="EN", **SPEECH)
    with WorkerPool(1, 60) as workers:
        video, arguments = VideoFile.from_path(str(path)), (options, workers, tmp_path / "log")
        words = speech.Transcriber(*arguments).get_words(video, 0, 20)
        assert count_word_errors(texts[1], "".join(word.text for word in words)) <= 5
        monkeypatch.setattr(speech.Transcriber, "_transcribe_block", None)
        assert speech.Transcriber(*arguments).get_words(video, 0, 20) == words


def test_an_unknown_language_and_a_model_without_a_prompt_are_errors(recording, capsys):
    arguments = ["caption", str(MODEL), str(recording[0])]
    assert main([*arguments, "--transcribe", "--language", "english"]) == 1
    assert "language code" in capsys.readouterr().err
    assert main([*arguments, "--transcribe", "--speech-context"]) == 1
    assert "takes a prompt" in capsys.readouterr().err
    with pytest.raises(CapmillError, match="only with `transcribe`"):
        CaptionOptions(language="en")


def test_cues_end_at_sentences_and_pauses():
    values = [(0, 1, " One"), (1, 2, " two."), (2, 3, " Three"), (5, 6, " four")]
    records = [JournalRecord(Caption("v"), "", 0, 1, words=[SpokenWord(*word)]) for word in values]
    assert [(c.start, c.end, c.caption) for c in build_cues(records)] == [
        (0, 2, "One two."),
        (2, 3, "Three"),
        (5, 6, "four"),
    ]
