"""A row's settings for display: flattened, with the resolved value of each `auto`."""

from collections.abc import Sequence
from typing import Any

from capmill.evaluation.results import Result
from capmill.features.spec import FeatureSpec, Weights

_HIDDEN_KEYS = ("streams", "points", "precision", "trust_code")  # listed for each stream
# These keys define a row, so a row that lacks one differs from a row that has it.
_DEFINING_KEYS = ("model", "predictions", "trained", "pool", "streams.", "reranker.")


def format_value(value: Any) -> str:
    """Format `value` as it is written in config.yaml."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_value(part)}" for key, part in value.items())
    if isinstance(value, list):
        return ", ".join(map(format_value, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_weights(weights: Weights) -> str:
    pin = weights.revision or weights.sha256 or weights.code
    return f"{weights.hub or weights.title}{f'@{pin[:7]}' if pin else ''}"


def flatten_settings(result: Result) -> dict[str, str]:
    """The formatted value of each setting, by dotted key."""
    resolved = _get_resolved_values(result)
    top_level: dict[str, object] = {}
    sections: dict[str, object] = {}
    for name, value in result.settings.items():
        if name in _HIDDEN_KEYS or value in (None, []):
            continue
        if isinstance(value, dict):
            sections |= {f"{name}.{key}": part for key, part in sorted(value.items())}
        else:
            top_level[name] = value
    if "model" in top_level and result.runs[0].training is None:  # an untrained model ignores these
        sections = {k: v for k, v in sections.items() if not k.startswith(("training.", "text."))}
        sections["training.epochs"] = 0
    network = result.settings.get("network", {})
    if top_level.get("model") == "rsfd" and not (network.get("fad") or network.get("dss")):
        top_level["model"] = "rsfd (with fad and dss off, which is the AR-B baseline)"
    for name, stream in result.backbones.items():
        top_level[f"streams.{name}"] = _format_stream(FeatureSpec.model_validate(stream))
    for name, weights in result.rerankers:
        if weights:
            top_level[f"reranker.{name}"] = format_weights(weights)
    return {
        key: f"{resolved[key]} (auto)"
        if value == "auto" and key in resolved
        else format_value(value)
        for key, value in (top_level | sections).items()
    }


def find_differing_keys(rows: Sequence[dict[str, str]]) -> list[str]:
    """A setting that only one kind of model has is no difference in itself."""
    keys = [
        key
        for key in {key for row in rows for key in row}
        if len({row.get(key) for row in rows if key in row or key.startswith(_DEFINING_KEYS)}) > 1
    ]
    return sorted(keys, key=lambda key: (not key.startswith(_DEFINING_KEYS), "." in key, key))


def _get_resolved_values(result: Result) -> dict[str, object]:
    resolved: dict[str, object] = {}
    if vocabulary := result.data.vocabulary:
        resolved |= {"text.min_count": vocabulary.min_count, "text.max_words": vocabulary.max_words}
    if training := result.runs[0].training:
        resolved["training.epochs"] = len(training.history)
        resolved["training.precision"] = training.precision
    return resolved


def _format_stream(spec: FeatureSpec) -> str:
    if spec.weights is None:
        return f"imported from {', '.join(spec.files)}"
    return f"{format_weights(spec.weights)}, {spec.points} points, {spec.precision}"
