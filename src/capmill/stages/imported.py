"""Copy one stream of features that the user owns into the store."""

from pathlib import Path

from capmill.datasets.corpus import read_corpus
from capmill.features.imported import import_features, list_feature_files
from capmill.features.index import ClipMetadata, Manifest
from capmill.features.spec import FeatureSpec
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan, Stage
from capmill.plan.spec import Gate, Spec
from capmill.runtime.progress import Progress
from capmill.settings.features import Stream
from capmill.settings.machine import Machine
from capmill.settings.registry import Kind
from capmill.storage.features import IMPORTED_DIRECTORY
from capmill.storage.files import compute_stat_digest
from capmill.storage.projects import register_project


class ImportedSpec(Spec):
    corpus: Gate
    tag: str
    files: tuple[str, ...]
    kind: Kind
    points: int


def require_import(plan: Plan, dataset: str, tag: str, stream: Stream) -> Path:
    if (output := Stage("imported").output.format(dataset=dataset, streams=tag)) in plan.jobs:
        return Path(output)
    data = plan.summarise_dataset(dataset)
    spec = ImportedSpec(
        corpus=plan.require("corpus", dataset=dataset),
        tag=tag,
        files=stream.files,
        kind=stream.kind,
        points=stream.points,
    )
    watched = [compute_stat_digest(path for _, path in list_feature_files(stream.files)), data.ids]
    cost = costs.estimate_text_cost(data) + costs.estimate_probing_cost(data.clips)
    return plan.add(
        "imported", JobDefinition(spec, cost, watched=watched), dataset=dataset, streams=tag
    )


def run_job(spec: ImportedSpec) -> None:
    machine, clips = Machine.from_environment(), read_corpus(spec.corpus).clips
    register_project(machine.cache_directory)
    keys, unusable, progress = {}, {}, Progress("importing", "clips", len(clips))
    for clip, key, reason in import_features(
        machine.features_directory, spec.files, spec.kind, clips
    ):
        progress.advance()
        if key:
            keys[clip.id] = key
        else:
            unusable[clip.id] = f"its features in {spec.files[0]} are {reason}"
    Manifest(
        made_from=spec.digest,
        streams={spec.tag: FeatureSpec(files=spec.files, points=spec.points, kind=spec.kind)},
        entries={clip: {spec.tag: f"{IMPORTED_DIRECTORY}/{key}"} for clip, key in keys.items()},
        footage={clip: ClipMetadata(content=key) for clip, key in keys.items()},
        unusable=unusable,
    ).write(spec.out)
