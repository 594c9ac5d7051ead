"""One experiment's result: its runs' scores together, with all that is needed to repeat them."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from capmill.datasets.corpus import Corpus, read_corpus
from capmill.evaluation.metrics.meaning import MEANING
from capmill.evaluation.metrics.scoring import choose_main_metric
from capmill.evaluation.report.papers import list_paper_differences
from capmill.evaluation.report.runs import compare_runs, stack_statistics
from capmill.evaluation.report.terminal import format_result
from capmill.evaluation.results import (
    Baseline,
    CheckReport,
    DataSummary,
    Meaning,
    Rerankers,
    Result,
    Run,
    RunMeaning,
    RunScores,
    describe_model_labels,
)
from capmill.evaluation.significance import summarise_runs
from capmill.features.index import ExcludedClip, FeatureIndex
from capmill.models.card import read_card, read_pooled_cards, read_pooled_streams
from capmill.models.outputs import Explanations
from capmill.plan import costs
from capmill.plan.experiments.resolver import get_builtin_resolver
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import escape_control_characters
from capmill.settings.experiment import Experiment, Predictions
from capmill.settings.registry import get_backbone_entry
from capmill.stages.search import SearchSpec, require_captions
from capmill.stages.vocabulary import require_optional_vocabulary
from capmill.storage.files import Json, compute_digest
from capmill.storage.records import FrozenModel
from capmill.text.words import is_english

_NOTED_PROBLEMS = ("leak", "wrong-size", "retrieval-split")
verify_output = Result.read


class RunFiles(FrozenModel):
    seed: int
    model: Path | None
    captions: Path
    words: Path
    scores: Path


class ResultSpec(Spec):
    corpus: Input[Path]
    check: Input[Path | None]
    vocabulary: Input[Path | None]
    features: Input[Path | None]
    scores: Input[list[Path]]
    baseline_scores: Input[list[Path]]
    meanings: Input[list[Path]] = []  # for each run, if the dataset asks for them
    baseline_meanings: Input[list[Path]] = []
    runs: list[RunFiles]
    dataset: str
    experiment: str
    baseline: str | None
    settings: Json  # as the result states them
    family: str | None  # of a model that was trained here, for the comparison with its paper
    paper_recipes: dict[str, Json]  # by benchmark: the settings of the nearest shipped experiment
    reference_model: str | None = None


def plan_job(plan: Plan, dataset: str, experiment: str) -> JobDefinition:
    resolved = plan.resolver.resolve_experiment(dataset, experiment)
    baseline = plan.catalogue.get_definition(experiment).baseline
    runs, has_model = (
        _require_runs(plan, dataset, experiment),
        not isinstance(resolved, Predictions),
    )
    spec = ResultSpec(
        corpus=plan.require("corpus", dataset=dataset),
        check=plan.require("check", dataset=dataset) if has_model else None,
        vocabulary=require_optional_vocabulary(plan, dataset, experiment),
        features=plan.require("gather", dataset=dataset, experiment=experiment)
        if has_model
        else None,
        scores=[run.scores for run in runs],
        baseline_scores=[run.scores for run in _require_runs(plan, dataset, baseline)]
        if baseline
        else [],
        meanings=_require_meanings(plan, dataset, experiment),
        baseline_meanings=_require_meanings(plan, dataset, baseline) if baseline else [],
        runs=runs,
        dataset=dataset,
        experiment=experiment,
        baseline=baseline,
        settings=resolved.to_dict(),
        family=resolved.network.family if isinstance(resolved, Experiment) else None,
        paper_recipes=_get_paper_recipes(plan, experiment, resolved)
        if isinstance(resolved, Experiment)
        else {},
        reference_model=_get_reference_model(plan, dataset),
    )
    return JobDefinition(spec, costs.estimate_text_cost(plan.summarise_dataset(dataset)))


def _get_reference_model(plan: Plan, dataset: str) -> str | None:
    settings = plan.catalogue.get_dataset(dataset)
    if not (settings.collection and settings.labels == "model"):
        return None
    return plan.config.collections[settings.collection].model or "the pretrained model"


def _require_runs(plan: Plan, dataset: str, experiment: str) -> list[RunFiles]:
    runs = []
    for seed in plan.resolver.resolve_experiment(dataset, experiment).seeds:
        captions = require_captions(plan, dataset, experiment, seed)
        runs.append(
            RunFiles(
                seed=seed,
                model=captions.directory if isinstance(captions, SearchSpec) else None,
                captions=captions.out,
                words=captions.words,
                scores=plan.require("score", dataset=dataset, experiment=experiment, seed=seed),
            )
        )
    return runs


def _require_meanings(plan: Plan, dataset: str, experiment: str) -> list[Path]:
    if not plan.catalogue.get_dataset(dataset).meaning:
        return []
    seeds = plan.resolver.resolve_experiment(dataset, experiment).seeds
    return [
        plan.require("meaning", dataset=dataset, experiment=experiment, seed=seed) for seed in seeds
    ]


def _get_paper_recipes(plan: Plan, name: str, resolved: Experiment) -> dict[str, Json]:
    """Those of the nearest shipped experiment that is a row of a paper, as shipped."""
    rows = get_builtin_resolver().catalogue.list_rows("rsfd-paper", "vmsg-paper")
    lineage = [name, *plan.catalogue.get_definition(name).ancestors]
    unchanged = [n for n in lineage if plan.config.is_shipped(plan.catalogue.get_stated_name(n))]
    nearest_row = next((n for n in (*unchanged, resolved.network.family) if n in rows), None)
    return {
        dataset: get_builtin_resolver().resolve_model(dataset, nearest_row).to_dict()
        for dataset in ("msrvtt", "msvd")
        if nearest_row
    }


def run_job(spec: ResultSpec) -> None:
    from capmill.text.store import read_vocabulary

    corpus, scores = read_corpus(spec.corpus), [RunScores.read(path) for path in spec.scores]
    index = FeatureIndex.read(spec.features) if spec.features else None
    runs = [_build_run(*parts) for parts in zip_longest(spec.runs, scores, spec.meanings)]
    rerankers = _find_rerankers(spec.runs[0].model) if spec.runs[0].model else Rerankers()
    meaning = _summarise_meaning(spec, rerankers) if spec.meanings else None
    left_out = [
        *(index.left_out if index else []),
        *(
            ExcludedClip(video=clip, split=None, reason=reason)
            for clip, reason in corpus.left_out.items()
        ),
    ]
    problems = CheckReport.read(spec.check).problems if spec.check else corpus.problems
    notes = [
        *(marker for run in runs[:1] if run.training for marker in run.training.notes),
        *(marker for files in spec.runs for marker in Explanations.read(files.words).notes),
        *(index.notes if index else []),
        *_list_notes(corpus, runs, scores[0], left_out),
        *(problem.message for problem in problems if problem.kind in _NOTED_PROBLEMS),
    ]
    if spec.reference_model:
        notes.append(describe_model_labels(spec.reference_model))
    if meaning and (frameless_count := len(scores[0].clips) - meaning.clips):
        notes.append(
            f"The scores of meaning leave out {frameless_count:,} clips that have no frames."
        )
    baseline_runs = [RunScores.read(p) for p in spec.baseline_scores]
    validation_values = [run.validation for run in runs]
    digests = {
        "annotations": compute_digest(
            [(clip.id, clip.split, clip.captions) for clip in corpus.clips]
        )
    }
    result = Result(
        dataset=spec.dataset,
        experiment=spec.experiment,
        **summarise_runs(stack_statistics(scores)),
        validation=_compute_mean(validation_values) if all(validation_values) else None,
        meaning=meaning,
        split="test",
        clips=len(scores[0].clips),
        signature=scores[0].signature,
        baseline=Baseline(experiment=spec.baseline, test=compare_runs(scores, baseline_runs))
        if spec.baseline
        else None,
        wording=_compute_mean([run.wording.model_dump() for run in runs]),
        notes=list(dict.fromkeys(notes)),
        benchmark=corpus.benchmark,
        differences_from_paper=list_paper_differences(
            spec.family,
            corpus.benchmark,
            spec.settings,
            spec.paper_recipes.get(corpus.benchmark or ""),
            runs[0].training,
            list(index.footage.values()) if index else [],
        ),
        runs=runs,
        data=DataSummary(
            splits=corpus.count_splits(),
            seeded_split=corpus.seeded,
            left_out=left_out,
            damaged=index.damaged if index else {},
            vocabulary=read_vocabulary(spec.vocabulary)[1]["facts"] if spec.vocabulary else None,
        ),
        settings=spec.settings,
        backbones={name: s.model_dump(mode="json") for name, s in index.streams.items()}
        if index
        else {},
        rerankers=rerankers,
        main_metric=choose_main_metric(clip.captions for clip in corpus.clips),
        reference_model=spec.reference_model,
        digests=digests | ({"features": compute_digest(index.entries)} if index else {}),
    )
    result.write(spec.out)
    print(escape_control_characters(format_result(result, corpus)), file=sys.stderr)


def _build_run(files: RunFiles, scored: RunScores, meaning: Path | None) -> Run:
    card = read_card(files.model, verify=False) if files.model else None
    return Run(
        seed=files.seed,
        metrics=scored.metrics,
        validation=scored.validation.metrics if scored.validation else None,
        model=str(files.model) if files.model else None,
        model_digest=card.compute_digest() if card else None,
        captions=str(files.captions),
        scores=str(files.scores),
        meaning=str(meaning) if meaning else None,
        wording=scored.wording,
        training=card.training if card else None,
    )


def _find_rerankers(directory: Path) -> Rerankers:
    """Those of the models in its pool too, which chose the candidates that they offered."""
    cards = read_pooled_cards(directory).values()
    matching = (
        source.weights
        for source in read_pooled_streams(directory).values()
        if source.weights and get_backbone_entry(source.backbone).matches_text
    )
    return Rerankers(
        match=next(matching) if any(card.search.uses_frame_match for card in cards) else None,
        fluency=next((card.language_model for card in cards if card.language_model), None),
    )


def _summarise_meaning(spec: ResultSpec, rerankers: Rerankers) -> Meaning:
    runs, baseline_runs = (
        list(map(RunMeaning.read, p)) for p in (spec.meanings, spec.baseline_meanings)
    )
    validation_values = [run.validation.metrics for run in runs if run.validation]
    return Meaning(
        **summarise_runs(stack_statistics(runs), MEANING),
        validation=_compute_mean(validation_values)
        if len(validation_values) == len(runs)
        else None,
        clips=len(runs[0].clips),
        signature=runs[0].signature,
        model=runs[0].model,
        chose_captions=bool(rerankers.match and rerankers.match.backbone == runs[0].model.backbone),
        test=compare_runs(runs, baseline_runs, MEANING) if baseline_runs else None,
    )


def _compute_mean(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _compute_mean([value[key] for value in values]) for key in values[0]}
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _list_notes(
    corpus: Corpus, runs: list[Run], scores: RunScores, left_out: list[ExcludedClip]
) -> list[str]:
    notes = []
    if left_out:
        notes.append(f"Videos left out: {len(left_out):,}. They are named under data.left_out.")
    for run in runs:
        if len(scores.clips) > 2 and run.wording.commonest > 0.5:
            notes.append(
                f"Seed {run.seed} has collapsed: {run.wording.commonest:.0%} of its captions are the "
                "same sentence. It needs more data, more epochs, or features that tell the videos apart."
            )
    for split, scored in (("val", scores.validation), ("test", scores)):
        if scored and len(scored.clips) == 1:
            notes.append(
                f"The {split} split has one video, and the CIDEr of a single video is always 0."
            )
    if not is_english([caption for clip in corpus.clips for caption in clip.captions]):
        notes.append(
            "The captions do not look English. METEOR's stems, synonyms and paraphrases and the "
            "tokenizer's rules assume English; BLEU-4, ROUGE-L and CIDEr only compare tokens."
        )
    return notes
