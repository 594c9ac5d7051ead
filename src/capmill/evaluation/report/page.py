"""The report as one page that needs no network."""

from collections.abc import Sequence
from shlex import quote

from capmill.evaluation.report.comparison import Comparison, ComparisonRow
from capmill.evaluation.report.gallery import Gallery
from capmill.evaluation.report.plots import COLOURS, Plot, assign_row_colours
from capmill.evaluation.report.settings import find_differing_keys, flatten_settings, format_value
from capmill.evaluation.report.tables import build_legend, format_marks
from capmill.evaluation.report.timings import PHASES, Timings
from capmill.evaluation.report.verdicts import format_headline, format_p_statement, format_verdict
from capmill.runtime.progress import format_duration
from capmill.text.page_templates import create_environment

_MAX_EXCLUDED_CLIPS = 500


def render_report(
    dataset: str, comparison: Comparison, plots: Sequence[Plot], gallery: Gallery, timings: Timings
) -> str:
    environment = create_environment(__package__).overlay(trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {
        "decimal": "{:.1f}".format,
        "signed": lambda value: f"{value:+.1f}".replace("-", "−"),
        "integer": "{:,.0f}".format,
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
        "count_noun": lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
        "p": format_p_statement,
        "duration": format_duration,
        "marks": format_marks,
        "value": format_value,
        "quoted": lambda path: quote(str(path)),
    }
    settings = {row.name: flatten_settings(row.result) for row in comparison.rows}
    excluded = {clip.video: clip for row in comparison.rows for clip in row.result.data.left_out}
    return environment.get_template("report.html").render(
        dataset=dataset,
        comparison=comparison,
        main_metric=comparison.main_metric,
        headline=format_headline(comparison),
        verdicts={row.name: format_verdict(row, comparison) for row in comparison.rows},
        legend=build_legend(comparison),
        notes=_collect_notes(comparison.ranked),
        colours=assign_row_colours(comparison),
        plots=plots,
        gallery=gallery,
        data=gallery.model_dump(mode="json", exclude_none=True) | {"colours": COLOURS},
        settings=settings,
        differences=find_differing_keys([settings[row.name] for row in comparison.featured]),
        find_differing_keys=find_differing_keys,
        phases=PHASES,
        timings=timings,
        excluded_clips=list(excluded.values()),
        max_excluded_clips=_MAX_EXCLUDED_CLIPS,
    )


def _collect_notes(rows: Sequence[ComparisonRow]) -> dict[str, list[str]]:
    """Each note once, with the rows that have it."""
    notes: dict[str, list[str]] = {}
    for row in rows:
        for note in row.result.notes:
            notes.setdefault(note, []).append(row.title)
        if row.paper and (differences := row.result.differences_from_paper):
            note = " ".join(["This run differs from the paper's.", *differences])
            notes.setdefault(note, []).append(row.title)
    return notes
