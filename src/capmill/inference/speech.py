"""Transcribing a recording with Whisper, behind the Silero voice activity detector (VAD)."""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from capmill.collections.rows import CaptionOptions, SpokenWord
from capmill.collections.videos import VideoFile
from capmill.features.spec import Weights
from capmill.features.weights import locate_weights
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.runtime.progress import log
from capmill.storage.append_log import AppendLog
from capmill.storage.files import compute_digest, compute_stat_digest, write_atomically
from capmill.storage.locks import hold_lock
from capmill.video.sound import RATE, read_sound_block
from capmill.video.workers import WorkerPool

BLOCK_SECONDS = 300  # of sound in memory at a time; also the most that a kill loses
_MAX_NO_SPEECH_PROBABILITY = 0.6
_MAX_COMPRESSION_RATIO = 4.0  # of the text of a window; a decoder that loops exceeds it
_VAD_OPTIONS = {
    "min_speech_duration_ms": 250,
    "max_speech_duration_s": 28,
    "min_silence_duration_ms": 500,
    "speech_pad_ms": 200,
}


def get_speech_weights(options: CaptionOptions) -> Weights:
    name = options.get_speech_model()
    path = os.path.expanduser(name)
    return Weights(path=path) if os.path.isdir(path) else Weights(hub=name)


def convert_checkpoint(checkpoint: Path) -> Path:
    """Return a cached copy of a transformers checkpoint in CTranslate2's format."""
    from huggingface_hub import constants

    key = compute_stat_digest(sorted(checkpoint.resolve().glob("*.safetensors")))
    directory = Path(constants.HF_ASSETS_CACHE, "capmill/whisper", key)
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(directory.with_suffix(".lock")):
            if not directory.exists():  # another job may have converted it meanwhile
                _write_converted_model(checkpoint, directory)
    return directory


def _write_converted_model(checkpoint: Path, directory: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    names = ["tokenizer.json", "preprocessor_config.json"]
    config = checkpoint / "config.json"
    if not (config.exists() and b'"whisper"' in config.read_bytes()):
        raise CapmillError(f"The speech model at {checkpoint} is not a Whisper checkpoint.")
    log.info("Converting the speech model for CTranslate2. This happens once.")
    with write_atomically(directory) as partial:
        TransformersConverter(str(checkpoint), copy_files=names).convert(str(partial))


@dataclass(frozen=True)
class _Block:
    words: list[SpokenWord]
    end: float | None  # where the next block starts; None after the last


class Transcriber:
    """The model loads when the first speech is detected."""

    def __init__(
        self, options: CaptionOptions, workers: WorkerPool, log_path: Path | None = None
    ) -> None:
        from faster_whisper.tokenizer import _LANGUAGE_CODES

        self.options, self.workers, self.log = options, workers, AppendLog(log_path)
        self.language = options.language and options.language.lower()
        if self.language and self.language not in _LANGUAGE_CODES:
            raise make_unknown_name_error("language code", self.language, _LANGUAGE_CODES)
        self._checkpoint = locate_weights(get_speech_weights(options))
        self._lock = threading.Lock()
        self._recording: tuple[VideoFile, Iterator[_Block]] | None = None
        self._pending, self._start = _Block([], 0.0), 0.0

    @cached_property
    def _model(self) -> Any:
        from faster_whisper import WhisperModel

        assert self._checkpoint
        directory = str(convert_checkpoint(self._checkpoint))
        return WhisperModel(
            directory, "cpu", compute_type="float32", cpu_threads=self.workers.count
        )

    def get_words(self, video: VideoFile, start: float, end: float) -> list[SpokenWord]:
        """The words whose middle is in the span. Consecutive spans transcribe a recording once."""
        with self._lock:
            if not self._recording or self._recording[0] != video or start < self._start:
                self._recording, self._pending = (video, self._read_blocks(video)), _Block([], 0.0)
            recording, self._recording, self._start = self._recording, None, start
            words = [word for word in self._pending.words if word.middle >= start]
            block_end = self._pending.end
            while block_end is not None and block_end < end:
                block = next(recording[1])  # after an error, the next call starts afresh
                words += [word for word in block.words if word.middle >= start]
                block_end = block.end
            self._recording, self._pending = recording, _Block(words, block_end)
            return [word for word in words if word.middle < end]

    def _read_blocks(self, video: VideoFile) -> Iterator[_Block]:
        start: float | None = 0.0
        while start is not None:
            key = compute_digest([self.options.get_speech_key(), video.name, video.version, start])
            if key in self.log.stored_values:
                words, end = self.log.stored_values[key]
                block = _Block([SpokenWord(*word) for word in words], end)
            else:
                block = self._transcribe_block(video.path, start)
                if block.words or block.end:
                    self.log.append(key, [block.words, block.end])
            yield block
            start = block.end

    def _transcribe_block(self, path: str, start: float) -> _Block:
        from faster_whisper.vad import VadOptions, get_speech_timestamps

        samples, start, end = self.workers.call_with_retry(
            read_sound_block, path, start, BLOCK_SECONDS
        )
        audio = samples.astype(np.float32) / 32768
        regions = get_speech_timestamps(audio, VadOptions(**_VAD_OPTIONS)) if len(audio) else []
        if end and regions and regions[-1]["end"] >= len(audio) and regions[-1]["start"]:
            end = start + regions.pop()["start"] / RATE  # so that no word is divided
        words = self._transcribe_regions(audio, regions) if regions else []
        return _Block(
            [SpokenWord(round(start + w.start, 2), round(start + w.end, 2), w.word) for w in words],
            end,
        )

    def _transcribe_regions(self, audio: np.ndarray, regions: list[dict[str, int]]) -> list[Any]:
        """Whisper costs the same for any window of up to 30 s, so the regions are concatenated."""
        import ctranslate2
        from faster_whisper.transcribe import restore_speech_timestamps

        ctranslate2.set_random_seed(0)  # a window that loops is decoded again, with sampling
        segments, _ = self._model.transcribe(
            np.concatenate([audio[region["start"] : region["end"]] for region in regions]),
            # `multilingual` detects each window's language without a pass of its own.
            language=self.language or "en",
            multilingual=not self.language and self._model.model.is_multilingual,
            beam_size=1,
            # The library's defaults decode real repetition 25 more times, and make it worse.
            best_of=1,
            temperature=(0.0, 0.3, 0.6),
            compression_ratio_threshold=_MAX_COMPRESSION_RATIO,
            log_prob_threshold=None,
            no_speech_threshold=_MAX_NO_SPEECH_PROBABILITY,
            condition_on_previous_text=False,
            word_timestamps=True,
        )
        return [
            word
            for segment in restore_speech_timestamps(segments, regions, RATE)
            if segment.compression_ratio <= _MAX_COMPRESSION_RATIO
            for word in segment.words or ()
        ]
