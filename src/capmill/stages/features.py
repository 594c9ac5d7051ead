"""Extract one shard's features into the store. The output is a manifest of their keys."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from capmill.datasets.corpus import read_corpus
from capmill.features.cache_lookup import FillReport, StoreAliases, find_stored_features
from capmill.features.index import ClipMetadata, FrameIndex, Manifest, PinnedWeights
from capmill.features.pending_shards import PendingShards
from capmill.features.spec import FeatureSpec, get_stated_weights
from capmill.plan import costs
from capmill.plan.fingerprint import compute_fingerprint
from capmill.plan.graph import JobDefinition, Plan, Stage
from capmill.plan.spec import Gate, Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.features import FeaturePrecision, Stream
from capmill.settings.machine import Machine
from capmill.settings.registry import Kind, get_backbone_path
from capmill.stages.weights import require_weights
from capmill.storage.features import StreamStore
from capmill.storage.files import compute_digest
from capmill.storage.projects import register_project
from capmill.video.workers import WorkerPool


class FeaturesSpec(Spec):
    check: Gate
    frames: Input[Path]
    held_out_of: Input[Path | None]  # the corpus, if its training clips are excluded
    weights: Input[dict[str, Path]]  # by the streams' tags
    kinds: dict[str, Kind]
    points: int
    precision: FeaturePrecision
    chosen_precision: Path  # where a dataset's first job records the value of `auto`
    code: str  # the fingerprint of the backbones' code


def compute_stream_tag(stream: Stream, precision: FeaturePrecision) -> str:
    """Equal for streams that give the same numbers, whatever experiments call them."""
    if stream.files:
        return f"imported-{compute_digest(stream.to_dict())[:8]}"
    title = "category" if stream.kind == "category" else get_stated_weights(stream).slug
    return f"{title}-{compute_digest([stream.to_dict(), precision])[:8]}"


def require_extraction(
    plan: Plan,
    dataset: str,
    streams: dict[str, Stream],
    points: int,
    precision: FeaturePrecision,
    held_out: bool,
) -> list[Path]:
    """A job for each shard, which decodes each clip once for all of these streams.

    With `held_out`, the jobs skip the training clips.
    """
    data = plan.summarise_dataset(dataset)
    held_out = held_out and "train" in data.splits
    titles = dict.fromkeys(tag.rpartition("-")[0] for tag in streams)
    required = [*streams, "held out"] if held_out else list(streams)
    tag = f"{'+'.join(titles)[:100]}-{compute_digest(required)[:8]}"
    outputs = [
        Stage("features").output.format(dataset=dataset, streams=tag, shard=n)
        for n in range(len(data.shards))
    ]
    if outputs[0] not in plan.jobs:
        pinned = {
            key: require_weights(plan, get_stated_weights(stream))
            for key, stream in streams.items()
        }
        clips = data.held_out if held_out else data.clips
        cost = costs.estimate_features_cost(streams.values(), points, clips / len(data.shards))
        cost = cost.with_precision(precision)
        code = [get_backbone_path(str(stream.backbone)) for stream in streams.values()]
        code_fingerprint = compute_fingerprint(*code)
        for shard in range(len(data.shards)):
            spec = FeaturesSpec(
                check=plan.require("check", dataset=dataset),
                frames=plan.require("frames", dataset=dataset, points=points, shard=shard),
                held_out_of=plan.require("corpus", dataset=dataset) if held_out else None,
                weights=pinned,
                kinds={key: stream.kind for key, stream in streams.items()},
                points=points,
                precision=precision,
                chosen_precision=Path("results", dataset, "_features/precision"),
                code=code_fingerprint,
            )
            plan.add(
                "features",
                JobDefinition(spec, cost, code),
                dataset=dataset,
                streams=tag,
                shard=shard,
            )
    return list(map(Path, outputs))


def run_job(spec: FeaturesSpec, threads: int) -> None:
    machine, frames = Machine.from_environment(), _read_frames(spec)
    register_project(machine.cache_directory)
    precision: str = spec.precision
    if precision == "auto":
        precision = select_shared_precision(spec.chosen_precision, machine.device)
    sources = {
        tag: FeatureSpec.from_backbone(
            PinnedWeights.read(path).weights, spec.kinds[tag], spec.points, precision
        )
        for tag, path in spec.weights.items()
    }
    stored = {tag: source for tag, source in sources.items() if source.is_stored}
    aliases, pending = (
        StoreAliases(machine.features_directory, spec.code),
        PendingShards.from_environment(),
    )
    stores = aliases.find_stores(stored)
    if stores is None or not (filled := find_stored_features(frames.videos.values(), stores)):
        other_specs = pending.list_other_specs(spec.out) if pending else ()
        filled, stores = _extract_features(frames, other_specs, stored, threads)
        for tag, store in stores.items():
            aliases.record_store(stored[tag], store)
    elif pending:  # another shard's job may have computed them
        filled.computed = {
            clip.key
            for clip in frames.videos.values()
            if any(
                s.get_path(clip.key).stat().st_mtime > pending.start_time for s in stores.values()
            )
        }
    failed = {
        c: filled.unreadable[s.key] for c, s in frames.videos.items() if s.key in filled.unreadable
    }
    usable = {clip: sampled for clip, sampled in frames.videos.items() if clip not in failed}
    Manifest(
        made_from=spec.digest,
        streams=sources,
        entries={
            c: {tag: f"{store.directory.name}/{s.key}" for tag, store in stores.items()}
            for c, s in usable.items()
        },
        footage={clip: ClipMetadata.from_sampled(sampled) for clip, sampled in usable.items()},
        unusable=frames.unreadable | failed,
        damaged={c: filled.faults[s.key] for c, s in usable.items() if s.key in filled.faults},
        computed=sorted(clip for clip, sampled in usable.items() if sampled.key in filled.computed),
    ).write(spec.out)


def _read_frames(spec: FeaturesSpec) -> FrameIndex:
    frames = FrameIndex.read(spec.frames)
    if not spec.held_out_of:
        return frames
    held_out = read_corpus(spec.held_out_of).get_held_out_clips()
    return frames.select_clips({clip.id for clip in held_out})


def _extract_features(
    frames: FrameIndex, other_specs: Iterable[str], streams: dict[str, FeatureSpec], threads: int
) -> tuple[FillReport, dict[str, StreamStore]]:
    from capmill.features.cache_writer import fill_store, open_store
    from capmill.features.extractor import Extractor
    from capmill.runtime.device import acquire_device, retain_freed_memory

    machine, specs = Machine.from_environment(), list(streams.values())
    root = machine.features_directory
    retain_freed_memory()
    with (
        acquire_device(machine.device) as device,
        WorkerPool(threads, machine.video_seconds) as workers,
    ):
        if device.type != "cpu" and any(spec.precision == "int8" for spec in specs):
            raise CapmillError(
                "`precision: int8` runs only on a CPU. Use `auto`, or set `machine: {device: cpu}`."
            )
        extractor = Extractor(device, threads)
        filled = fill_store(root, frames.videos.values(), specs, extractor, workers)
        for spec_file in other_specs:
            with suppress(CapmillError, FileNotFoundError):  # that shard's own job reports it
                clips = _read_frames(FeaturesSpec.read(spec_file)).videos.values()
                fill_store(root, clips, specs, extractor, workers)
        return filled, {tag: open_store(root, spec, extractor) for tag, spec in streams.items()}


def select_shared_precision(marker: Path, device_name: str) -> str:
    """Resolves `auto`. A dataset's first job decides, so that all nodes use one precision.

    `marker` is a directory with one file, so the rename fails if another job created it first.
    """
    if not marker.exists():
        from capmill.runtime.device import select_device, select_precision

        device = select_device(device_name)
        marker.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=marker.parent) as temporary_directory, suppress(OSError):
            (temporary_marker := Path(temporary_directory, marker.name)).mkdir()
            (temporary_marker / select_precision("auto", device)).touch()
            temporary_marker.rename(marker)
    return "bfloat16" if (marker / "bfloat16").exists() else "float32"
