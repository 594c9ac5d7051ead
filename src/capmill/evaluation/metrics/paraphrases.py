"""The part of METEOR's paraphrase table that some captions can use.

The table has five million entries of three lines: a probability and two phrases. Java takes
longer to load them than to score a benchmark. But a match needs one of the two phrases to be in
the caption, so leaving the other entries out changes no score.
"""

import gzip
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_MAX_PHRASE_WORDS = 7
_BLOCK_BYTES = 1 << 20
_HASH_BITS = 22
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Block:
    text: bytes
    edges: np.ndarray  # (entries + 1,): the byte offset of each entry
    hashes: np.ndarray  # (entries, 2): of their phrases


def read_blocks(path: Path) -> Iterator[Block]:
    remainder = b""
    with gzip.open(path) as file:
        while chunk := file.read(_BLOCK_BYTES):
            starts = _find_line_starts(text := remainder + chunk)
            line_count = (len(starts) - 1) // 3 * 3
            first, end = (starts[i : line_count + i].reshape(-1, 3)[:, 1:] for i in (0, 1))
            yield Block(text, starts[: line_count + 1 : 3].copy(), _hash_lines(text, first, end))
            remainder = text[starts[line_count] :]


def filter_entries(table: Iterable[Block], captions: Iterable[bytes]) -> Iterator[bytes]:
    """The entries with a phrase in the normalised `captions`, in order, plus hash collisions."""
    phrases = {
        b" ".join(words[start : start + length])
        for words in map(bytes.split, captions)
        for length in range(1, _MAX_PHRASE_WORDS + 1)
        for start in range(len(words) - length + 1)
    }
    starts = _find_line_starts(text := b"\n".join([*phrases, b""]))
    is_needed = np.zeros(1 << _HASH_BITS, bool)
    is_needed[_hash_lines(text, starts[:-1], starts[1:])] = True
    for block in table:
        kept = np.flatnonzero(np.logical_or(*is_needed[block.hashes].T))
        spans = map(slice, block.edges[kept].tolist(), block.edges[kept + 1].tolist())
        yield b"".join(map(block.text.__getitem__, spans))


def _find_line_starts(text: bytes) -> np.ndarray:
    """The offset of each line, and the offset after the last line break."""
    return np.flatnonzero(np.frombuffer(b"\n" + text, np.uint8) == ord("\n"))


def _hash_lines(text: bytes, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Hash each line's length, and its first and last eight bytes."""
    windows = np.ndarray(len(text) + 1, ">u8", text + bytes(8), strides=1)
    lengths = ends - starts - 1
    shifts = (64 - 8 * lengths.clip(max=8)).astype(np.uint64)
    head, tail = (windows[i] >> shifts for i in (starts, np.maximum(ends - 9, starts)))
    mixed = (head * _HASH_MULTIPLIER + tail + lengths.astype(np.uint64)) * _HASH_MULTIPLIER
    return (mixed >> np.uint64(64 - _HASH_BITS)).astype(np.int32)
