"""Each clip's scores as a table that a spreadsheet can open."""

from collections.abc import Mapping

from capmill.evaluation.metrics.scoring import METRICS, Scores, compute_metrics
from capmill.text.spreadsheet import format_csv

COLUMNS = ("clip", "caption", *METRICS)


def format_per_clip_csv(
    captions: Mapping[str, str],
    scores: Scores,
    against: tuple[Mapping[str, str], Scores] | None = None,
) -> str:
    """BLEU-4 and METEOR are of each clip alone, so only the other two average to the total."""
    systems = [(captions, scores), *([against] if against else [])]
    by_clip = [compute_metrics(system_scores.statistics) for _, system_scores in systems]
    rows = [[*COLUMNS, *(f"against {name}" for name in COLUMNS[1:] if against)]]
    for index, clip in enumerate(scores.clips):
        row = [clip]
        for (texts, _), metrics in zip(systems, by_clip, strict=True):
            row += [texts[clip], *(f"{value:.3f}" for value in metrics[index])]
        rows.append(row)
    return format_csv(rows)
