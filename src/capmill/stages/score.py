"""Score one run's captions against the references."""

from pathlib import Path

from capmill.datasets.corpus import read_corpus
from capmill.datasets.predictions import reject_predictions_in_directories
from capmill.evaluation.metrics.meteor import MeteorAligner
from capmill.evaluation.metrics.per_clip import format_per_clip_csv
from capmill.evaluation.metrics.scoring import Scores, score_captions
from capmill.evaluation.metrics.wording import compute_wording_statistics
from capmill.evaluation.results import (
    RunScores,
    SplitScores,
)
from capmill.models.outputs import read_coco_captions
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.stages.search import require_captions
from capmill.stages.vocabulary import require_optional_vocabulary
from capmill.storage.files import write_text

verify_output = RunScores.read


class ScoreSpec(Spec):
    corpus: Input[Path]
    vocabulary: Input[Path | None]  # None where the dataset has no training captions
    captions: Input[Path]
    validation: Input[Path]

    @property
    def per_clip(self) -> Path:
        return self.out.with_suffix(".csv")


def plan_job(plan: Plan, dataset: str, experiment: str, seed: str) -> JobDefinition:
    # Any experiment's predictions among the references would change every experiment's scores.
    paths = [path for entry in plan.resolver.entries.values() for path in entry.predictions]
    reject_predictions_in_directories(plan.catalogue.get_dataset(dataset), paths)
    captions = require_captions(plan, dataset, experiment, seed)
    spec = ScoreSpec(
        corpus=plan.require("corpus", dataset=dataset),
        vocabulary=require_optional_vocabulary(plan, dataset, experiment),
        captions=captions.out,
        validation=captions.validation,
    )
    return JobDefinition(spec, costs.estimate_scoring_cost(plan.summarise_dataset(dataset)))


def run_job(spec: ScoreSpec) -> None:
    from capmill.text.store import read_vocabulary

    with MeteorAligner() as aligner:  # first, so that it starts while the corpus is read
        corpus = read_corpus(spec.corpus)
        captions, validation_values = (
            read_coco_captions(spec.captions),
            read_coco_captions(spec.validation),
        )
        references = {
            split: {clip.id: clip.captions for clip in corpus.get_split(split)}
            for split in ("val", "test")
        }
        test = score_captions(captions, references["test"], "test", aligner)
        validation = (
            score_captions(validation_values, references["val"], "val", aligner)
            if validation_values
            else None
        )
    training = [caption for clip in corpus.get_split("train") for caption in clip.captions]
    vocabulary = read_vocabulary(spec.vocabulary)[0] if spec.vocabulary else None
    write_text(spec.per_clip, format_per_clip_csv(captions, test))
    RunScores(
        **dict(_to_split_scores(test)),
        wording=compute_wording_statistics(captions, references["test"], training, vocabulary),
        validation=_to_split_scores(validation) if validation else None,
    ).write(spec.out)


def _to_split_scores(scores: Scores) -> SplitScores:
    return SplitScores(
        metrics=scores.metrics,
        signature=scores.signature,
        clips=scores.clips,
        statistics=scores.statistics.tolist(),
    )
