"""Caption one shard of a collection. Records are appended to a journal in the cache, batch by batch."""

import heapq
import json
import os
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from capmill.collections.index_file import EMBEDDING_POINTS, EMBEDDING_WEIGHTS
from capmill.collections.journal import Journal, PendingVideos, compute_journal_key
from capmill.collections.removed_videos import find_mount_points
from capmill.collections.rows import CaptionOptions, JournalRecord
from capmill.collections.shards import (
    JournalShard,
    get_journal_directory,
    write_rows,
)
from capmill.collections.videos import VideoFile, find_videos
from capmill.features.spec import Weights
from capmill.inference.completion import RecordCompleter
from capmill.inference.model_source import ModelSource, build_pretrained_card
from capmill.inference.speech import get_speech_weights
from capmill.models.card import (
    ModelCard,
    read_pooled_cards,
    read_pooled_streams,
    reject_untrusted_code,
)
from capmill.plan import costs
from capmill.plan.experiments.resolver import WorkflowModel
from capmill.plan.experiments.streams import to_stream_settings
from capmill.plan.graph import STAMP, JobDefinition, Plan
from capmill.plan.shipped import STATE
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.runtime.progress import log
from capmill.settings.base import ModelCost
from capmill.settings.collection import CollectionSettings
from capmill.settings.features import Stream
from capmill.settings.inference import TYPICAL_PART_COUNT, ModelOptions
from capmill.settings.machine import Machine
from capmill.settings.registry import BACKBONES, load_settings_class
from capmill.stages.gather import resolve_streams
from capmill.stages.model import locate_model
from capmill.stages.weights import require_weights
from capmill.storage.files import (
    compute_digest,
    parse_file_size,
    write_json,
)
from capmill.storage.sharding import choose_shard_count, get_shard_index
from capmill.video.workers import WorkerPool

CLIPS_PER_SHARD = 2048  # maximum mean; each shard's job loads the model once
# To estimate a recording's clip count from its file size.
_BYTES_PER_SECOND, _SECONDS_PER_SHOT = 250_000, 5
_SPEECH_SECONDS_PER_CLIP = 3  # Whisper runs on the CPU
_UNKNOWN_COST = ModelCost(search_gflops=200, memory_mb=6000)  # of an external model directory


class CaptionSpec(Spec):
    stamp: Input[Path]
    names: Input[Path]  # a list of this shard's videos, by their paths below `videos`
    model: Input[Path | None]  # if the workflow builds it
    weights: Input[list[Path]]  # to fetch otherwise
    source: ModelSource
    collection: str
    videos: str
    options: CaptionOptions
    has_index: bool
    shard: int
    shards: int


@dataclass(frozen=True)
class _PlannedModel:
    origin: Path | ModelCard
    built: Path | None  # its directory, if the workflow builds it
    weights: list[Weights]  # to fetch otherwise
    streams: list[Stream]
    network_cost: ModelCost = _UNKNOWN_COST
    candidate_count: int = 1  # beams and samples
    pool_size: int = 0

    def estimate_cost(self, clips: float, settings: CollectionSettings) -> costs.Cost:
        clips *= TYPICAL_PART_COUNT if settings.detailed else 1
        points = max(stream.points or 0 for stream in self.streams)
        extraction = costs.estimate_features_cost(self.streams, points, clips)
        gflops = self.network_cost.search_gflops * self.candidate_count
        memory_mb = self.network_cost.memory_mb + 2000 * (1 + self.pool_size)
        memory_mb += costs.estimate_weights_mb(self.streams, settings.dtype or "auto")
        memory_mb += 2000 * settings.transcribe + 1000 * settings.index
        gflops += settings.index * EMBEDDING_POINTS * BACKBONES[EMBEDDING_WEIGHTS.title].gflops
        return costs.Cost(
            extraction.gflops + gflops * clips,
            extraction.seconds + settings.transcribe * _SPEECH_SECONDS_PER_CLIP * clips,
            max(memory_mb, extraction.memory_mb),
            costs.BYTES_PER_ROW * clips,
            batch_memory_mb=costs.estimate_batch_memory_mb(self.streams),
        )


def plan_job(plan: Plan, collection: str, shard: str) -> JobDefinition:
    definitions = define_shard_jobs(plan, collection)
    if int(shard) >= len(definitions):
        raise CapmillError(f"'{collection}' has {len(definitions)} shards, counted from 0.")
    return definitions[int(shard)]


