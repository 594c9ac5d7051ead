"""The score table as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from capmill.evaluation.metrics.scoring import METRICS
from capmill.evaluation.report.comparison import Comparison, ComparisonRow, ScoreCell
from capmill.evaluation.report.latex import define_macros, escape_latex
from capmill.evaluation.report.verdicts import format_p_value
from capmill.evaluation.results import Metrics, describe_model_labels
from capmill.evaluation.significance import SIGNIFICANCE_LEVEL
from capmill.storage.files import write_text
from capmill.text.spreadsheet import format_csv

Cell = str | int | float | None

MARKS = {
    "*": f"differs from its baseline at p < {SIGNIFICANCE_LEVEL}, over clips and seeds",
    "†": f"differs from its baseline at p < {SIGNIFICANCE_LEVEL} over clips, but one of the two has a "
    "single seed",
    "‡": "is flattered, because the row's search chose its captions with the model that scores them",
}


def format_marks(score: ScoreCell) -> str:
    return ("*" if score.covers_seeds else "†") * score.is_significant + "‡" * score.is_biased


def build_legend(comparison: Comparison) -> list[str]:
    """Sentences that explain what this table uses."""
    rows = comparison.rows
    used = {mark for row in rows for score in row.scores.values() for mark in format_marks(score)}
    sentences = ["Scores are times 100, and on the test clips unless a column says validation."]
    if model := rows[0].result.reference_model:
        sentences.append(describe_model_labels(model))
    if len(rows) > 1:
        sentences.append("The best in each column is bold.")
    if comparison.has_meaning:
        sentences.append(
            "SigLIP-S measures how well a caption matches the frames, and RefSigLIP-S how well it "
            "matches both the frames and a reference."
        )
    if any(row.seed_count > 1 for row in rows):
        sentences.append("± gives the standard deviation over seeds.")
    sentences += [f"A score with {mark} {text}." for mark, text in MARKS.items() if mark in used]
    if any(row.rank for row in rows):
        sentences.append(
            f"A sweep's variants are ranked by validation {comparison.main_metric}, and only the chosen one "
            "competes on the test clips."
        )
    if any(row.row.sweep and not row.rank for row in rows):
        sentences.append("A sweep without validation scores has no chosen variant.")
    if len({row.result.signature for row in rows}) > 1:
        sentences.append(
            "The rows were not all scored on the same clips. Only those scored on the most clips "
            "can be the best, and only if their clips are the same."
        )
    return sentences


def _get_published_scores(comparison: Comparison) -> dict[str, Metrics]:
    shipped = {row.title: row.paper for row in comparison.ranked if row.paper}
    papers = shipped | comparison.other_papers
    return {f"{title} (published)": scores for title, scores in papers.items()}


def to_csv(comparison: Comparison) -> str:
    """The table as CSV, with every number in a column of its own."""
    table = [_build_csv_row(row) for row in comparison.ranked]
    published = _get_published_scores(comparison)
    table += [{"experiment": name, **scores} for name, scores in published.items()]
    columns = list({column: None for row in table for column in row})
    return format_csv([columns, *([row.get(column) for column in columns] for row in table)])


def _build_csv_row(row: ComparisonRow) -> dict[str, Cell]:
    def add_rounded(values: Mapping[str, float | None], prefix: str = "", digits: int = 1) -> None:
        for name, value in values.items():
            cells[prefix + name] = None if value is None else round(value, digits)

    cells: dict[str, Cell] = {"experiment": row.name, "title": row.title}
    cells |= {"seeds": row.seed_count, "baseline": row.baseline}
    for metric, score in row.scores.items():
        low, high = score.interval or (None, None)
        parts = {"deviation": score.spread, "low": low, "high": high, "gain": score.gain}
        add_rounded({metric: score.value})
        add_rounded(parts, f"{metric} ")
        add_rounded({f"{metric} p": score.p}, digits=4)
    add_rounded(dict.fromkeys(METRICS) | (row.result.validation or {}), "validation ")
    spread = row.validation.spread if row.validation else None
    add_rounded({f"validation {row.result.main_metric} deviation": spread})
    if meaning := row.result.meaning:
        add_rounded(dict.fromkeys(meaning.metrics) | (meaning.validation or {}), "validation ")
        cells["search used SigLIP"] = "yes" if meaning.chose_captions else None
    chosen = "yes" if row.is_chosen else None
    cells |= {"sweep": row.row.sweep, "rank": row.rank, "chosen": chosen}
    if row.result.reference_model:
        cells["references model-labelled by"] = row.result.reference_model
    cells["signature"] = row.result.signature
    return cells | {k: v if type(v) in (int, float) else str(v) for k, v in row.row.swept.items()}


@dataclass(frozen=True)
class _TextTable:
    """A human-readable table, with the functions that write its markup."""

    comparison: Comparison
    escape_text: Callable[[str], str]
    format_bold: Callable[[str], str]
    format_superscript: Callable[[str], str]

    def build_header(self) -> list[str]:
        metric = self.comparison.main_metric
        validation = [f"Val. {metric}"] * self.comparison.has_validation
        has_tests = any(row.test for row in self.comparison.rows)
        tests = ["Baseline", f"{metric} gain", "p"] * has_tests
        return ["Experiment", "Seeds", *validation, *self.comparison.metrics, *tests]

    def get_alignments(self) -> list[str]:
        return ["l" if name in ("Experiment", "Baseline") else "r" for name in self.build_header()]

    def format_result_rows(self) -> Iterator[list[str]]:
        comparison = self.comparison
        for row in comparison.ranked:
            title = row.title + " (chosen)" * row.is_chosen
            if row.result.clips < (total := row.result.data.splits["test"].clips):
                title += f" ({row.result.clips:,} of {total:,} clips)"
            cells = [self.escape_text(title), str(row.seed_count)]
            cells += [self._format_score(row, None)] * comparison.has_validation
            cells += [self._format_score(row, metric) for metric in comparison.metrics]
            if row.baseline and row.test:
                gain, p = row.test.gain[comparison.main_metric], row.test.p[comparison.main_metric]
                test_cells = comparison.get_title(row.baseline), f"{gain:+.1f}", format_p_value(p)
                cells += map(self.escape_text, test_cells)
            yield self._pad_cells(cells)

    def format_published_rows(self) -> Iterator[list[str]]:
        for name, scores in _get_published_scores(self.comparison).items():
            cells = [self.escape_text(name), "", *[""] * self.comparison.has_validation]
            yield self._pad_cells([*cells, *(f"{scores[metric]:.1f}" for metric in METRICS)])

    def _pad_cells(self, cells: list[str]) -> list[str]:
        return cells + [""] * (len(self.build_header()) - len(cells))

    def _format_score(self, row: ComparisonRow, metric: str | None) -> str:
        if (score := row.scores.get(metric) if metric else row.validation) is None:
            return ""
        text = f"{score.value:.1f}"
        if self.comparison.is_best(row, metric):
            text = self.format_bold(text)
        if score.spread is not None:
            text += self.escape_text(f" ± {score.spread:.1f}")
        return text + (self.format_superscript(marks) if (marks := format_marks(score)) else "")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|*_`<&\[~$])", r"\\\1", text)


def _format_latex_superscript(marks: str) -> str:
    return "$^{" + marks.replace("†", r"\dagger").replace("‡", r"\ddagger") + "}$"


def to_markdown(comparison: Comparison) -> str:
    table = _TextTable(comparison, _escape_markdown, "**{}**".format, _escape_markdown)
    rule = [{"l": "---", "r": "--:"}[side] for side in table.get_alignments()]
    rows = [*table.format_result_rows(), *table.format_published_rows()]
    lines = [table.build_header(), rule, *rows]
    legend = table.escape_text(" ".join(build_legend(comparison))).replace(r"\<", "<")
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + f"\n{legend}\n"


def to_latex(comparison: Comparison) -> str:
    """A tabular that needs no package. Its legend precedes it as a comment."""
    table = _TextTable(comparison, escape_latex, r"\textbf{{{}}}".format, _format_latex_superscript)
    comments = [f"% {sentence}" for sentence in build_legend(comparison)]
    lines = [rf"\begin{{tabular}}{{{''.join(table.get_alignments())}}}", r"\hline"]
    blocks = [table.build_header()], [*table.format_result_rows()], [*table.format_published_rows()]
    for block in filter(None, blocks):
        lines += [*(" & ".join(cells) + r" \\" for cells in block), r"\hline"]
    return "\n".join([*comments, *define_macros(lines), *lines, r"\end{tabular}", ""])


def write_exports(comparison: Comparison, path: Path) -> None:
    for suffix, export in {".csv": to_csv, ".md": to_markdown, ".tex": to_latex}.items():
        write_text(path.with_suffix(suffix), export(comparison))
