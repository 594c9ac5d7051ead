"""Take a run's captions from a file that was made elsewhere."""

import os

from capmill.datasets.corpus import read_corpus
from capmill.datasets.predictions import match_predictions, reject_shared_columns
from capmill.datasets.problems import raise_errors
from capmill.models.outputs import Explanations, Word, read_coco_captions, write_coco_captions
from capmill.plan import costs
from capmill.plan.fingerprint import compute_files_fingerprint
from capmill.plan.graph import JobDefinition, Plan
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.settings.experiment import Predictions
from capmill.stages.search import CaptionsSpec

_COLUMN_HINT = "In an experiment, choose columns with `column: NAME` and `id_column: NAME`."
verify_output = read_coco_captions


class PredictionsSpec(CaptionsSpec):
    file: str
    column: str | None
    id_column: str | None
    allow_missing: bool


def plan_job(plan: Plan, dataset: str, experiment: str, seed: str) -> JobDefinition:
    resolved = plan.resolver.resolve_experiment(dataset, experiment)
    assert isinstance(resolved, Predictions)
    if int(seed) not in resolved.seeds:
        raise CapmillError(f"'{experiment}' has {len(resolved.seeds)} files, counted from seed 0.")
    file = resolved.predictions[int(seed)]
    spec = PredictionsSpec(
        corpus=plan.require("corpus", dataset=dataset),
        file=os.path.expanduser(file),
        column=resolved.column,
        id_column=resolved.id_column,
        allow_missing=plan.catalogue.get_dataset(dataset).allow_missing is True,
    )
    watched = compute_files_fingerprint(file, f"The predictions of '{experiment}'")
    return JobDefinition(
        spec, costs.estimate_text_cost(plan.summarise_dataset(dataset)), watched=watched
    )


def run_job(spec: PredictionsSpec) -> None:
    corpus = read_corpus(spec.corpus)
    raise_errors(corpus.problems)
    try:
        predicted = match_predictions(spec.file, corpus.clips, spec.column, spec.id_column)
    except CapmillError as error:
        raise CapmillError(f"{error}\n{_COLUMN_HINT}") from None
    reject_shared_columns(predicted, corpus)
    captions = predicted.captions
    test, validation = ([clip.id for clip in corpus.get_split(split)] for split in ("test", "val"))
    missing = [clip for clip in test if clip not in captions]
    if len(missing) == len(test) or (missing and not spec.allow_missing):
        raise CapmillError(
            f"{spec.file} has no caption for {len(missing):,} of the {len(test):,} test clips: "
            f"{format_truncated_list(missing)}. Set `allow_missing: true` for the dataset to score the rest."
        )
    notes = [f"{spec.file} has no caption for {len(missing):,} test clips."] if missing else []
    if not (spec.allow_missing or all(clip in captions for clip in validation)):
        validation = []
    test_captions = {clip: captions[clip] for clip in test if clip in captions}
    words = {clip: Word.split_caption(text) for clip, text in test_captions.items()}
    Explanations(videos=words, notes=notes).write(spec.words)
    write_coco_captions(
        spec.validation, {clip: captions[clip] for clip in validation if clip in captions}
    )
    write_coco_captions(spec.out, test_captions)
