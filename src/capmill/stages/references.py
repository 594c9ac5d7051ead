"""The vectors of a dataset's frames and references, which every run's meaning is scored against."""

import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from capmill.datasets.corpus import read_corpus
from capmill.datasets.problems import raise_errors
from capmill.datasets.validation import MISSING, check_absent_clips
from capmill.evaluation.metrics.meaning import BACKBONE, POINTS, compute_clip_vector
from capmill.evaluation.results import ReferenceEmbeddings
from capmill.features.index import FeatureIndex, Manifest
from capmill.features.reader import FeatureReader
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import AllowMissing
from capmill.settings.features import Stream
from capmill.settings.machine import Machine
from capmill.settings.registry import get_backbone_path
from capmill.stages.features import compute_stream_tag, require_extraction
from capmill.storage.files import write_atomically

_TEXT_GFLOPS = 11  # for one caption in SigLIP's text tower
verify_output = ReferenceEmbeddings.read


class ReferencesSpec(Spec):
    corpus: Input[Path]
    manifests: Input[list[Path]]  # of one stream
    allow_missing: AllowMissing


def plan_job(plan: Plan, dataset: str) -> JobDefinition:
    settings = plan.catalogue.get_dataset(dataset)
    if not settings.videos:
        raise CapmillError(
            f"`meaning` compares captions with frames, but '{dataset}' names no `videos`."
        )
    # The same stream as in the `modern` features, so that the two share the store.
    weights = plan.config.weights.get(BACKBONE)
    precision = plan.config.feature_sets["modern"].precision
    stream = Stream(
        backbone=BACKBONE,
        weights=weights and os.path.expanduser(weights),
        points=POINTS,
        kind="vectors",
    )
    streams = {compute_stream_tag(stream, precision): stream}
    spec = ReferencesSpec(
        corpus=plan.require("corpus", dataset=dataset),
        manifests=require_extraction(plan, dataset, streams, POINTS, precision, held_out=True),
        allow_missing=settings.allow_missing,
    )
    return JobDefinition(
        spec, estimate_embedding_cost(plan, dataset, texts_a_clip=20), [get_backbone_path(BACKBONE)]
    )


def estimate_embedding_cost(plan: Plan, dataset: str, texts_a_clip: int) -> costs.Cost:
    summary = plan.summarise_dataset(dataset)
    texts = texts_a_clip * summary.held_out
    return costs.estimate_text_cost(summary) + costs.Cost(
        _TEXT_GFLOPS * texts, 10, 4000 + summary.clips / 10
    )


def run_job(spec: ReferencesSpec, threads: int) -> None:
    from capmill.features.text_vectors import embed_texts

    corpus, manifests = read_corpus(spec.corpus), [Manifest.read(path) for path in spec.manifests]
    index = FeatureIndex(
        streams=manifests[0].streams,
        entries={clip: found for part in manifests for clip, found in part.entries.items()},
        footage={clip: found for part in manifests for clip, found in part.footage.items()},
        manifests=[],
        left_out=[],
        damaged={},
    )
    unusable = {clip: reason for part in manifests for clip, reason in part.unusable.items()}
    held_out = corpus.get_held_out_clips()
    absent = {c.id: unusable.get(c.id, MISSING) for c in held_out if c.id not in index.entries}
    raise_errors(check_absent_clips(corpus, absent, spec.allow_missing))
    ((stream, source),) = index.streams.items()
    clips = [clip for clip in held_out if clip.id not in absent]
    texts = embed_texts((text for clip in clips for text in clip.captions), source, threads)
    reader = FeatureReader(index, corpus, Machine.from_environment().features_directory)
    arrays = {
        "clips": np.stack([compute_clip_vector(reader.read(clip, stream)) for clip in clips]),
        "references": np.stack([texts[text] for clip in clips for text in clip.captions]),
    }
    with write_atomically(ReferenceEmbeddings.get_vectors_path(spec.out)) as partial:
        partial.write_bytes(save(arrays))
    ReferenceEmbeddings(
        source=source, counts={clip.id: len(clip.captions) for clip in clips}
    ).write(spec.out)
