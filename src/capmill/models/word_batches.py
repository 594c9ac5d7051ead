"""Batches for the word-level models. Each is a function of (seed, epoch, step)."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from capmill.features.bank import select_segment_points
from capmill.models.base import TrainingTask
from capmill.models.inputs import VideoBatch
from capmill.runtime.device import get_device_cache_bytes
from capmill.runtime.errors import CapmillError
from capmill.runtime.tensors import map_tensors, round_up_to_bucket, to_device
from capmill.text.vocabulary import END, PAD, START, Vocabulary
from capmill.text.words import STOP_WORDS, split_words

_MAX_NEGATIVES = 256  # per video, sampled uniformly from the candidates
_BLOCK_SIZE = 128  # videos per overlap computation, which keeps memory linear


@dataclass(frozen=True)
class Batch:
    videos: VideoBatch
    tokens: Tensor  # (captions, positions): START, the words, END, then PAD. Longest first
    layout: Any = None  # precomputed indices, from the model's `layout`
    negatives: VideoBatch | None = None  # one unrelated video per caption, if required
    smoothing: float = 0.0


@dataclass(frozen=True)
class BatchSpec:
    """What a model requires of its batches."""

    vocabulary: Vocabulary
    labels: np.ndarray  # the category label of each training video
    segments: int
    jitter: bool
    has_negatives: bool
    build_layout: Callable[[Tensor, bool], Any]


def build_token_matrix(captions: Sequence[Sequence[int]]) -> np.ndarray:
    grid = np.full((len(captions), max(map(len, captions)) + 2), PAD, np.int32)
    for row, caption in zip(grid, captions, strict=True):
        row[: len(caption) + 2] = [START, *caption, END]
    return grid


class WordBatches:
    """An epoch contains each (video, caption) pair once.

    For a GPU, a thread prefetches the next batch, pads its shapes to bucket sizes and pins its
    memory for an asynchronous copy.
    """

    def __init__(self, spec: BatchSpec, task: TrainingTask) -> None:
        self.spec, self.task = spec, task
        encode, captions = spec.vocabulary.encode, task.captions
        self.tokens = build_token_matrix(
            [encode(caption) for video in captions for caption in video]
        )
        self.videos = np.repeat(np.arange(len(captions)), [len(video) for video in captions])
        self.negatives = NegativeSampler(captions, task.seed) if spec.has_negatives else None
        self.examples = len(self.tokens)
        self.steps = math.ceil(self.examples / task.training.batch_size)
        self.lengths = (self.tokens != PAD).sum(1) - 1  # the tokens to predict
        self.bucketed = task.device.type != "cpu"
        self._executor = ThreadPoolExecutor(1) if self.bucketed else None
        self._prefetched: dict[tuple[int, int], Future[Batch]] = {}
        self._orders: dict[int, list[np.ndarray]] = {}
        self.resident: dict[str, Tensor] = {}  # streams cached in device memory
        free_bytes = get_device_cache_bytes(task.device)
        for name, rows in task.features.streams.items():
            if rows.values.nbytes <= free_bytes:
                self.resident[name] = torch.tensor(rows.values, device=task.device)
                free_bytes -= rows.values.nbytes

    def get_epoch_order(self, epoch: int) -> list[np.ndarray]:
        """Return the pair indices of each step. Batch sizes differ by at most one."""
        if epoch not in self._orders:
            shuffled = np.random.default_rng([self.task.seed, epoch]).permutation(self.examples)
            self._orders = {epoch: np.array_split(shuffled, self.steps)}
        return self._orders[epoch]

    def batch(self, epoch: int, step: int) -> Batch:
        if self._executor is None:
            return self._move_to_device(self._build_batch(epoch, step))
        submit, build = self._executor.submit, self._build_batch
        future = self._prefetched.get((epoch, step)) or submit(build, epoch, step)
        next_step = divmod(epoch * self.steps + step + 1, self.steps)
        self._prefetched = {next_step: submit(build, *next_step)}
        return self._move_to_device(future.result())

    def _build_batch(self, epoch: int, step: int) -> Batch:
        """Build a batch on the CPU, with row indices in place of each `resident` stream."""
        pairs = self.get_epoch_order(epoch)[step]
        rng = np.random.default_rng([self.task.seed, epoch, step, 1])
        pairs = pairs[np.argsort(-self.lengths[pairs], kind="stable")]
        videos, length, negatives = self.videos[pairs], int(self.lengths[pairs[0]]), None
        tokens = self.tokens[pairs, : (round_up_to_bucket(length) if self.bucketed else length) + 1]
        grid = torch.from_numpy(tokens).long()
        if self.negatives is not None:
            negatives = self._select_features(self.negatives.sample_negatives(videos, rng), rng)
        layout = self.spec.build_layout(grid, self.bucketed)
        smoothing = self.task.training.label_smoothing
        batch = Batch(self._select_features(videos, rng), grid, layout, negatives, smoothing)
        return map_tensors(Tensor.pin_memory, batch) if self.task.device.type == "cuda" else batch

    def _select_features(self, videos: np.ndarray, rng: np.random.Generator) -> VideoBatch:
        spec, streams = self.spec, {}
        for name, rows in self.task.features.streams.items():
            offsets = rng.random((len(videos), spec.segments)) if spec.jitter else 0.5
            points = select_segment_points(rows.lengths[videos], spec.segments, offsets)
            points += rows.starts[videos, None]
            is_cached = name in self.resident
            streams[name] = torch.from_numpy(points if is_cached else rows.values[points])
        return VideoBatch(streams, torch.from_numpy(spec.labels[videos]))

    def _move_to_device(self, batch: Batch) -> Batch:
        batch = map_tensors(lambda x: to_device(x, self.task.device), batch)
        for videos in filter(None, [batch.videos, batch.negatives]):
            for name, x in videos.streams.items():
                features = self.resident[name][x] if name in self.resident else x
                videos.streams[name] = features.float()
        return batch


class NegativeSampler:
    """Samples training videos with unrelated captions, for the contrastive loss."""

    def __init__(self, videos: Sequence[Sequence[str]], seed: int) -> None:
        """A video's candidates are those that share the fewest content words with it."""
        if len(videos) < 2:
            raise CapmillError(
                "The contrastive loss needs two training videos or more. Add some, or set "
                "`network.contrastive: false`."
            )
        ids: dict[str, int] = {}
        word_sets = (set(split_words(" ".join(video))) - STOP_WORDS for video in videos)
        columns = [[ids.setdefault(word, len(ids)) for word in word_set] for word_set in word_sets]
        column_indices = np.array([column for row in columns for column in row], np.int32)
        row_offsets = np.cumsum([0, *map(len, columns)], dtype=np.int32)
        ones = np.ones(len(column_indices), np.int16)
        incidence = csr_array((ones, column_indices, row_offsets), (len(videos), len(ids) + 1))
        rng = np.random.default_rng(seed)
        self.table = np.zeros((len(videos), _MAX_NEGATIVES), np.int32)
        self.counts = np.zeros(len(videos), np.int64)
        for start in range(0, len(videos), _BLOCK_SIZE):
            overlaps = (incidence @ incidence[start : start + _BLOCK_SIZE].T.toarray()).T.copy()
            for video, overlap in enumerate(overlaps, start):
                overlap[video] = np.iinfo(overlap.dtype).max
                candidates = np.flatnonzero(overlap == overlap.min())
                if len(candidates) > _MAX_NEGATIVES:
                    candidates = rng.choice(candidates, _MAX_NEGATIVES, replace=False)
                self.counts[video] = len(candidates)
                self.table[video, : len(candidates)] = candidates

    def sample_negatives(self, videos: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.table[videos, rng.integers(self.counts[videos])].astype(np.int64)
