"""The report's plots, as SVG images to embed."""

import base64
import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from capmill.evaluation.report.comparison import Comparison, ComparisonRow
from capmill.evaluation.report.settings import format_value
from capmill.runtime.errors import escape_control_characters
from capmill.text.frequency import FREQUENCY_CLASSES
from capmill.text.vocabulary import Vocabulary

COLOURS = ("#2563c9", "#d9730d", "#188a6a", "#9a4fc4", "#c83a5a", "#6b7a1d", "#1793b5", "#7a6a5a")
_BLACK, _GREY = "#1c2430", "#b4bcc8"
_CLASS_COLOURS = {"HFT": "#64748b", "LFT": "#c83a5a", "UMT": "#d9a00d"}
_MAX_BARS, _MAX_TICKS, _MAX_LABEL_LENGTH = 24, 10, 28
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "capmill",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "legend.fontsize": 8,
}


@dataclass(frozen=True)
class Plot:
    title: str
    explanation: str
    source: str  # a data URL


def assign_row_colours(comparison: Comparison) -> dict[str, str]:
    featured = {row.name: colour for row, colour in zip(comparison.featured, COLOURS, strict=False)}
    return {row.name: featured.get(row.name, _GREY) for row in comparison.rows}


def draw_plots(comparison: Comparison, vocabulary: Vocabulary | None) -> list[Plot]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        return list(_generate_plots(comparison, vocabulary))


def _generate_plots(comparison: Comparison, vocabulary: Vocabulary | None) -> Iterator[Plot]:
    colours, contenders = assign_row_colours(comparison), comparison.contenders
    if len(contenders) > 1:
        best = f" These are the best {_MAX_BARS} rows." * (len(contenders) > _MAX_BARS)
        explanation = f"Lines are 95% intervals, and dots are seeds.{best}"
        yield Plot(
            f"Test {comparison.main_metric}",
            explanation,
            _draw_bars(contenders[:_MAX_BARS], colours),
        )
    for name, variants in comparison.sweeps.items():
        if chosen := next((row for row in variants if row.is_chosen), None):
            values = " and ".join(f"{k} {format_value(v)}" for k, v in chosen.row.swept.items())
            explanation = f"Validation chose {values}, which the ring marks."
            explanation += " Bars are deviations over seeds." * (chosen.seed_count > 1)
            yield Plot(f"Sweep {name}", explanation, _draw_sweep(variants, chosen))
    if trained := [row for row in comparison.featured if _has_training_curves(row)]:
        explanation = "Each line is a seed, and its dot marks the epoch that was kept."
        records = [run.training for row in trained for run in row.result.runs if run.training]
        metric = "METEOR" if all(r.history[0].metric == "METEOR" for r in records) else "CIDEr"
        curves = _draw_curves(trained, colours, metric)
        yield Plot(f"Validation {metric} in training", explanation, curves)
        explanation = "Each model's loss has its own scale."
        yield Plot("Training loss", explanation, _draw_curves(trained, colours, "loss"))
    if vocabulary:
        explanation = "This is how often each word occurs in the training captions."
        yield Plot("Word frequencies", explanation, _draw_long_tail(vocabulary))


def _has_training_curves(row: ComparisonRow) -> bool:
    """False for a reused model, whose training curves belong to another dataset."""
    return row.result.runs[0].training is not None and "trained" not in row.result.settings


