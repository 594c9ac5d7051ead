"""Paired tests in plain words."""

from capmill.evaluation.report.comparison import Comparison, ComparisonRow
from capmill.evaluation.results import PairedTest
from capmill.evaluation.significance import SIGNIFICANCE_LEVEL


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_p_statement(p: float) -> str:
    return ("p < 0.001" if p < 0.001 else f"p = {p:.3f}").replace(" ", "\N{NO-BREAK SPACE}")


def format_headline(comparison: Comparison) -> str:
    """Which row is best, by how much, and whether that could be chance."""
    if not comparison.contenders:
        return "The rows were scored on different clips, so none is named the best."
    sentence = _describe_lead(*comparison.contenders)
    if unranked := [row for row in comparison.distinct_rows if row not in comparison.contenders]:
        subject = f"{unranked[0].title} is" if len(unranked) == 1 else f"{len(unranked)} rows are"
        sentence += f" {subject} scored on fewer clips, and not ranked."
    return sentence


def _describe_lead(best: ComparisonRow, *others: ComparisonRow) -> str:
    metric = best.result.main_metric
    score = f"a test {metric} of {best.main_score:.1f}"
    if not others:
        low, high = best.result.interval[metric]
        prefix = f"{best.title} was chosen on validation, and" if best.is_chosen else best.title
        return f"{prefix} has {score} (95% interval {low:.1f} to {high:.1f})."
    second = others[0]
    lead = best.main_score - second.main_score
    if round(lead, 1) == 0:
        return f"{best.title} and {second.title} are level at the top, with {score}."
    prefix = f"{best.title} is best, with {score}, which is {lead:.1f} above {second.title}"
    test = best.compare_with(second)
    assert test, "contenders were scored on the same clips"
    titles = [row.title for row in (best, second) if row.seed_count == 1]
    subject = "each" if len(titles) > 1 else "".join(titles)
    evidence = f" ({format_p_statement(test.p[metric])})"
    return f"{prefix}; that lead {_describe_significance(test, metric, subject, evidence)}."


def format_verdict(row: ComparisonRow, comparison: Comparison) -> str | None:
    """What the main metric's test against the row's baseline shows."""
    if row.baseline is None:
        return None
    baseline, title = comparison.by_name.get(row.baseline), comparison.get_title(row.baseline)
    if baseline and baseline.path == row.path:
        return f"This is the same run as {title}."
    if row.test is None:
        return f"It was scored on other clips than {title}, so no test compares them."
    baseline_has_one_seed = baseline and baseline.seed_count == 1
    subject = title if row.seed_count > 1 else "each" if baseline_has_one_seed else row.title
    metric = comparison.main_metric
    return f"The gap in {metric} {_describe_significance(row.test, metric, subject)}."


def _describe_significance(
    test: PairedTest, metric: str, single_seed_title: str, evidence: str = ""
) -> str:
    if test.p[metric] >= SIGNIFICANCE_LEVEL:
        return f"could be chance{evidence}"
    if test.covers_seeds:
        return f"is unlikely to be chance, over clips and seeds{evidence}"
    return f"holds over clips{evidence}, but {single_seed_title} has only one seed"
