"""Join the manifests into one index, and check for missing features and leaked clips."""

from collections import Counter, defaultdict
from pathlib import Path

from capmill.datasets.corpus import Corpus, read_corpus
from capmill.datasets.problems import raise_errors
from capmill.datasets.validation import MISSING, check_absent_clips
from capmill.features.copies import find_copies
from capmill.features.index import ClipMetadata, ExcludedClip, FeatureIndex, Manifest
from capmill.features.reader import FeatureReader
from capmill.features.spec import FeatureSpec
from capmill.models.card import read_pooled_streams
from capmill.plan import costs
from capmill.plan.experiments.resolver import WorkflowModel
from capmill.plan.experiments.streams import InapplicableExperimentError, to_stream_settings
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.runtime.progress import log
from capmill.settings.dataset import AllowMissing
from capmill.settings.experiment import Experiment, ReusedModel
from capmill.settings.features import FeaturePrecision, Stream
from capmill.settings.machine import Machine
from capmill.stages.features import compute_stream_tag, require_extraction
from capmill.stages.imported import require_import
from capmill.video.workers import WorkerPool


class GatherSpec(Spec):
    corpus: Input[Path]
    check: Input[Path]
    manifests: Input[list[Path]]
    streams: dict[str, str]  # each name's tag
    held_out: bool  # whether only the validation and test clips are required
    allow_missing: AllowMissing
    allow_copies: bool


def plan_job(plan: Plan, dataset: str, experiment: str) -> JobDefinition:
    streams = resolve_streams(plan, dataset, experiment)
    settings = plan.catalogue.get_dataset(dataset)
    tags = {name: compute_stream_tag(*streams_by_name) for name, streams_by_name in streams.items()}
    resolved = plan.resolver.resolve_experiment(dataset, experiment)
    # A `trained` row keeps the training clips: its test clips are checked for copies of them.
    held_out = isinstance(resolved, Experiment) and not resolved.reads_training_clips
    manifests, groups = [], defaultdict[tuple[int, FeaturePrecision], dict[str, Stream]](dict)
    for name, (stream, precision) in streams.items():
        if stream.files:
            manifests.append(require_import(plan, dataset, tags[name], stream))
        elif not settings.videos:
            raise CapmillError(
                f"'{experiment}' computes features, but '{dataset}' names no `videos`."
            )
        else:
            groups[stream.points or 0, precision][tags[name]] = stream
    for (points, precision), group in groups.items():
        manifests += require_extraction(
            plan, dataset, dict(sorted(group.items())), points, precision, held_out
        )
    spec = GatherSpec(
        corpus=plan.require("corpus", dataset=dataset),
        check=plan.require("check", dataset=dataset),
        manifests=list(dict.fromkeys(manifests)),
        streams=tags,
        held_out=held_out,
        allow_missing=settings.allow_missing,
        allow_copies=settings.allow_copies,
    )
    data = plan.summarise_dataset(dataset)
    return JobDefinition(
        spec, costs.estimate_text_cost(data) + costs.estimate_probing_cost(data.clips / 5)
    )


def resolve_streams(
    plan: Plan, dataset: str, name: str
) -> dict[str, tuple[Stream, FeaturePrecision]]:
    """All that an experiment's model reads. A pooled model's streams are named MEMBER/STREAM."""
    resolved = plan.resolver.resolve_experiment(dataset, name)
    if isinstance(resolved, Experiment):
        return {key: (stream, resolved.precision) for key, stream in resolved.streams.items()} | {
            f"{member}/{key}": streams_by_name
            for member in resolved.pool
            for key, streams_by_name in resolve_streams(plan, dataset, member).items()
        }
    if not isinstance(resolved, ReusedModel):
        raise CapmillError(f"The experiment '{name}' holds captions, and reads no features.")
    if isinstance(origin := plan.resolver.locate_model(resolved.trained), WorkflowModel):
        streams_by_name = resolve_streams(plan, origin.dataset, origin.experiment)
    else:
        streams_by_name = {
            key: (to_stream_settings(s), s.precision)
            for key, s in read_pooled_streams(origin).items()
        }
    return {
        key: (_adapt_imported_stream(plan, dataset, key, s), p)
        for key, (s, p) in streams_by_name.items()
    }


