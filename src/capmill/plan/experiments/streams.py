"""Which streams an experiment reads, and whether its model and its search can use them."""

import os
from collections.abc import Sequence

from capmill.features.spec import FeatureSpec
from capmill.runtime.errors import CapmillError, make_unknown_name_error
from capmill.settings.base import NetworkSettings
from capmill.settings.config import Config
from capmill.settings.experiment import Experiment, ExperimentOptions
from capmill.settings.features import Stream
from capmill.settings.registry import Kind, get_backbone_entry

# Every feature set offers these two streams. This is the only place where a name decides anything.
_STANDARD_STREAMS: dict[str, Kind] = {"category": "category", "audio": "sound"}


class InapplicableExperimentError(CapmillError):
    """The experiment is sound, but this dataset lacks something that it needs."""


def choose_streams(
    config: Config,
    name: str,
    options: ExperimentOptions,
    network: NetworkSettings,
    set_name: str,
    points: int,
) -> dict[str, Stream]:
    """Each with its weights, its points and its kind decided."""
    features, family = config.feature_sets[set_name], network.family
    available = (
        features.streams | features.models.get(family, {}) | features.models.get(options.model, {})
    )
    # The category comes from the experiment's motion backbone if that can tell it, or else the set's.
    motion = options.backbones.get("motion")
    if not (motion and motion.backbone and get_backbone_entry(motion.backbone).classifies):
        motion = available.get("motion")
    standard = {"audio": Stream(backbone="audio")}
    if motion and motion.backbone:
        standard["category"] = motion.model_copy(update={"kind": None})
    available = standard | available | options.backbones
    for stream in options.backbones.keys() - set(options.streams):
        raise make_unknown_name_error("stream under `backbones`:", stream, options.streams)
    known = {stream for other in config.feature_sets.values() for stream in other.streams}
    for stream in options.streams:
        if stream not in available:
            raise (
                InapplicableExperimentError
                if stream in known | _STANDARD_STREAMS.keys()
                else CapmillError
            )(
                f"'{name}' reads the stream '{stream}', but the feature set '{set_name}' offers "
                f"only {', '.join(available)}. List what it should read under `streams`, in the "
                f"experiment or in the dataset's recipe for {family or options.model}."
            )
    streams = {key: _resolve_stream(config, key, available[key], points) for key in options.streams}
    # A model that reads no vectors has such streams only for its search, which may not want them.
    search = options.search
    is_unused = "vectors" not in network.reads and not (
        search.neighbours or search.uses_frame_match
    )
    return {key: s for key, s in streams.items() if not (is_unused and s.kind == "vectors")}


def _resolve_stream(config: Config, name: str, stream: Stream, points: int) -> Stream:
    if stream.backbone is None:
        kind = stream.kind or ("sound" if _STANDARD_STREAMS.get(name) == "sound" else "vectors")
    elif "category" in (stream.kind, _STANDARD_STREAMS.get(name)):
        kind = "category"
    else:
        kind = get_backbone_entry(stream.backbone).kind
    path = stream.weights or config.weights.get(stream.backbone or "")
    weights = path and os.path.expanduser(path)
    return stream.model_copy(
        update={"weights": weights, "points": stream.points or points, "kind": kind}
    )


def to_stream_settings(source: FeatureSpec) -> Stream:
    """The settings that give a finished model's stream again."""
    if source.weights is None:
        return Stream(files=source.files, points=source.points, kind=source.kind)
    return Stream(
        backbone=source.backbone,
        weights=source.weights.path,
        revision=source.weights.revision,
        points=source.points,
        kind=source.kind,
    )


def check_streams(name: str, experiment: Experiment, members: Sequence[Experiment]) -> None:
    def make_error(problem: str) -> InapplicableExperimentError:
        return InapplicableExperimentError(f"The experiment '{name}' {problem}.")

    search, reads = experiment.search, experiment.network.reads
    own = list(experiment.streams.values())
    pooled = own + [stream for member in members for stream in member.streams.values()]
    if not any(stream.kind in reads for stream in own):
        raise make_error(f"needs a stream of {' or '.join(reads)}. List one under `streams`")
    for key, stream in experiment.streams.items():
        if stream.kind not in (*reads, "vectors"):
            raise make_error(f"cannot use the stream '{key}', which holds {stream.kind}")
        if stream.backbone is None:
            continue
        entry = get_backbone_entry(stream.backbone)
        if stream.kind == "category" and not entry.classifies:
            raise make_error(
                f"reads the category, but {stream.backbone} predicts no Kinetics-400 class. Name a "
                "backbone that does for `category`, or leave it out of `streams`"
            )
        if (stream.points or 0) % entry.points_multiple:
            raise make_error(
                f"uses {stream.backbone}, which needs a multiple of {entry.points_multiple} "
                f"`points`, not {stream.points}"
            )
    if search.rerank and not search.uses_consensus:
        raise make_error(
            "has `rerank`, which reorders a consensus. Set `search.samples` or `neighbours` too"
        )
    if members and not search.uses_consensus:
        raise make_error("has a `pool`, which a consensus chooses from. Set `search.samples` too")
    if search.neighbours and all(stream.kind in ("tokens", "pixels") for stream in pooled):
        raise make_error("has no stream of vectors to find `neighbours` by. Add one, or a `pool`")
    if search.uses_frame_match and not any(
        stream.backbone and get_backbone_entry(stream.backbone).matches_text for stream in pooled
    ):
        raise make_error(
            "reranks with an image-text model, but reads none. Use the `modern` features, or set "
            "`search.rerank_weight: 0`"
        )
