"""Several results side by side: each is tested against its baseline, and sweeps are ranked."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import stdev

from capmill.evaluation.metrics.meaning import MEANING
from capmill.evaluation.metrics.scoring import METRICS
from capmill.evaluation.report.papers import get_other_scores, get_paper_scores
from capmill.evaluation.report.runs import compare_runs
from capmill.evaluation.results import (
    Meaning,
    Metrics,
    PairedTest,
    Result,
    RowDefinition,
    RunMeaning,
    RunScores,
    TableRow,
)
from capmill.evaluation.significance import SIGNIFICANCE_LEVEL

MAX_FEATURED = 8


@dataclass(frozen=True)
class ScoreCell:
    """One cell of a table."""

    value: float
    spread: float | None = None
    interval: tuple[float, float] | None = None
    gain: float | None = None
    p: float | None = None
    covers_seeds: bool = False
    is_biased: bool = False  # the search chose its captions with the model that scores them

    @property
    def is_significant(self) -> bool:
        return self.p is not None and self.p < SIGNIFICANCE_LEVEL


@dataclass(eq=False)
class ComparisonRow:
    """One row of a table, with its result."""

    row: RowDefinition
    path: Path
    result: Result
    baseline: str | None = None
    test: PairedTest | None = None  # None too if the two were scored on different clips
    meaning_test: PairedTest | None = None
    rank: int | None = None  # in its sweep

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def title(self) -> str:
        return " ".join(self.row.title.split())

    @property
    def seed_count(self) -> int:
        return len(self.result.runs)

    @property
    def is_chosen(self) -> bool:
        return self.rank == 1

    @property
    def is_ranked(self) -> bool:
        """Whether the row is ranked on the test clips. Of a sweep, only the chosen variant is."""
        return self.rank in (None, 1)

    @property
    def paper(self) -> Metrics | None:
        benchmark = self.result.standard_split
        return get_paper_scores(benchmark, self.name) if self.row.is_shipped else None

    @cached_property
    def scores(self) -> dict[str, ScoreCell]:
        """The test scores, by metric."""
        scores = _build_cells(self.result, self.test)
        if meaning := self.result.meaning:
            scores |= _build_cells(meaning, self.meaning_test, meaning.chose_captions)
        return scores

    @property
    def main_score(self) -> float:
        return self.result.metrics[self.result.main_metric]

    @cached_property
    def validation(self) -> ScoreCell | None:
        """The validation score of the main metric."""
        if self.result.validation is None:
            return None
        values = [
            run.validation[self.result.main_metric] for run in self.result.runs if run.validation
        ]
        spread = stdev(values) if len(values) > 1 else None
        return ScoreCell(self.result.validation[self.result.main_metric], spread)

    @cached_property
    def scored_clips(self) -> dict[str, frozenset[str]]:
        """The ids of the clips that were scored, by split."""
        scores = RunScores.read(self.result.runs[0].scores)
        validation = scores.validation.clips if scores.validation else ()
        return {"test": frozenset(scores.clips), "val": frozenset(validation)}

    def compare_with(self, other: "ComparisonRow") -> PairedTest | None:
        system = [RunScores.read(run.scores) for run in self.result.runs]
        return compare_runs(system, [RunScores.read(run.scores) for run in other.result.runs])

    def read_meanings(self) -> list[RunMeaning]:
        return [RunMeaning.read(run.meaning) for run in self.result.runs if run.meaning]

    def to_record(self) -> TableRow:
        result, meaning = self.result, self.result.meaning
        return TableRow(
            **dict(self.row) | {"baseline": self.baseline},
            result=str(self.path),
            seeds=self.seed_count,
            metrics=result.metrics,
            spread=result.spread,
            interval=result.interval,
            validation=result.validation,
            signature=result.signature,
            test=self.test,
            meaning=meaning and meaning.model_copy(update={"test": self.meaning_test}),
            paper=self.paper,
            rank=self.rank,
            chosen=self.is_chosen,
        )


class Comparison:
    def __init__(self, rows: Sequence[RowDefinition], results: Sequence[Path]) -> None:
        pairs = zip(rows, results, strict=True)  # in the config's order
        self.rows = [ComparisonRow(row, path, Result.read(path)) for row, path in pairs]
        self.by_name = {row.name: row for row in self.rows}
        self.main_metric = self.rows[0].result.main_metric  # the rows share a dataset
        self.has_meaning = any(row.result.meaning for row in self.rows)
        self.has_validation = any(row.validation for row in self.rows)
        self.metrics = [*METRICS, *MEANING.names] if self.has_meaning else list(METRICS)
        self.sweeps: dict[str, list[ComparisonRow]] = defaultdict(list)
        for row in self.rows:
            if stated := row.result.baseline:
                row.baseline, row.test = stated.experiment, stated.test
                row.meaning_test = row.result.meaning.test if row.result.meaning else None
            elif row.row.baseline:
                baseline = self.by_name[row.row.baseline]
                row.baseline, row.test = baseline.name, row.compare_with(baseline)
                if row.result.meaning and baseline.result.meaning:
                    meanings = row.read_meanings(), baseline.read_meanings()
                    row.meaning_test = compare_runs(*meanings, MEANING)
            if row.row.sweep:
                self.sweeps[row.row.sweep].append(row)
        for variants in self.sweeps.values():
            _rank_variants(variants)

    def get_title(self, name: str) -> str:
        """A stated baseline need not be a row."""
        return self.by_name[name].title if name in self.by_name else name

    @cached_property
    def ranked(self) -> list[ComparisonRow]:
        """In the config's order, but with each sweep's variants together and by rank."""
        starts: dict[str, int] = {}
        for row in self.rows:
            starts.setdefault(row.row.sweep or row.name, len(starts))
        return sorted(self.rows, key=lambda row: (starts[row.row.sweep or row.name], row.rank or 0))

    @cached_property
    def distinct_rows(self) -> list[ComparisonRow]:
        """One competing row for each result, by descending main score."""
        distinct: dict[Path, ComparisonRow] = {}
        for row in self.rows:
            if row.is_ranked:
                distinct.setdefault(row.path, row)
        return sorted(distinct.values(), key=lambda row: -row.main_score)

    @cached_property
    def contenders(self) -> list[ComparisonRow]:
        """The distinct rows whose test scores are comparable, the best first."""
        return [row for row in self.distinct_rows if row in self._comparable["test"]]

    @cached_property
    def _comparable(self) -> dict[str, set[ComparisonRow]]:
        """By split, the rows that may be the best."""
        test = {row: row.scored_clips["test"] for row in self.rows if row.is_ranked}
        validation = {row: row.scored_clips["val"] for row in self.rows}
        return {"test": _select_comparable(test), "val": _select_comparable(validation)}

    @cached_property
    def featured(self) -> list[ComparisonRow]:
        """The few rows that get a colour, their training curves and captions in the gallery."""
        rows = list(dict.fromkeys([*self.contenders, *self.distinct_rows]))
        shown = set((rows if len(rows) > 1 else self.ranked)[:MAX_FEATURED])
        return [row for row in self.ranked if row in shown]

    def is_best(self, row: ComparisonRow, metric: str | None) -> bool:
        """Whether the rounded score is its column's maximum. `metric` None is validation."""
        column = self._eligible_scores[metric]
        return len(self.rows) > 1 and row in column and column[row] == max(column.values())

    @cached_property
    def _eligible_scores(self) -> dict[str | None, dict[ComparisonRow, float]]:
        """By column, the rounded scores that may be the best."""
        columns: dict[str | None, dict[ComparisonRow, float]] = defaultdict(dict)
        for row in self._comparable["test"]:
            for metric, cell in row.scores.items():
                columns[metric][row] = round(cell.value, 1)
        for row in self._comparable["val"]:
            if row.validation:
                columns[None][row] = round(row.validation.value, 1)
        return columns

    @cached_property
    def other_papers(self) -> dict[str, Metrics]:
        """Other papers' scores on this benchmark. A table of one sweep has none."""
        splits = (row.result.standard_split for row in self.rows if not row.row.sweep)
        return get_other_scores(next(filter(None, splits), None))


def _build_cells(
    summary: Result | Meaning, test: PairedTest | None, is_biased: bool = False
) -> dict[str, ScoreCell]:
    return {
        metric: ScoreCell(
            value,
            summary.spread[metric] if summary.spread else None,
            summary.interval[metric],
            test.gain[metric] if test else None,
            test.p[metric] if test else None,
            bool(test and test.covers_seeds),
            is_biased,
        )
        for metric, value in summary.metrics.items()
    }


def _select_comparable(clips: Mapping[ComparisonRow, frozenset[str]]) -> set[ComparisonRow]:
    """The rows that were scored on the most clips, or none if their clips differ."""
    max_count = max(map(len, clips.values()))
    rows = {row for row, ids in clips.items() if len(ids) == max_count}
    return rows if len({clips[row] for row in rows}) == 1 else set()


def _rank_variants(variants: Sequence[ComparisonRow]) -> None:
    """Rank by validation score. Ties keep the config's order."""
    scores = {row: row.validation.value for row in variants if row.validation}
    if len(scores) == len(variants):
        for rank, row in enumerate(sorted(scores, key=lambda row: -scores[row]), 1):
            row.rank = rank
