"""Comparing runs by the statistics that they keep for each clip."""

from collections.abc import Sequence

import numpy as np

from capmill.evaluation.results import PairedTest, SplitScores
from capmill.evaluation.significance import WORD_OVERLAP, MetricSet, run_paired_test
from capmill.runtime.errors import CapmillError

Runs = Sequence[SplitScores]  # one for each seed


def stack_statistics(seeds: Runs) -> np.ndarray:
    """(seeds, clips, statistics)."""
    if any(scores.clips != seeds[0].clips for scores in seeds):
        raise CapmillError("The seeds have captions for different clips, so they have no mean.")
    return np.array([scores.statistics for scores in seeds])


def compare_runs(
    system: Runs, baseline: Runs, metric_set: MetricSet = WORD_OVERLAP
) -> PairedTest | None:
    """The paired test, or None if the two were scored on different clips."""
    if system[0].clips != baseline[0].clips:
        return None
    test = run_paired_test(stack_statistics(system), stack_statistics(baseline), metric_set)
    return PairedTest(**test)
