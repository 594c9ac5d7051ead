"""The training job: trains in the cache, under a content key, unless that key has a model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import TYPE_CHECKING

import torch

from capmill import __version__
from capmill.datasets.corpus import Clip, Corpus, read_corpus
from capmill.features.extractor import Extractor
from capmill.features.index import FeatureIndex
from capmill.features.reader import FeatureReader
from capmill.inference.decoding import neighbours
from capmill.inference.loader import ClipLoader
from capmill.models import provenance
from capmill.models.base import TrainableModel, TrainingTask
from capmill.models.card import CARD_FILE, CODE_DIRECTORY, ModelCard, TrainingRecord, read_card
from capmill.models.directory import finish_model_directory, load_model
from capmill.models.provenance import TrainingClips
from capmill.models.replaced import find_trained_models
from capmill.models.training_vectors import check_test_clips, write_training_vectors
from capmill.models.vlm.repetition import choose_max_repeat
from capmill.runtime.device import (
    acquire_device,
    retain_freed_memory,
    select_device,
    select_precision,
)
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.runtime.project_code import is_project_code
from capmill.settings.inference import ModelOptions
from capmill.settings.machine import Machine
from capmill.settings.registry import load_model_class
from capmill.settings.vlm import LoraSettings
from capmill.storage.files import (
    Json,
    compute_content_digest,
    compute_digest,
    copy_directory,
    copy_file,
    remove_path,
    write_atomically,
)
from capmill.storage.locks import hold_lock
from capmill.storage.project_inputs import matches_project_code
from capmill.storage.projects import register_project
from capmill.text.store import hash_vocabulary, read_vocabulary
from capmill.text.vocabulary import Vocabulary
from capmill.training.checkpoint import Checkpoint
from capmill.training.decoded_clips import DecodedClips
from capmill.training.event_files import open_event_writer
from capmill.training.loop import train_model
from capmill.training.validation import resolve_metric

if TYPE_CHECKING:
    from capmill.stages.train import TrainSpec

_PACKAGES = (
    "torch",
    "torchvision",
    "timm",
    "transformers",
    "peft",
    "numpy",
    "av",
    "zarr",
    "pycocoevalcap",
)


@dataclass(frozen=True)
class _TrainingData:
    corpus: Corpus
    index: FeatureIndex
    streams: list[str]  # those that the model itself reads
    vocabulary: Vocabulary
    training: list[Clip]
    validation: list[Clip]


def run_training(spec: TrainSpec, threads: int) -> None:
    machine, index, corpus = (
        Machine.from_environment(),
        FeatureIndex.read(spec.features),
        read_corpus(spec.corpus),
    )
    reads = spec.architecture.network.reads
    data = _TrainingData(
        corpus,
        index,
        [
            name
            for name, source in index.streams.items()
            if "/" not in name and source.kind in reads
        ],
        read_vocabulary(spec.vocabulary)[0],
        index.list_usable_clips(corpus, "train"),
        index.list_usable_clips(corpus, "val"),
    )
    if spec.start_from:  # fail before training
        TrainingClips.from_directory(spec.start_from).check_test_split(
            corpus, index, spec.start_from
        )
        reader = FeatureReader(index, corpus, machine.features_directory)
        allow_copies = spec.allow_copies or corpus.benchmark is not None
        check_test_clips(spec.start_from, reader, True, allow_copies)
    precision = select_precision(spec.training.precision, select_device(machine.device))
    keys = _compute_keys(spec, precision, data)
    finished = _find_finished_model(spec, keys, machine.training_directory)
    work_directory = machine.training_directory / _choose_key(
        spec, keys, finished, machine.training_directory
    )
    register_project(machine.cache_directory)
    spec.write(work_directory / "spec.json")
    torch.set_num_threads(threads)
    retain_freed_memory()
    with hold_lock(work_directory / "lock"):
        if finished or _is_intact(work_directory / "model"):
            log.info("This model has been trained before, from the same inputs and settings.")
        else:
            streams = {name: index.streams[name] for name in data.streams}
            reader = FeatureReader(index, corpus, machine.features_directory)
            with (
                acquire_device(
                    machine.device, spec.architecture.network.cost().shares_gpu
                ) as device,
                ClipLoader(streams, Extractor(device, 1), reader) as loader,
            ):
                _train_in_cache(spec, data, work_directory, loader, precision)
        remove_path(work_directory / "checkpoint.pt")
        with write_atomically(spec.out) as partial:
            _copy_trained_model(finished or work_directory / "model", partial, data.streams)
        if not _is_intact(work_directory / "model"):
            with write_atomically(work_directory / "model") as partial:
                copy_directory(spec.out, partial)
    record = read_card(spec.out, verify=False).training
    with open_event_writer(spec.out.with_name("tensorboard")) as on_epoch:
        for epoch in record.history if record else ():
            on_epoch(epoch)


def _train_in_cache(
    spec: TrainSpec, data: _TrainingData, work_directory: Path, loader: ClipLoader, precision: str
) -> None:
    """Leaves a model directory in `work_directory`."""
    machine, architecture = Machine.from_environment(), spec.architecture
    reader, device = loader.reader, loader.extractor.device
    assert reader
    training, validation = (
        DecodedClips(clips, loader) if loader.decoded else reader.read_bank(clips, data.streams)
        for clips in (data.training, data.validation)
    )
    task = TrainingTask(
        network=architecture.network,
        training=spec.training,
        seed=spec.seed,
        streams={name: data.index.streams[name] for name in data.streams},
        features=training,
        captions=[clip.captions for clip in data.training],
        vocabulary=data.vocabulary,
        starting_model=_load_starting_model(spec.start_from, device) if spec.start_from else None,
        device=device,
        precision=precision,
    )
    references = [clip.captions for clip in data.validation]
    checkpoint = Checkpoint(work_directory / "checkpoint.pt", machine.checkpoint_seconds)
    with open_event_writer(spec.out.with_name("tensorboard")) as on_epoch:
        outcome = train_model(
            load_model_class(architecture.model), task, validation, references, checkpoint, on_epoch
        )
    record = TrainingRecord(
        key=work_directory.name,
        seed=spec.seed,
        best_epoch=outcome.best_epoch,
        history=outcome.history,
        precision=precision,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        threads=torch.get_num_threads(),
        versions={"capmill": __version__, "python": python_version()}
        | {n: version(n) for n in _PACKAGES},
        notes=list(outcome.model.notes),
        **outcome.model.facts,
    )
    inherited = (
        TrainingClips.from_directory(spec.start_from)
        if spec.start_from
        else TrainingClips(clips=[])
    )
    with write_atomically(work_directory / "model") as directory:
        directory.mkdir()
        inherited.add_clips(data.index.footage[clip.id] for clip in data.training).write(
            directory / provenance.TRAINING_CLIPS_FILE
        )
        write_training_vectors(directory, reader, data.training, spec.start_from)
        card = ModelCard(
            model=architecture.model,
            network=architecture.network.to_dict(),
            streams=dict(task.streams),
            training=record,
            state=outcome.model.save(directory),
        )
        finish_model_directory(directory, card)


def _load_starting_model(directory: Path, device: torch.device) -> TrainableModel:
    # Any class of the user's own comes from the project, where the config has named it.
    model, _ = load_model(directory, device, ModelOptions(trust_code=True), code=Path())
    assert isinstance(model, TrainableModel)
    return model


def _find_finished_model(spec: TrainSpec, keys: list[str], cache_directory: Path) -> Path | None:
    """The run's own model comes first: a shared cache may hold other weights under the same key."""
    cached = (cache_directory / key / "model" for key in keys)
    for directory in (*find_trained_models(spec.out.parent, keys), *cached):
        if _is_intact(directory) and (
            _read_key(directory) == keys[0]
            or matches_project_code(directory / CODE_DIRECTORY, spec.architecture.model)
        ):
            return directory
    return None


