"""Score one run's captions by embedding similarity to the frames and to the references."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from capmill.evaluation.metrics.meaning import BACKBONE, MEANING, compute_meaning_statistics
from capmill.evaluation.results import ReferenceEmbeddings, RunMeaning, SplitScores
from capmill.models.outputs import read_coco_captions
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import get_backbone_path
from capmill.stages.references import estimate_embedding_cost
from capmill.stages.search import require_captions
from capmill.storage.files import write_text
from capmill.text.spreadsheet import format_csv
from capmill.text.words import split_words

verify_output = RunMeaning.read


class MeaningSpec(Spec):
    references: Input[Path]
    vectors: Input[Path]
    captions: Input[Path]
    validation: Input[Path]


def plan_job(plan: Plan, dataset: str, experiment: str, seed: str) -> JobDefinition:
    captions = require_captions(plan, dataset, experiment, seed)
    references_path = plan.require("references", dataset=dataset)
    spec = MeaningSpec(
        references=references_path,
        vectors=ReferenceEmbeddings.get_vectors_path(references_path),
        captions=captions.out,
        validation=captions.validation,
    )
    return JobDefinition(
        spec, estimate_embedding_cost(plan, dataset, texts_a_clip=1), [get_backbone_path(BACKBONE)]
    )


def run_job(spec: MeaningSpec, threads: int) -> None:
    from capmill.features.text_vectors import embed_texts

    references = ReferenceEmbeddings.read(spec.references)
    source, targets = references.source, _load_targets(references, spec.vectors)
    assert source.weights
    captions, validation_values = (
        read_coco_captions(spec.captions),
        read_coco_captions(spec.validation),
    )
    texts = embed_texts(
        filter(split_words, [*captions.values(), *validation_values.values()]), source, threads
    )
    pin = source.weights.revision or source.weights.sha256 or ""

    def score_split(captions_by_clip: Mapping[str, str], split: str) -> SplitScores | None:
        if not (clips := sorted(captions_by_clip.keys() & targets.keys())):
            return None
        statistics = [
            compute_meaning_statistics(texts.get(captions_by_clip[clip]), *targets[clip])
            for clip in clips
        ]
        return SplitScores(
            metrics=MEANING.to_dict(MEANING.compute_scores(np.sum(statistics, 0))),
            signature=f"split:{split}|clips:{len(clips)}|model:{source.backbone}@{pin[:8]}"
            f"|frames:{source.points}|precision:{source.precision}|scorer:capmill-1",
            clips=clips,
            statistics=statistics,
        )

    if (test := score_split(captions, "test")) is None:
        raise CapmillError(
            f"No clip in {spec.captions} has a readable video, so `meaning` has no frames to "
            "compare with. Add the videos, or turn `meaning` off for the dataset."
        )
    write_text(spec.out.with_suffix(".csv"), _format_per_clip_csv(captions, test))
    RunMeaning(
        **dict(test), model=source.weights, validation=score_split(validation_values, "val")
    ).write(spec.out)


def _load_targets(
    references: ReferenceEmbeddings, path: Path
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each clip's own vector, and those of its references."""
    try:
        arrays = load_file(path)
    except SafetensorError:
        raise CapmillError(f"{path} is damaged. Delete it and run again.") from None
    reference_vectors = np.split(
        arrays["references"], np.cumsum(list(references.counts.values()))[:-1]
    )
    return dict(
        zip(references.counts, zip(arrays["clips"], reference_vectors, strict=True), strict=True)
    )


def _format_per_clip_csv(captions: Mapping[str, str], scores: SplitScores) -> str:
    rows = (
        [clip, captions[clip], *(f"{value:.3f}" for value in values)]
        for clip, values in zip(
            scores.clips, MEANING.compute_scores(np.array(scores.statistics)), strict=True
        )
    )
    return format_csv([["clip", "caption", *MEANING.names], *rows])
