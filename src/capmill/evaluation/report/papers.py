"""What the papers report, and where a run differs from theirs."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from statistics import median

import yaml

from capmill.evaluation.metrics.scoring import METRICS
from capmill.evaluation.results import Metrics
from capmill.features.index import ClipMetadata
from capmill.models.card import TrainingRecord
from capmill.storage.files import Json

_MIN_FRAME_RATE = 10  # frames a second; nearly all of the papers' clips have 24 to 30
_MSRVTT_SILENT_FRACTION = 0.13


@cache
def load_published_scores() -> Json:
    return yaml.safe_load(files(__package__).joinpath("papers.yaml").read_bytes())


def get_paper_scores(benchmark: str | None, experiment: str) -> Metrics | None:
    scores = load_published_scores()["experiments"].get(benchmark, {}).get(experiment)
    return scores and dict(zip(METRICS, scores, strict=True))


def get_other_scores(benchmark: str | None) -> dict[str, Metrics]:
    """The scores of the models that the RSFD paper compares itself with."""
    others = load_published_scores()["others"].get(benchmark, {})
    return {name: dict(zip(METRICS, scores, strict=True)) for name, scores in others.items()}


def list_paper_differences(
    family: str | None,
    benchmark: str | None,
    settings: Json,
    recipe: Json | None,
    training: TrainingRecord | None,
    clips: Sequence[ClipMetadata],
) -> list[str]:
    """`recipe` holds the settings of the shipped experiment of this name on the benchmark."""
    paper = load_published_scores()["backbones"].get(family)
    if paper is None:
        return []
    notes = [] if benchmark else ["The data is not the standard split of MSR-VTT or MSVD."]
    if settings["model"] != family:
        notes.append(f"The model is {settings['model']}, which builds on the paper's.")
    notes += _list_video_differences(clips, settings) + _list_automatic_settings(family, settings)
    for name, stream in settings["streams"].items():
        expected = paper.get(name)
        if recipe and name == "motion" and recipe["streams"][name]["backbone"] != "slow_r50":
            expected = recipe["streams"][name]["backbone"]  # a row that compares 3D backbones
        if expected and stream["backbone"] != expected:
            backbone = stream["backbone"] or "imported"
            notes.append(f"The {name} stream is {backbone}; the paper's is {expected}.")
    if family == "vmsg" and not settings["training"]["glove"]:
        notes.append("Word embeddings do not start from GloVe; the paper's do.")
    if family == "rsfd" and getattr(training, "category_labels", False):
        notes.append(
            "The decoder is given each video's category label, as in the released code; the paper "
            "does not mention it."
        )
    elif family == "rsfd" and benchmark == "msrvtt":
        notes.append("The decoder is not given MSR-VTT's category labels; the released code's is.")
    if settings["training"].get("self_critical_epochs"):
        notes.append("Training has a self-critical phase; the paper's has none.")
    if benchmark and recipe:
        notes += [
            f"{section}.{key} is {settings[section].get(key)}; the paper's recipe has {value}."
            for section in ("text", "network", "training", "search")
            for key, value in recipe[section].items()
            if settings[section].get(key) != value
            and key not in ("glove", "precision", "category_labels")
        ]
    return notes


def _list_video_differences(clips: Sequence[ClipMetadata], settings: Json) -> list[str]:
    """Copies of a benchmark differ: some were re-encoded at a few frames a second, without sound."""
    notes = []
    rates = [clip.rate for clip in clips if clip.rate]
    low_rates = [rate for rate in rates if rate < _MIN_FRAME_RATE]
    if len(low_rates) > 0.02 * len(rates):
        notes.append(
            f"{len(low_rates):,} of {len(rates):,} clips have under {_MIN_FRAME_RATE} frames a "
            f"second (their median is {median(low_rates):.0f}), so 3D backbones see repeated or "
            "far-apart frames; the paper's have about 30."
        )
    silent_count = sum(clip.has_sound is False for clip in clips)
    uses_audio = any(stream["kind"] == "sound" for stream in settings["streams"].values())
    if uses_audio and silent_count > 1.5 * _MSRVTT_SILENT_FRACTION * len(clips):
        notes.append(
            f"{silent_count:,} of {len(clips):,} clips have no sound track; about "
            f"{_MSRVTT_SILENT_FRACTION:.0%} of the paper's have none."
        )
    return notes


def _list_automatic_settings(family: str | None, settings: Json) -> list[str]:
    """The settings that capmill derives from the data, where the paper has constants."""
    keys = [("training", "epochs"), ("text", "min_count"), ("text", "max_words")]
    automatic = [f"{section}.{key}" for section, key in keys if settings[section][key] == "auto"]
    note = f"These follow the data, where the paper fixes them: {', '.join(automatic)}."
    notes = [note] if automatic else []
    if family == "rsfd" and settings["points"] <= settings["network"]["segments"]:
        notes.append(
            f"With {settings['points']} points, each segment has one frame, so training's random "
            "choice of frames has nothing to choose from."
        )
    if any(stream["kind"] == "sound" for stream in settings["streams"].values()):
        notes.append("Standardised audio features are clamped to 10 deviations from the mean.")
    return notes