def _choose_key(
    spec: TrainSpec, keys: list[str], finished: Path | None, cache_directory: Path
) -> str:
    """A checkpoint of release 0.2 is resumed, unless it is of a project's code, which it does not carry."""
    if finished:
        return _read_key(finished)
    resumable = [] if is_project_code(spec.architecture.model) else keys
    return next((k for k in resumable if (cache_directory / k / "checkpoint.pt").exists()), keys[0])


def _read_key(directory: Path) -> str:
    record = read_card(directory, verify=False).training
    assert record
    return record.key


def _select_trained_files(card: ModelCard) -> dict[str, str]:
    """The checksums of a model's files, without those that only its search reads."""
    search_files = (
        neighbours.ARRAYS_FILE,
        neighbours.CAPTIONS_FILE,
        *(f"{name}/" for name in card.members),
    )
    return {name: value for name, value in card.files.items() if not name.startswith(search_files)}


def _copy_trained_model(source: Path, target: Path, streams: list[str]) -> None:
    """`source` may be an assembled model directory, of which only the product of training is copied."""
    card = read_card(source, verify=False)
    files = _select_trained_files(card)
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy_file(source / name, target / name)
    ModelCard(
        model=card.model,
        network=card.network,
        streams={name: card.streams[name] for name in streams},
        training=card.training,
        state=card.state,
        files=files,
    ).write(target / CARD_FILE)


