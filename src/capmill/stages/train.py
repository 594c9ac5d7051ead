"""Train one seed."""

from pathlib import Path

from capmill.models.card import read_card
from capmill.plan import costs
from capmill.plan.experiments.streams import InapplicableExperimentError
from capmill.plan.fingerprint import compute_files_fingerprint
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.numerics import compute_code_ids
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.experiment import Architecture
from capmill.settings.registry import get_model_path
from capmill.settings.training import TrainingSettings
from capmill.stages.model import compute_external_digest, locate_model

verify_output = read_card


class TrainSpec(Spec):
    corpus: Input[Path]
    vocabulary: Input[Path]
    features: Input[Path]
    starting_model: Input[Path | None]  # if the workflow builds it
    start_from: Path | None  # wherever it comes from
    dataset: str
    experiment: str
    architecture: Architecture
    training: TrainingSettings
    seed: int
    code: str  # stands for the code that computes the weights; see plan/numerics.py
    release_code: str | None  # the value of `code` under which release 0.2 trained the same model
    allow_copies: bool


def plan_job(plan: Plan, dataset: str, experiment: str, seed: str) -> JobDefinition:
    resolved = plan.resolver.resolve_model(dataset, experiment)
    summary = plan.summarise_dataset(dataset)
    features = plan.require("gather", dataset=dataset, experiment=experiment)
    if not resolved.is_trained:
        raise CapmillError(
            f"The experiment '{experiment}' is a pretrained model, with no training."
        )
    if missing_splits := {"train", "val"} - summary.splits:
        raise InapplicableExperimentError(
            f"'{experiment}' needs training and validation clips, and '{dataset}' has no "
            f"{' or '.join(sorted(missing_splits))} split. Give it one, or set `split: seeded`. To score a "
            "finished model on it, write an experiment with `trained`."
        )
    built, directory = None, None
    if resolved.training.start_from:
        built, directory = locate_model(plan, resolved.training.start_from, int(seed))
    code_id, release_code = compute_code_ids(resolved.model)
    spec = TrainSpec(
        corpus=plan.require("corpus", dataset=dataset),
        vocabulary=plan.require("vocabulary", dataset=dataset, experiment=experiment),
        features=features,
        starting_model=built,
        start_from=directory,
        dataset=dataset,
        experiment=experiment,
        architecture=Architecture(model=resolved.model, network=resolved.network),
        training=resolved.training,
        seed=int(seed),
        code=code_id,
        release_code=release_code,
        allow_copies=plan.catalogue.get_dataset(dataset).allow_copies,
    )
    watched = [
        compute_files_fingerprint(resolved.training.glove, "GloVe's vectors"),
        compute_external_digest(built, directory),
    ]
    return JobDefinition(
        spec,
        costs.estimate_training_cost(resolved, summary),
        [get_model_path(resolved.model)],
        watched,
    )


def run_job(spec: TrainSpec, threads: int) -> None:
    from capmill.training.job import run_training

    run_training(spec, threads)
