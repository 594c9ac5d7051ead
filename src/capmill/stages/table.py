"""Compare the experiments of a table or a sweep."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem
from pathlib import Path

from capmill.evaluation.report.comparison import Comparison
from capmill.evaluation.report.tables import to_markdown, write_exports
from capmill.evaluation.results import RowDefinition, Table
from capmill.plan import costs
from capmill.plan.graph import JobDefinition, Plan
from capmill.plan.spec import Input, Spec
from capmill.runtime.errors import CapmillError, escape_control_characters
from capmill.runtime.progress import log
from capmill.stages.result import ResultSpec
from capmill.storage.files import Json

verify_output = Table.read


class TableSpec(Spec):
    results: Input[list[Path]]  # one for each row
    scores: Input[list[Path]]  # of their runs, which the results name
    dataset: str
    rows: list[RowDefinition]


def plan_job(plan: Plan, dataset: str, table: str) -> JobDefinition:
    if table == "report":
        raise CapmillError("A table or a sweep cannot be named 'report', as the page's table is.")
    spec = build_table_spec(plan, dataset, [table])
    return JobDefinition(spec, estimate_testing_cost(plan, spec))


def build_table_spec(plan: Plan, dataset: str, names: Sequence[str]) -> TableSpec:
    """Each row with its baseline: the one stated, the nearest above that it extends, or the first."""
    catalogue = plan.catalogue
    indices = {name: index for index, name in enumerate(catalogue.list_rows(*names))}
    first, rows = next(iter(indices), None), []
    if first is None:
        raise CapmillError(f"The table '{names[0]}' lists no experiments.")
    for name, index in indices.items():
        entry = catalogue.get_definition(name)
        preceding_ancestors = (
            other for other in entry.ancestors if indices.get(other, index) < index
        )
        baseline = entry.baseline or next(preceding_ancestors, first)
        rows.append(
            RowDefinition(
                name=name,
                title=entry.title or name,
                is_shipped=plan.config.is_shipped(catalogue.get_stated_name(name)),
                baseline=None if baseline == name else baseline,
                sweep=entry.sweep,
                swept=_get_swept_values(plan, dataset, name),
            )
        )
    results = [
        plan.require(
            "result", dataset=dataset, experiment=_find_equivalent_experiment(plan, dataset, n)
        )
        for n in indices
    ]
    planned = [plan.get_spec(path, ResultSpec) for path in results]
    scores = [path for spec in planned for path in spec.scores + spec.meanings]
    return TableSpec(results=results, scores=scores, dataset=dataset, rows=rows)


def _find_equivalent_experiment(plan: Plan, dataset: str, name: str) -> str:
    """A sweep's variant that equals the experiment that it extends shares that one's result."""
    entries, resolved = plan.catalogue.entries, plan.resolver.resolve_experiment
    entry = entries[name]
    if not (entry.sweep and entry.ancestors and (parent := entry.ancestors[0]) in entries):
        return name
    has_same_baseline = entry.baseline in (None, entries[parent].baseline)
    return (
        parent
        if has_same_baseline and resolved(dataset, parent) == resolved(dataset, name)
        else name
    )


def _get_swept_values(plan: Plan, dataset: str, name: str) -> Json:
    entry = plan.catalogue.get_definition(name)
    if entry.sweep is None:
        return {}
    resolved = plan.resolver.resolve_experiment(dataset, name).to_dict()
    return {
        key: reduce(getitem, key.split("."), resolved if key in entry.scale else entry.stated)
        for key in plan.catalogue.sweeps[entry.sweep].keys
    }


def estimate_testing_cost(plan: Plan, spec: TableSpec) -> costs.Cost:
    summary = plan.summarise_dataset(spec.dataset)
    return costs.estimate_text_cost(summary) + costs.Cost(
        seconds=len(spec.scores) * summary.clips / 5000
    )


def run_job(spec: TableSpec) -> None:
    comparison = Comparison(spec.rows, spec.results)
    log.info(escape_control_characters(to_markdown(comparison)))
    write_exports(comparison, spec.out)
    Table(rows=[row.to_record() for row in comparison.rows]).write(spec.out)