def _compute_keys(spec: TrainSpec, precision: str, data: _TrainingData) -> list[str]:
    """The key, and then any equivalent in release 0.2.

    By content: a file that is touched, renamed or moved trains nothing again.
    """
    training = spec.training.to_dict() | {"precision": precision}
    captions = sum(len(clip.captions) for clip in data.training)
    training["epoch_count"] = spec.training.get_epoch_count(spec.architecture.network, captions)
    training.pop("metric", None)
    metric = resolve_metric(spec.training, (clip.captions for clip in data.validation))
    training |= {} if metric == "CIDEr" else {"metric": metric}
    if spec.training.glove:
        training["glove"] = compute_content_digest(os.path.expanduser(spec.training.glove))
    if spec.start_from:
        card = read_card(spec.start_from)
        # Its search settings, and what only they read, give the new model nothing.
        training["start_from"] = [card.network, card.state, _select_trained_files(card)]
    kinds = [(n, data.index.streams[n].kind) for n in data.streams]
    clips = [
        [
            (
                clip.captions,
                clip.category,
                [_identify_input(data.index, clip, s) for s in data.streams],
            )
            for clip in split
        ]
        for split in (data.training, data.validation)
    ]
    settings = [_describe_architecture(spec, data.training), training, spec.seed]
    inputs = [kinds, hash_vocabulary(data.vocabulary), clips]
    return [
        compute_digest([[code, *settings], *inputs])
        for code in (spec.code, spec.release_code)
        if code
    ]


def _describe_architecture(spec: TrainSpec, clips: list[Clip]) -> Json:
    """With `max_repeat` resolved, and left out if there is no limit."""
    architecture, network = spec.architecture.to_dict(), spec.architecture.network
    if isinstance(network, LoraSettings):
        architecture["network"].pop("max_repeat", None)
        captions = [text for clip in clips for text in clip.captions]
        if limit := network.get_max_repeat(choose_max_repeat(captions)):
            architecture["network"]["max_repeat"] = limit
    return architecture


def _identify_input(index: FeatureIndex, clip: Clip, stream: str) -> object:
    """A stored stream's entry, or else what a decoded stream depends on, with the model's weights."""
    if (source := index.streams[stream]).is_stored:
        return index.entries[clip.id][stream]
    video = index.footage[clip.id]
    return [source.get_identity() | {"precision": None}, video.content, video.start, video.end]


def _is_intact(directory: Path) -> bool:
    try:
        read_card(directory)
    except CapmillError:
        return False
    return True