def _adapt_imported_stream(plan: Plan, dataset: str, name: str, stream: Stream) -> Stream:
    """The files that a model's stream was imported from hold another dataset's clips."""
    if not stream.files:
        return stream
    name, features = name.rpartition("/")[2], plan.catalogue.get_dataset(dataset).features
    available = (
        plan.config.feature_sets[features].streams if features in plan.config.feature_sets else {}
    )
    if name not in available or not available[name].files:
        raise InapplicableExperimentError(
            f"The model's stream '{name}' was imported from files. To use it on '{dataset}', import "
            f"the same kind of features under that name in the feature set '{features}'."
        )
    return stream.model_copy(update={"files": available[name].files})


def run_job(spec: GatherSpec) -> None:
    corpus, manifests = read_corpus(spec.corpus), [Manifest.read(path) for path in spec.manifests]
    sources: dict[str, FeatureSpec] = {}
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    footage: dict[str, ClipMetadata] = {}
    stream_counts: Counter[str] = Counter()  # how many streams each clip has
    for manifest in manifests:
        for tag, source in manifest.streams.items():
            if sources.setdefault(tag, source) != source:
                raise CapmillError(
                    f"The shards of {source.backbone} were computed with different weights or "
                    "precisions. Run again with `--forcerun features`."
                )
        for clip, stored in manifest.entries.items():
            entries[clip] |= stored
            stream_counts[clip] += len(manifest.streams)
        # A video's metadata takes precedence over that of imported features.
        footage |= {c: f for c, f in manifest.footage.items() if f.rate or c not in footage}
    unusable = {clip: why for manifest in manifests for clip, why in manifest.unusable.items()}
    required = corpus.get_held_out_clips() if spec.held_out else corpus.clips
    absent = {
        c.id: unusable.get(c.id, MISSING) for c in required if stream_counts[c.id] < len(sources)
    }
    raise_errors(check_absent_clips(corpus, absent, spec.allow_missing))
    for name, reason in absent.items():
        log.warning(f"Left out {name}: {reason}")
    usable_ids = [clip.id for clip in required if clip.id not in absent]
    index = FeatureIndex(
        streams={name: sources[tag] for name, tag in spec.streams.items()},
        entries={
            clip: {
                name: entries[clip][tag]
                for name, tag in spec.streams.items()
                if tag in entries[clip]
            }
            for clip in usable_ids
        },
        footage={clip: footage[clip] for clip in usable_ids},
        manifests=[str(path) for path in spec.manifests],
        left_out=[
            ExcludedClip(video=clip.id, split=clip.split, reason=absent[clip.id])
            for clip in corpus.clips
            if clip.id in absent
        ],
        damaged={
            clip: faults for manifest in manifests for clip, faults in manifest.damaged.items()
        },
    )
    notes = _check_copies(corpus, index, allowed=spec.allow_copies or corpus.benchmark is not None)
    index.model_copy(update={"notes": notes}).write(spec.out)


def _check_copies(corpus: Corpus, index: FeatureIndex, allowed: bool) -> list[str]:
    """A remuxed or re-encoded copy has other bytes, so it is detected by its features."""
    visual_streams = [
        name for name, source in index.streams.items() if source.kind in ("vectors", "tokens")
    ]
    if not visual_streams:
        return []
    machine = Machine.from_environment()
    training = index.list_usable_clips(corpus, "train")
    test = index.list_usable_clips(corpus, "test")
    reader = FeatureReader(index, corpus, machine.features_directory)
    with WorkerPool(1, machine.video_seconds) as workers:
        pairs = find_copies(
            training, test, lambda clip: reader.read(clip, visual_streams[0]), workers
        )
    if not pairs:
        return []
    pair_list = format_truncated_list(
        [f"{original.id} (train) = {copy.id} (test)" for original, copy in pairs]
    )
    message = f"Test clips that look the same as training clips ({len(pairs):,}): {pair_list}."
    if not allowed:
        raise CapmillError(
            f"{message} Remove one of each pair, or put both in one split. If they are different "
            "clips after all, set `allow_copies: true` for the dataset."
        )
    log.warning(f"Warning: {message}")
    return [message]
