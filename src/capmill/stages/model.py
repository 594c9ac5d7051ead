"""Assemble a model directory: a trained or a pretrained model, its members, and what its search needs."""

from pathlib import Path

from capmill.datasets.corpus import read_corpus
from capmill.features.index import FeatureIndex, PinnedWeights
from capmill.features.reader import FeatureReader
from capmill.features.spec import Weights
from capmill.inference.decoding.neighbours import (
    CAPTIONS_FILE,
    Neighbours,
    select_comparable_streams,
)
from capmill.models.card import CARD_FILE, ModelCard, read_card
from capmill.models.directory import finish_model_directory
from capmill.plan import costs
from capmill.plan.experiments.resolver import WorkflowModel
from capmill.plan.experiments.streams import InapplicableExperimentError
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.settings.machine import Machine
from capmill.settings.registry import get_model_path
from capmill.settings.search import SearchSettings
from capmill.stages.weights import require_weights
from capmill.storage.files import Json, copy_directory, write_atomically
from capmill.text.words import is_english

# What `search.fluency_weight` consults.
LANGUAGE_MODEL = Weights(
    hub="distilbert/distilgpt2", revision="2290a62682d06624634c1f46a6ad5be0f47f38aa"
)
verify_output = read_card


class ModelSpec(Spec):
    corpus: Input[Path]
    features: Input[Path]
    trained: Input[Path | None]  # None for a pretrained model as it is
    members: Input[dict[str, Path]]
    language_model: Input[Path | None]
    model: str
    network: Json
    search: SearchSettings


def plan_job(plan: Plan, dataset: str, experiment: str, seed: str) -> JobDefinition:
    resolved = plan.resolver.resolve_model(dataset, experiment)
    run = {"dataset": dataset, "seed": seed}
    if resolved.search.uses_consensus and "train" not in plan.summarise_dataset(dataset).splits:
        raise InapplicableExperimentError(
            f"The consensus of '{experiment}' needs training captions, and '{dataset}' has none."
        )
    spec = ModelSpec(
        corpus=plan.require("corpus", dataset=dataset),
        features=plan.require("gather", dataset=dataset, experiment=experiment),
        trained=plan.require("train", experiment=experiment, **run)
        if resolved.is_trained
        else None,
        members={
            member: plan.require("model", experiment=member, **run) for member in resolved.pool
        },
        language_model=require_weights(plan, LANGUAGE_MODEL)
        if resolved.search.uses_fluency
        else None,
        model=resolved.model,
        network=resolved.network.to_dict(),
        search=resolved.search,
    )
    return JobDefinition(
        spec,
        costs.estimate_text_cost(plan.summarise_dataset(dataset)),
        [get_model_path(resolved.model)],
    )


def locate_model(plan: Plan, stated: str, seed: int) -> tuple[Path | None, Path]:
    """The directory if the workflow builds it (else None), and the directory in either case."""
    origin = plan.resolver.locate_model(stated, seed)
    if not isinstance(origin, WorkflowModel):
        return None, origin
    seed = seed if origin.seed is None else origin.seed
    path = plan.require("model", dataset=origin.dataset, experiment=origin.experiment, seed=seed)
    return path, path


def compute_external_digest(built: Path | None, directory: Path | None) -> str | None:
    return read_card(directory).compute_digest() if directory and not built else None


def run_job(spec: ModelSpec) -> None:
    index, language_model = FeatureIndex.read(spec.features), None
    trained = read_card(spec.trained) if spec.trained else None
    with write_atomically(spec.out) as directory:
        directory.mkdir()
        if spec.trained:
            copy_directory(spec.trained, directory)
        for name, member in spec.members.items():
            copy_directory(member, directory / name)
            # The pool's card gives the notice for all, and its digest must not depend on one.
            if (member_card := read_card(member, verify=False)).notice:
                member_card.model_copy(update={"notice": None}).write(directory / name / CARD_FILE)
        if spec.search.uses_consensus:
            corpus = read_corpus(spec.corpus)
            clips = index.list_usable_clips(corpus, "train")
            streams = select_comparable_streams(index.streams) if spec.search.neighbours else []
            reader = FeatureReader(index, corpus, Machine.from_environment().features_directory)
            features = (reader.read_clip(clip, streams) for clip in clips)
            Neighbours.from_clips(features, streams, [clip.captions for clip in clips]).save(
                directory
            )
            if spec.language_model and is_english(
                [text for clip in clips for text in clip.captions]
            ):
                language_model = PinnedWeights.read(spec.language_model).weights
        card = ModelCard(
            model=spec.model,
            network=spec.network,
            streams={name: source for name, source in index.streams.items() if "/" not in name},
            search=spec.search,
            training=trained.training if trained else None,
            state=trained.state if trained else {},
            members=list(spec.members),
            language_model=language_model,
            notice=_describe_training_captions(directory),
        )
        finish_model_directory(directory, card)


def _describe_training_captions(directory: Path) -> str | None:
    names = sorted(
        path.relative_to(directory).as_posix() for path in directory.rglob(CAPTIONS_FILE)
    )
    if not names:
        return None
    return (
        f"This folder contains the training captions, in {', '.join(names)}. "
        "Sharing the folder shares those captions."
    )
