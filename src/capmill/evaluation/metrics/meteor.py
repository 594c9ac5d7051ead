"""METEOR 1.5. The official Java program aligns each caption and counts its matches.

The counts add up over clips, so `compute_meteor` can score any resample without Java.
"""

import gzip
import re
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, takewhile
from typing import Self

import numpy as np

from capmill.evaluation.metrics.java import get_jar_directory, run_java
from capmill.evaluation.metrics.paraphrases import filter_entries, read_blocks
from capmill.evaluation.metrics.tokenizer import Tokens, encode_unsupported_words
from capmill.runtime.errors import CapmillError

# METEOR's parameters for English, and its weights for exact, stem, synonym and paraphrase matches.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
_STATISTIC_COUNT = 23
_JAVA_OPTIONS = "-Xms256m -Xmx2G -XX:+UseSerialGC -cp meteor-1.5.jar"
_PLAIN_TEXT = re.compile("[a-z0-9 ]*")


class MeteorAligner:
    """Loads the paraphrase table in a background thread, because that takes seconds."""

    def __init__(self) -> None:
        self._is_open = True
        blocks = read_blocks(get_jar_directory("meteor") / "data/paraphrase-en.gz")
        reader = ThreadPoolExecutor(1)
        self._table = reader.submit(lambda: list(takewhile(lambda _: self._is_open, blocks)))
        reader.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_open = False

    def count_matches(
        self, captions: Sequence[Tokens], references: Sequence[Sequence[Tokens]]
    ) -> np.ndarray:
        """(clips, 23). A reference that repeats cannot align better, so it is sent once."""
        texts = _normalise_captions({*captions, *chain.from_iterable(references)})
        requests = [
            " ||| ".join(["SCORE", *map(texts.__getitem__, (*dict.fromkeys(group), caption))])
            for caption, group in zip(captions, references, strict=True)
        ]
        candidates = {texts[caption].lower().encode() for caption in captions}
        with tempfile.TemporaryFile() as table:  # unlinked, so a killed process leaks no file
            with gzip.open(table, "wb", compresslevel=0) as compressed:
                compressed.writelines(filter_entries(self._table.result(), candidates))
            table.seek(0)
            program = f"Meteor - - -stdio -l en -lower -a /dev/fd/{table.fileno()}"
            output = _run_meteor(program, requests, [table.fileno()])
        counts = np.array([line.split() for line in output], float).reshape(-1, _STATISTIC_COUNT)
        # A caption that matches in full and in one piece has no fragmentation.
        is_exact = (counts[:, 21:23] == counts[:, 0:2]).all(1) & (counts[:, 20] == 1)
        counts[is_exact, 20] = 0
        return counts


def _normalise_captions(captions: Iterable[Tokens]) -> dict[Tokens, str]:
    """Apply METEOR's normaliser, which is slow, to the captions that contain punctuation."""
    joined = ((tokens, " ".join(tokens).replace("|||", "")) for tokens in captions)
    texts = {tokens: encode_unsupported_words(text) for tokens, text in joined}
    if punctuated := {key: text for key, text in texts.items() if not _PLAIN_TEXT.fullmatch(text)}:
        lines = _run_meteor("edu.cmu.meteor.util.Normalizer en true", list(punctuated.values()))
        texts.update(zip(punctuated, lines, strict=True))
    return texts


def _run_meteor(program: str, lines: Sequence[str], descriptors: Sequence[int] = ()) -> list[str]:
    """Run a main class of METEOR that writes one output line for each input line."""
    stdin = "".join(f"{line}\n" for line in lines).encode()
    process = run_java("meteor", f"{_JAVA_OPTIONS} {program}", stdin, descriptors)
    output_lines = process.stdout.decode().split("\n")[:-1]
    if process.returncode or len(output_lines) != len(lines):
        reason = process.stderr.decode(errors="replace")[-500:] or "it was killed"
        raise CapmillError(f"METEOR stopped; it may need 2 GB of memory: {reason}")
    return output_lines


def compute_meteor(counts: np.ndarray) -> np.ndarray:
    """From counts (..., 23) that are summed over clips.

    They are: the caption's and the reference's length and function words; for each kind of
    match, the content and then the function words matched in each; chunks; all words matched.
    """
    lengths, function_words = counts[..., 0:2], counts[..., 2:4]
    matches = counts[..., 4:20].reshape(*counts.shape[:-1], 4, 2, 2)
    matched = np.einsum("...kws,k,w->...s", matches, _WEIGHTS, [_DELTA, 1 - _DELTA])
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = matched / (_DELTA * (lengths - function_words) + (1 - _DELTA) * function_words)
        mean = 1 / ((1 - _ALPHA) / ratios[..., 0] + _ALPHA / ratios[..., 1])
        fragmentation = counts[..., 20] / counts[..., 21:23].mean(-1)
    return np.nan_to_num(mean * (1 - _GAMMA * fragmentation**_BETA))
