"""Transcribing a recording that is half speech, against transformers' pipeline.

Both sides use whisper-base in float32, with greedy decoding, a detected language and word times.
"""

import os
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.workloads import Side
from capmill.collections.rows import CaptionOptions
from capmill.collections.videos import VideoFile
from capmill.inference.speech import Transcriber
from capmill.runtime.errors import CapmillError
from capmill.settings.machine import count_usable_cores
from capmill.video.sound import RATE, read_sound_block
from capmill.video.workers import WorkerPool

MODEL, SECONDS = "openai/whisper-base", 106


def write_recording(path: Path) -> None:
    """The three readings in turn, each followed by quiet noise of its own length."""
    if not (data := os.environ.get("CAPMILL_TEST_DATA")):
        raise CapmillError("This benchmark needs speech/*.wav in CAPMILL_TEST_DATA.")
    rng, parts = np.random.default_rng(0), []
    for reading in sorted(Path(data).glob("speech/*.wav")):
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-i",
            reading,
            "-f",
            "s16le",
            "-ar",
            str(RATE),
            "-ac",
            "1",
            "-",
        ]
        samples = np.frombuffer(subprocess.check_output(command), np.int16)
        parts += [samples, rng.normal(0, 30, len(samples)).astype(np.int16)]
    inputs = f"-f lavfi -i color=s=64x64:r=1:d={SECONDS} -f s16le -ar {RATE} -i -".split()
    content = np.resize(np.concatenate(parts), SECONDS * RATE).tobytes()
    subprocess.run(["ffmpeg", "-v", "error", *inputs, path], input=content, check=True)


def build_transcription_side(ours: bool, scratch: Path) -> Side:
    if not (path := scratch / "speech.mp4").exists():
        write_recording(path)
    if ours:
        options = CaptionOptions(transcribe=True, speech_model=MODEL)
        transcriber = Transcriber(options, WorkerPool(count_usable_cores(), 600))
    else:
        from transformers import pipeline

        recognise = pipeline("automatic-speech-recognition", MODEL, device="cpu", dtype="float32")

    def transcribe_recording() -> int:
        if ours:  # another name each time, so that nothing is reused
            words = transcriber.get_words(
                VideoFile.from_path(str(path), os.urandom(8).hex()), 0, SECONDS
            )
        else:
            audio = read_sound_block(str(path), 0, SECONDS)[0].astype(np.float32) / 32768
            words = recognise(audio, return_timestamps="word", generate_kwargs={"num_beams": 1})[
                "chunks"
            ]
        assert len(words) > SECONDS / 2
        return SECONDS

    return Side(transcribe_recording)