def get_caption_options(settings: CollectionSettings) -> CaptionOptions:
    return CaptionOptions(
        **settings.model_dump(include={field.name for field in fields(CaptionOptions)})
    )


def define_shard_jobs(plan: Plan, collection: str) -> list[JobDefinition]:
    """Defines every shard's job, in one traversal of the video directory."""
    if collection not in plan.config.collections:
        if not plan.config.collections:
            raise CapmillError(
                f"There is no collection '{collection}'. Name its directory in config.yaml:\n"
                f"  collections:\n    {collection}: {{videos: path/to/videos}}"
            )
        raise make_unknown_name_error("collection", collection, plan.config.collections)
    settings = plan.config.collections[collection]
    model, directory = _plan_model(plan, settings), os.path.expanduser(settings.videos)
    if not os.path.isdir(directory):
        raise CapmillError(
            f"There is no directory at {directory}, for the videos of '{collection}'."
        )
    versions = {video.name: video.version for video in find_videos(directory)}
    if not versions:
        raise CapmillError(
            f"{directory}, the directory of '{collection}', {VideoFile.from_path(directory).error_message}."
        )
    if settings.sample:  # by a hash of the name, so that adding videos changes few of the choices
        chosen = heapq.nsmallest(
            settings.sample, versions, key=lambda name: compute_digest(["sample", name])
        )
        versions = {name: versions[name] for name in chosen}
    clips = {name: _estimate_clip_count(version, settings) for name, version in versions.items()}
    shard_count = choose_shard_count(len(clips), sum(clips.values()) / CLIPS_PER_SHARD)
    shard_names: list[list[str]] = [[] for _ in range(shard_count)]
    for name in sorted(versions):
        shard_names[get_shard_index(name, shard_count)].append(name)
    caption_options, required = get_caption_options(settings), list(model.weights)
    if settings.transcribe:
        required.append(get_speech_weights(caption_options))
    if settings.index:
        required.append(EMBEDDING_WEIGHTS)
    weights = list(dict.fromkeys(require_weights(plan, stated) for stated in required))
    option_values = settings.model_dump(include=set(ModelOptions.model_fields))
    options = ModelOptions(
        **option_values | {"trust_code": settings.trust_code or bool(model.built)}
    )
    source = ModelSource(origin=model.origin, options=options)
    if not model.built:
        cache = plan.config.machine.cache_directory
        source = source.match_journal(partial(_has_journal, cache, collection, caption_options))
    identity = None if model.built else source.compute_identity()
    return [
        JobDefinition(
            CaptionSpec(
                stamp=STAMP,
                names=_write_names(names),
                model=model.built,
                weights=weights,
                source=source,
                collection=collection,
                videos=directory,
                options=replace(caption_options, merge=False),
                has_index=settings.index,
                shard=shard,
                shards=shard_count,
            ),
            model.estimate_cost(sum(clips[name] for name in names), settings),
            watched=[identity, compute_digest([versions[name] for name in names])],
        )
        for shard, names in enumerate(shard_names)
    ]


def _has_journal(cache: Path, collection: str, options: CaptionOptions, model: str) -> bool:
    directory = get_journal_directory(cache, collection, compute_journal_key(model, options))
    return any(directory.glob("*.jsonl"))


def _estimate_clip_count(version: str | None, settings: CollectionSettings) -> float:
    if not (version and (settings.shots or settings.every)):
        return 1
    return max(
        1, parse_file_size(version) / _BYTES_PER_SECOND / (settings.every or _SECONDS_PER_SHOT)
    )


def _write_names(names: list[str]) -> Path:
    """The file name is the digest of `names`."""
    path = STATE / "shards" / f"{compute_digest(names)}.json"
    if not path.exists():
        write_json(path, names)
    return path


