import json
from pathlib import Path

from archives import read_table
from ffmpeg import ffmpeg

from benchmarks.mock_server import MockServer, build_reply
from capmill import Collection

SPEECH = {"transcribe": True, "speech_model": "openai/whisper-tiny"}


def write_talk(data):
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "testsrc2=s=64x64:r=5:d=4",
        "-i",
        data / "speech/reading2.wav",
        "videos/deep/talk.mp4",
    )


def test_transcribing_a_finished_collection_recaptions_nothing(build, data):
    write_talk(data)
    build()
    assert build(**SPEECH) == []
    assert "young man" in read_table()[0]["transcript"]
    assert "young man" in Path("results/archive/transcripts/deep/talk.srt").read_text()
    assert [r.row.video for r in Collection("archive").search('"young man"')] == ["deep/talk.mp4"]
    assert build() == [] and "young man" not in Path("results/archive_captions.jsonl").read_text()


def test_a_served_model_gets_the_transcript_as_context(build, data):
    write_talk(data)
    prompts = []

    def respond(body):
        prompts.append(json.loads(body)["messages"][0]["content"][-1]["text"])
        return build_reply("A man talks.")

    with MockServer(respond) as server:
        served = {"model": "openai/m", "base_url": server.base_url, "prompt": "Describe."} | SPEECH
        build(**served)
        build(**served, speech_context=True)
    transcript = read_table()[0]["transcript"]
    assert prompts == ["Describe.", f'The speech in this video: "{transcript}"\nDescribe.']
