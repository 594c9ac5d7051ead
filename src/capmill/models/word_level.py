"""Base class of the models with a learned vocabulary: setup, optimiser, decoding and storage.

A subclass declares its `Settings`, builds its layers, and implements `loss`, `encode` and `step`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveInt, TypeAdapter, ValidationError
from safetensors.torch import save
from torch import Tensor, nn

from capmill.features.bank import ClipFeatures, StreamArray, select_segment_points
from capmill.features.checkpoints import load_whole, read_checkpoint
from capmill.models.base import TrainableModel, TrainingTask
from capmill.models.card import CARD_FILE, ModelCard
from capmill.models.cpu import optimise_for_cpu
from capmill.models.inputs import StreamInputs, StreamShape, VideoBatch
from capmill.models.outputs import Candidate, Group, Word
from capmill.models.word_batches import Batch, BatchSpec, WordBatches, build_token_matrix
from capmill.models.word_initialisation import initialise_from_glove, initialise_from_model
from capmill.models.word_search import (
    State,
    WordHypothesis,
    run_beam_search,
    sample_differentiably,
    sample_hypotheses,
)
from capmill.runtime.errors import CapmillError
from capmill.runtime.tensors import to_device
from capmill.settings.training import TrainingSettings
from capmill.storage.files import Json, read_record, write_record
from capmill.storage.records import FrozenModel
from capmill.text.frequency import FREQUENCY_CLASSES
from capmill.text.vocabulary import SPECIAL_TOKENS, UNKNOWN, Vocabulary
from capmill.text.words import split_words

VOCABULARY_FILE, WEIGHTS_FILE = "vocabulary.json", "weights.safetensors"
_INHERITED_EMBEDDINGS = "the starting model's"  # stored in a fine-tuned model's card
_MIN_VARIATION = 0.02  # of a stream's norm; real backbones exceed 0.1


@dataclass(frozen=True)
class DataSpec:
    """Network dimensions that the training data determines."""

    streams: dict[str, StreamShape]
    points: int  # maximum per clip, over all streams
    vocabulary: Vocabulary
    categories: list[str]  # label i + 1 is categories[i]; label 0 means unknown

    def labels(self, categories: Sequence[str | None]) -> np.ndarray:
        known = {category: label for label, category in enumerate(self.categories, 1)}
        return np.array([known.get(category or "", 0) for category in categories], np.int64)


class _CardState(FrozenModel):
    inputs: dict[str, StreamShape]
    input_points: PositiveInt
    labels: list[str]


class WordModel(TrainableModel):
    segments: int  # vectors sampled per stream
    jitter = False  # whether training samples a random point in each segment
    wants_negatives = False
    is_thread_safe = True  # decoding mutates only its `State`
    embedding: nn.Embedding

    def __init__(self, settings: Any, data: DataSpec) -> None:
        super().__init__()
        self.settings, self.data = settings, data
        self.inputs = StreamInputs(data.streams)

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Return the training loss."""

    @abstractmethod
    def encode(self, videos: VideoBatch) -> State:
        """Return the initial decoding state, with one beam per video."""

    @abstractmethod
    def step(self, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        """Consume `tokens` (videos, beams); return logits (videos, beams, vocabulary) and state."""

    def layout(self, tokens: Tensor, bucketed: bool) -> Any:
        """Precompute indices for `loss` on the CPU, as tensors or a dataclass.

        If `bucketed` is set (on a GPU), round their sizes up to bucket sizes.
        """
        return None

    @classmethod
    def uses_categories(cls, settings: Any) -> bool:
        """Whether the model takes a video's category label as input."""
        return False

    def migrate_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Migrate a format 1 state dict: rename its keys and drop unused ones."""
        return weights

    def groups(self, state: State, caption_words: list[list[str]]) -> list[list[Group]] | None:
        """Return the semantic groups of each video's last step, or None if unsupported."""
        return None

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def categories(self) -> Sequence[str]:
        return self.data.categories if self.uses_categories(self.settings) else []

    def placed(self, device: torch.device) -> Self:
        if device.type == "cpu":
            optimise_for_cpu(self)
        return self.to(device)

    # Training

    @classmethod
    def create(cls, task: TrainingTask) -> Self:
        starting_model, bank = task.starting_model, task.features
        if not isinstance(starting_model, WordModel | None):
            raise CapmillError("`training.start_from` must name a model of the same kind.")
        vocabulary, categories = task.vocabulary, []
        if cls.uses_categories(task.network):
            categories = sorted(set(filter(None, bank.categories)))
        if starting_model is not None:
            vocabulary = vocabulary.append_to(starting_model.data.vocabulary)
            categories = list(dict.fromkeys(starting_model.data.categories + categories))
        streams = {
            name: StreamShape(task.streams[name].kind, rows.values.shape[1])
            for name, rows in bank.streams.items()
        }
        points = max(int(rows.lengths.max()) for rows in bank.streams.values())
        model = cls(task.network, DataSpec(streams, points, vocabulary, categories))
        model.inputs.fit(bank)
        embeddings = "random"
        if glove := task.training.glove:
            count = initialise_from_glove(
                model.embedding.weight, vocabulary, Path(glove).expanduser()
            )
            embeddings = f"GloVe, for {count:,} of {len(vocabulary):,} words"
        if starting_model is not None:
            initialise_from_model(model, starting_model)
            embeddings = _INHERITED_EMBEDDINGS
        model.facts = {"embeddings": embeddings, "category_labels": bool(model.categories)}
        model.notes = [*model.notes] + [
            f"The stream '{name}' barely differs between videos, so the model can learn little from it."
            for name, rows in bank.streams.items()
            if _is_nearly_constant(rows, streams[name].kind)
        ]
        return model.placed(task.device)

    def batches(self, task: TrainingTask) -> WordBatches:
        vocabulary, labels = self.data.vocabulary, self.data.labels(task.features.categories)
        options = self.segments, self.jitter, self.wants_negatives, self.layout
        return WordBatches(BatchSpec(vocabulary, labels, *options), task)

    def sample_with_gradients(
        self, clips: Sequence[ClipFeatures], count: int
    ) -> tuple[list[list[str]], Tensor]:
        state, vocabulary = self.encode(self.video_batch(clips)), self.data.vocabulary
        samples, totals = sample_differentiably(self.step, state, count, vocabulary.max_words)
        return [list(map(vocabulary.decode, captions)) for captions in samples], totals

    def optimizer(self, settings: TrainingSettings) -> torch.optim.Optimizer:
        rate, decay = settings.learning_rate, settings.weight_decay
        return torch.optim.Adam(self.parameters(), rate, weight_decay=decay, fused=True)

    def learning_rate(self, settings: TrainingSettings, epoch: float, epochs: int) -> float:
        return settings.compute_learning_rate(int(epoch), epochs)

    def learned_state(self) -> dict[str, Tensor]:
        return self.state_dict()

    # Captioning

    def video_batch(self, clips: Sequence[ClipFeatures]) -> VideoBatch:
        """Batch the middle vector of each segment of each stream, on the model's device."""
        streams = {}
        for name in self.data.streams:
            stored = [clip.streams[name] for clip in clips]
            points = select_segment_points(np.array([len(x) for x in stored]), self.segments)
            selected = np.stack([x[index] for x, index in zip(stored, points, strict=True)])
            streams[name] = to_device(selected, self.device).float()
        labels = self.data.labels([clip.category for clip in clips])
        return VideoBatch(streams, to_device(labels, self.device))

    @torch.no_grad()
    def search(self, clips: Sequence[ClipFeatures], beam: int) -> list[list[Candidate]]:
        if not clips:
            return []
        state = self.encode(self.video_batch(clips))
        results = run_beam_search(self.step, state, beam, self.data.vocabulary.max_words)
        if not all(results):
            raise CapmillError("The model gives no caption a finite probability. Train it again.")
        return [self._decode(hypotheses) for hypotheses in results]

    @torch.no_grad()
    def sample(
        self, clips: Sequence[ClipFeatures], count: int, temperature: float
    ) -> list[list[Candidate]]:
        # Every clip uses the same random numbers, and its samples form one batch.
        shape = (count, self.data.vocabulary.max_words + 1)
        uniforms = np.random.default_rng(0).random(shape, np.float32)
        states = (self.encode(self.video_batch([clip])) for clip in clips)
        return [
            self._decode(sample_hypotheses(self.step, state, uniforms, temperature))
            for state in states
        ]

    @torch.no_grad()
    def explain(self, clips: Sequence[ClipFeatures], captions: Sequence[str]) -> list[list[Word]]:
        """Words outside the vocabulary or beyond `max_words` get no probability."""
        if not clips:
            return []
        grid = build_token_matrix([self.data.vocabulary.encode(caption) for caption in captions])
        tokens = to_device(grid, self.device).long()
        caption_words = [
            [SPECIAL_TOKENS[grid[0, 0]], *split_words(caption)] for caption in captions
        ]
        state, selected, groups = self.encode(self.video_batch(clips)), [], []
        for step in range(grid.shape[1] - 2):
            logits, state = self.step(state, tokens[:, step, None])
            selected.append(logits[:, 0].float().softmax(-1).gather(1, tokens[:, step + 1, None]))
            groups.append(self.groups(state, caption_words))
        explained = [[Word(word=word) for word in row[1:]] for row in caption_words]
        probabilities = torch.cat(selected, 1).tolist() if selected else []
        for clip, step in np.argwhere(grid[:, 1:] > UNKNOWN).tolist():
            explained[clip][step] = Word(
                word=caption_words[clip][step + 1],
                probability=round(probabilities[clip][step], 4),
                groups=step_groups[clip] if (step_groups := groups[step]) else None,
            )
        return explained

    def _decode(self, hypotheses: list[WordHypothesis]) -> list[Candidate]:
        decode, has_groups = self.data.vocabulary.decode, type(self).groups is not WordModel.groups
        return [
            Candidate(decode(h.tokens), h.log_probability, () if has_groups else h.probabilities)
            for h in hypotheses
        ]

    # Serialisation

    def save(self, directory: Path) -> Json:
        write_record(directory / VOCABULARY_FILE, asdict(self.data.vocabulary))
        weights = {key: value.cpu().contiguous() for key, value in self.state_dict().items()}
        (directory / WEIGHTS_FILE).write_bytes(save(weights))
        data = self.data
        state = _CardState(inputs=data.streams, input_points=data.points, labels=data.categories)
        return state.model_dump(mode="json")

    @classmethod
    def load(cls, card: ModelCard, directory: Path | None, device: torch.device) -> Self:
        if directory is None:
            raise CapmillError(f"The model '{card.model}' has no pretrained weights. Train it.")
        try:
            state = _CardState.model_validate(card.state)
            settings = cls.Settings.model_validate(card.network)
        except ValidationError as error:
            cause = error.errors()[0]
            detail = f"{'.'.join(map(str, cause['loc']))}: {cause['msg']}"
            raise CapmillError(
                f"{directory / CARD_FILE} is damaged ({detail}). Copy it again."
            ) from None
        vocabulary = _load_vocabulary(card, directory)
        data = DataSpec(state.inputs, state.input_points, vocabulary, state.labels)
        with torch.random.fork_rng([]):
            model = cls(settings, data)
        weights = model.migrate_weights(read_checkpoint(directory / WEIGHTS_FILE))
        load_whole(model, weights, f"{directory / CARD_FILE} and its {VOCABULARY_FILE}")
        return model.placed(device).eval()


def _is_nearly_constant(rows: StreamArray, kind: str) -> bool:
    if kind == "category":
        return bool(np.bincount(rows.values[:, 0].astype(int)).max() > 0.95 * len(rows.values))
    means = rows.compute_means()
    return bool(np.linalg.norm(means - means.mean(0)) <= _MIN_VARIATION * np.linalg.norm(means))


def _load_vocabulary(card: ModelCard, directory: Path) -> Vocabulary:
    path = directory / VOCABULARY_FILE
    if not path.is_file():
        raise CapmillError(f"{directory} is not a whole model folder: it has no {VOCABULARY_FILE}.")
    corrupt_error = CapmillError(f"{path} is damaged or has been edited. Copy the folder again.")
    try:
        vocabulary = TypeAdapter(Vocabulary).validate_python(read_record(path))
    except ValidationError:
        raise corrupt_error from None
    # Format 1 has no checksum for this file.
    is_sorted = getattr(card.training, "embeddings", None) != _INHERITED_EMBEDDINGS
    if VOCABULARY_FILE not in card.files and not _is_valid_vocabulary(vocabulary, is_sorted):
        raise corrupt_error
    return vocabulary


def _is_valid_vocabulary(vocabulary: Vocabulary, is_sorted: bool) -> bool:
    """Fine-tuning preserves token ids, so only a new vocabulary is sorted by count."""
    first, known, counts = len(SPECIAL_TOKENS), vocabulary.words, vocabulary.counts
    if not len(set(known)) == len(known) == len(counts) == len(vocabulary.classes):
        return False
    ranks = [(-count, word) for count, word in zip(counts[first:], known[first:], strict=True)]
    return (
        tuple(known[:first]) == SPECIAL_TOKENS
        and all(word.split() == [word] and word == word.lower() for word in known)
        and set(vocabulary.classes) <= set(range(len(FREQUENCY_CLASSES)))
        and vocabulary.max_words > 0
        and (not is_sorted or ranks == sorted(ranks))
    )