def _plan_model(plan: Plan, settings: CollectionSettings) -> _PlannedModel:
    if card := build_pretrained_card(settings.model, plan.config.weights):
        streams = list(map(to_stream_settings, card.with_options(settings).streams.values()))
        network = load_settings_class(card.model)(**card.network)
        return _PlannedModel(card, None, card.weights, streams, network.cost())
    assert settings.model
    if isinstance(origin := plan.resolver.locate_model(settings.model), WorkflowModel):
        resolved = plan.resolver.resolve_model(origin.dataset, origin.experiment)
        if settings.prompt is not None and "prompt" not in resolved.network.to_dict():
            raise CapmillError(f"{settings.model} takes no prompt. Only vision-language models do.")
        built, directory = locate_model(plan, settings.model, resolved.seeds[0])
        streams = [s for s, _ in resolve_streams(plan, origin.dataset, origin.experiment).values()]
        return _PlannedModel(
            directory,
            built,
            [],
            streams,
            resolved.network.cost(),
            resolved.search.beam + resolved.search.samples,
            len(resolved.pool),
        )
    cards = read_pooled_cards(origin)
    for card_directory, card in () if settings.trust_code else cards.items():
        reject_untrusted_code(card, card_directory, "set `trust_code: true` in the collection")
    weights = [w for card in cards.values() for w in card.weights if w.hub or w.url]
    return _PlannedModel(
        origin, None, weights, list(map(to_stream_settings, read_pooled_streams(origin).values()))
    )


def run_job(spec: CaptionSpec, threads: int) -> None:
    if not os.path.isdir(spec.videos):
        raise CapmillError(f"The directory {spec.videos} cannot be reached from this machine.")
    machine, names = Machine.from_environment(), json.loads(spec.names.read_bytes())
    videos = [VideoFile.from_path(os.path.join(spec.videos, name), name) for name in names]
    key = compute_journal_key(spec.source.compute_identity(), spec.options)
    directory = get_journal_directory(machine.cache_directory, spec.collection, key)
    directory.mkdir(parents=True, exist_ok=True)
    shard, name_set = JournalShard(directory, spec.shard, spec.shards), set(names)
    with FileLock(shard.lock):  # a cluster's job may outlive the run that submitted it
        header = {"key": key, "mount_points": find_mount_points(spec.videos, names, directory)}
        remaining = shard.journal.resume(header, shard.read_earlier_records(), videos)
        if remaining.videos:
            if remaining.start_index:
                log.info(f"{len(remaining.videos):,} of {len(videos):,} videos are left.")
            _caption_videos(spec, remaining, shard.journal, machine, threads)
        completed = _complete_records(spec, shard.journal, videos, machine, threads)
        records = [record for record in completed if record.caption.video in name_set]
    failures = {r.caption.video: r.caption.error for r in records if r.retry and r.version}
    if len(failures) > max(3, len(videos) / 2):
        raise CapmillError(
            f"{len(failures):,} of {len(videos):,} videos failed, and not for their content: "
            f"{min(failures)} {failures[min(failures)]}. Check the disk, the job's memory and any "
            "server, and run again."
        )
    records.sort(key=lambda record: (record.caption.video, record.index))
    write_rows(spec.out, shard, records)


def _complete_records(
    spec: CaptionSpec, journal: Journal, videos: list[VideoFile], machine: Machine, threads: int
) -> list[JournalRecord]:
    """The journal keeps the transcripts and embeddings that the settings no longer request."""
    with WorkerPool(threads, machine.video_seconds) as workers:
        completer = RecordCompleter(
            journal, {video.name: video for video in videos}, spec.options, workers
        )
        completer.add_statistics(min(s.points for s in spec.source.read_card().streams.values()))
        if spec.options.transcribe:
            completer.add_transcripts()
        if spec.has_index:
            completer.add_embeddings(machine.device)
    records = completer.records
    if not spec.options.transcribe:
        records = [
            record.with_words([], None) if record.speech_key else record for record in records
        ]
    return records if spec.has_index else [replace(record, embedding=None) for record in records]


def _caption_videos(
    spec: CaptionSpec, remaining: PendingVideos, journal: Journal, machine: Machine, threads: int
) -> None:
    # Imported late: a shard that has nothing left to do need not wait for torch.
    import torch

    from capmill.inference.captioner import Captioner
    from capmill.runtime.device import acquire_device, retain_freed_memory

    torch.set_num_threads(threads)
    retain_freed_memory()
    with acquire_device(spec.source.select_device_name(machine.device)) as device:
        captioner = Captioner(spec.source, device, threads)
        for batch in captioner.generate_records(remaining, spec.options, journal, True):
            journal.append(batch)
