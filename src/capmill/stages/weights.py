"""Fetch pretrained weights and pin them, so that later jobs need no network."""

from pathlib import Path

from capmill.features.index import PinnedWeights
from capmill.features.spec import Weights
from capmill.features.weights import pin_weights
from capmill.plan.fingerprint import (
    compute_files_fingerprint,
    hash_backbone_code,
    hash_nested_files,
)
from capmill.plan.graph import STAMP, JobDefinition, Plan
from capmill.plan.release_keys import choose_backbone_code
from capmill.plan.spec import Input, Spec
from capmill.runtime.project_code import is_project_code
from capmill.storage.files import compute_digest


class WeightsSpec(Spec):
    stamp: Input[Path]
    weights: Weights


def require_weights(plan: Plan, stated: Weights) -> Path:
    """The job that pins these weights."""
    tag = f"{stated.slug}-{compute_digest(stated.model_dump())[:8]}"
    if is_project_code(stated.title):
        code = choose_backbone_code(stated.title, hash_backbone_code(stated.title))
        if stated.path and (nested := hash_nested_files(stated.path)):
            code = compute_digest([code, nested])[:16]
        stated = stated.model_copy(update={"code": code})
    watched = compute_files_fingerprint(stated.path, f"The weights for {stated.title}")
    definition = JobDefinition(WeightsSpec(stamp=STAMP, weights=stated), watched=watched)
    return plan.add("weights", definition, weights=tag)


def run_job(spec: WeightsSpec) -> None:
    PinnedWeights(weights=pin_weights(spec.weights)).write(spec.out)