def _create_axes(x: str, y: str = "", height: float = 2.9) -> Axes:
    return Figure((5.2, height), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def _to_data_url(axes: Axes) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", dpi=160, metadata={"Date": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _truncate_label(text: str) -> str:
    """Keep the start and the end, where a sweep's variants differ."""
    text, half = escape_control_characters(" ".join(text.split())), _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def _draw_legend(axes: Axes, colours: Sequence[tuple[str, str]], title: str | None = None) -> None:
    lines = [axes.plot([], [], color=colour)[0] for _, colour in colours]
    labels = [_truncate_label(text) for text, _ in colours]
    axes.legend(lines, labels, ncols=1 + (len(lines) > 4), title=title, title_fontsize=8)


def _draw_bars(rows: Sequence[ComparisonRow], colours: dict[str, str]) -> str:
    metric = rows[0].result.main_metric
    axes = _create_axes(metric, height=max(2.9, 0.28 * len(rows) + 0.6))
    height = min(0.15 * len(rows), 0.6)
    for y, row in enumerate(rows):
        axes.barh(y, row.main_score, height, color=colours[row.name], alpha=0.85)
        axes.plot(row.result.interval[metric], [y] * 2, "|-", color=_BLACK, linewidth=1)
        scores = [run.metrics[metric] for run in row.result.runs]
        axes.plot(scores, [y] * len(scores), "o", color="white", mec=_BLACK, ms=4)
    axes.set_yticks(range(len(rows)), [_truncate_label(row.title) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(visible=False, axis="y")
    return _to_data_url(axes)


def _draw_sweep(variants: Sequence[ComparisonRow], chosen: ComparisonRow) -> str:
    """The first key runs along the axis, and each combination of the others is a line."""
    first, *others = chosen.row.swept
    positions: dict[str, int] = {}
    lines: dict[str, dict[ComparisonRow, tuple[int, float]]] = defaultdict(dict)
    for row in variants:
        assert row.validation
        position = positions.setdefault(format_value(row.row.swept[first]), len(positions))
        line = ", ".join(format_value(row.row.swept[key]) for key in others)
        lines[line][row] = position, row.validation.value
    axes, legend = _create_axes(first, f"validation {chosen.result.main_metric}"), []
    for index, (line, points) in enumerate(lines.items()):
        if len(lines) <= len(COLOURS) or chosen in points:
            legend.append((line, colour := COLOURS[index if len(lines) <= len(COLOURS) else 0]))
        else:
            colour = _GREY
        x, y = zip(*points.values(), strict=True)
        spreads = [row.validation.spread or 0 for row in points if row.validation]
        layer = 2 + (chosen in points)
        axes.errorbar(x, y, spreads, fmt="o-", color=colour, ms=4, elinewidth=0.8, zorder=layer)
        if chosen in points:
            axes.plot(*points[chosen], "o", ms=13, mfc="none", mec=_BLACK, mew=1.5, zorder=4)
    ticks = list(positions)[:: -(-len(positions) // _MAX_TICKS)]
    is_crowded = len(ticks) * max(map(len, ticks)) > 60
    axes.set_xticks([positions[text] for text in ticks], list(map(_truncate_label, ticks)))
    axes.tick_params("x", labelrotation=30 * is_crowded)
    axes.margins(0.06, 0.15)
    if others:
        _draw_legend(axes, legend, ", ".join(others))
    return _to_data_url(axes)


def _draw_curves(rows: Sequence[ComparisonRow], colours: dict[str, str], label: str) -> str:
    axes = _create_axes("epoch", label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for row in rows:
        for training in filter(None, (run.training for run in row.result.runs)):
            values = {epoch.epoch: getattr(epoch, label.lower()) for epoch in training.history}
            marked = [training.best_epoch] if label != "loss" or len(values) == 1 else []
            x, y, markers = list(values), list(values.values()), [n in marked for n in values]
            axes.plot(x, y, "o-", markevery=markers, color=colours[row.name], lw=1.3, ms=5)
    _draw_legend(axes, [(row.title, colours[row.name]) for row in rows])
    return _to_data_url(axes)


def _draw_long_tail(vocabulary: Vocabulary) -> str:
    axes = _create_axes("rank", "uses")
    counts, classes = np.array(vocabulary.counts), np.array(vocabulary.classes)
    counts, classes = counts[counts > 0], classes[counts > 0]
    colours = [_CLASS_COLOURS[FREQUENCY_CLASSES[kind]] for kind in classes]
    # Vertical lines, because the classes interleave and their dots would overlap.
    ranks = np.arange(len(counts)) + 1
    axes.vlines(ranks, 0.6 * counts.min(), counts, colours, linewidth=1, rasterized=True)
    for name, colour in _CLASS_COLOURS.items():
        class_counts = counts[classes == FREQUENCY_CLASSES.index(name)]
        label = f"{name}: {len(class_counts):,} words, {class_counts.sum() / counts.sum():.0%} of tokens"
        axes.plot([], [], "s", color=colour, label=label)
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_formatter("")
    axes.legend(loc="upper right")
    return _to_data_url(axes)
