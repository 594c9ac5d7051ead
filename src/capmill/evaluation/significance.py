"""Bootstrap intervals of scores, and paired significance tests of gains."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit  # Student's t; scipy.stats takes a second to import

from capmill.evaluation.metrics.scoring import METRICS, compute_metrics
from capmill.storage.files import Json

RESAMPLES = 2000
_CHUNK_SIZE = 200
SIGNIFICANCE_LEVEL = 0.05
SWAP_BITS = 12  # the permutation test evaluates up to 2 ** SWAP_BITS swap patterns
_TOLERANCE = 1e-9  # smaller sums and score differences are rounding errors


@dataclass(frozen=True)
class MetricSet:
    """Scores that follow from statistics which add up over clips."""

    names: tuple[str, ...]
    compute_scores: Callable[
        [np.ndarray], np.ndarray
    ]  # from sums (..., statistics) to scores (..., names)
    maxima: tuple[float, ...]  # the upper bound of each score; the lower bound is 0

    def to_dict(self, values: np.ndarray) -> Json:
        return dict(zip(self.names, values.tolist(), strict=True))


WORD_OVERLAP = MetricSet(METRICS, compute_metrics, (100, 100, 100, 1000))


def _bootstrap_scores(runs: np.ndarray, metric_set: MetricSet) -> np.ndarray:
    """(resamples, scores): the seeds' mean of runs (seeds, clips, statistics), with clips resampled."""
    rng, clip_count = np.random.default_rng(0), runs.shape[1]
    uniform, chunk_count = np.full(clip_count, 1 / clip_count), RESAMPLES // _CHUNK_SIZE
    chunks = (rng.multinomial(clip_count, uniform, _CHUNK_SIZE) for _ in range(chunk_count))
    return np.concatenate(
        [metric_set.compute_scores(counts.astype(float) @ runs).mean(0) for counts in chunks]
    )


def summarise_runs(runs: np.ndarray, metric_set: MetricSet = WORD_OVERLAP) -> Json:
    """The mean and spread over seeds, and a 95% bootstrap interval over clips."""
    by_seed = metric_set.compute_scores(runs.sum(1))
    intervals = np.quantile(_bootstrap_scores(runs, metric_set), [0.025, 0.975], axis=0).T
    return {
        "metrics": metric_set.to_dict(by_seed.mean(0)),
        "spread": metric_set.to_dict(by_seed.std(0, ddof=1)) if len(runs) > 1 else None,
        "interval": metric_set.to_dict(intervals),
    }


def run_paired_test(
    system: np.ndarray, baseline: np.ndarray, metric_set: MetricSet = WORD_OVERLAP
) -> Json:
    """A two-sided test of the gain between two arrays (seeds, clips, statistics).

    A permutation test covers the choice of clips. It ignores the variance over seeds, so
    with several seeds a gain must also pass t-tests that include that variance. The
    result has the largest p-value and the union of the intervals, so an interval excludes 0
    exactly when p < SIGNIFICANCE_LEVEL.
    """
    seed_scores = [metric_set.compute_scores(runs.sum(1)) for runs in (system, baseline)]
    gain, clip_count = seed_scores[0].mean(0) - seed_scores[1].mean(0), system.shape[1]
    mean_statistics = system.mean(0), baseline.mean(0)
    swapped_gains, swap_fractions = _compute_swapped_gains(*mean_statistics, metric_set)
    tests = [_run_permutation_test(swapped_gains, swap_fractions)]
    clip_degrees = max(clip_count - 1, 1)
    residuals = swapped_gains - swapped_gains[0] * (1 - 2 * swap_fractions)
    clip_term = (residuals**2).mean(0) * clip_count / clip_degrees, clip_degrees
    repeated = [scores for scores in seed_scores if len(scores) > 1]
    seed_terms = [(scores.var(0, ddof=1) / len(scores), len(scores) - 1) for scores in repeated]
    if repeated:
        tests.append(_run_t_test(gain, [clip_term, *seed_terms]))
    if len(repeated) == 2:  # Welch's test alone rejects too often for seed counts such as 2 and 5
        degrees = len(system) + len(baseline) - 2
        pooled = np.sum([scores.var(0) * len(scores) for scores in repeated], 0) / degrees
        pooled_term = pooled * (1 / len(system) + 1 / len(baseline)), degrees
        tests.append(_run_t_test(gain, [clip_term, pooled_term]))
    p_values, lower_bounds, upper_bounds = np.stack(tests, 1)
    maxima = np.array(metric_set.maxima)
    interval = np.clip([lower_bounds.min(0), upper_bounds.max(0)], -maxima, maxima)
    return {
        "gain": metric_set.to_dict(gain),
        "interval": metric_set.to_dict(interval.T),
        "p": metric_set.to_dict(p_values.max(0)),
        "covers_seeds": len(repeated) == 2,
    }


def _compute_swapped_gains(
    system: np.ndarray, baseline: np.ndarray, metric_set: MetricSet
) -> tuple[np.ndarray, np.ndarray]:
    """Exchange clips between two arrays (clips, statistics), once for each swap pattern.

    Returns the gains (patterns, scores) and the shares of clips swapped (patterns, 1).

    Each clip has a code, and pattern r swaps it if r & code has odd parity, so pattern 0 swaps
    nothing. These patterns form a group, which makes the test exact for any clip count (Hartigan,
    "Using Subsample Values as Typical Values", 1969). The clips that differ get independent codes
    first, so up to SWAP_BITS + 1 of them give the p-value of a full enumeration.
    """
    differences, clip_count = system - baseline, len(system)
    bit_count = min(SWAP_BITS, clip_count - 1)
    basis = np.r_[0, 1 << np.arange(bit_count)]
    unused_codes = np.setdiff1d(np.arange(1 << bit_count), basis)
    other_codes = np.random.default_rng(0).permutation(unused_codes)
    order = np.argsort((np.abs(differences) < _TOLERANCE).all(1), kind="stable")
    signed_sums = np.zeros((1 << bit_count, differences.shape[1] + 1))
    codes = np.resize(np.r_[basis, other_codes], clip_count)
    np.add.at(signed_sums, codes, np.c_[differences[order], np.ones(clip_count)])
    for bit in range(bit_count):  # the Walsh-Hadamard transform sums every pattern at once
        pairs = signed_sums.reshape(-1, 2, 1 << bit, signed_sums.shape[1])
        pairs[:, 0], pairs[:, 1] = pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]
    total = (system + baseline).sum(0)
    sums = np.stack([total + signed_sums[:, :-1], total - signed_sums[:, :-1]]) / 2
    scores = metric_set.compute_scores(np.where(np.abs(sums) < _TOLERANCE, 0, sums))
    return scores[0] - scores[1], (1 - signed_sums[:, -1:] / clip_count) / 2


def _run_permutation_test(swapped_gains: np.ndarray, swap_fractions: np.ndarray) -> np.ndarray:
    """(3, scores): the p-value, and the bounds of the gains that the test does not reject.

    A pattern is as extreme as the observation, for a hypothesised gain, if that gain lies between
    the mean gain of the swapped clips and that of the other clips.
    """
    observed, gains, fractions = swapped_gains[0], swapped_gains[1:], swap_fractions[1:]
    parts = np.stack([observed - gains, observed + gains]) / 2
    means = np.where(np.abs(parts) < _TOLERANCE, 0, parts) / np.stack([fractions, 1 - fractions])
    unbounded = np.full((1, len(observed)), np.inf)  # pattern 0 is as extreme for every gain
    lower, upper = np.r_[-unbounded, means.min(0)], np.r_[unbounded, means.max(0)]
    rank = math.ceil(SIGNIFICANCE_LEVEL * len(lower))
    p_values = ((lower <= 0) & (upper >= 0)).mean(0)
    return np.stack([p_values, np.sort(lower, 0)[rank - 1], np.sort(upper, 0)[-rank]])


def _run_t_test(gain: np.ndarray, terms: Sequence[tuple[np.ndarray, int]]) -> np.ndarray:
    """(3, scores): the p-value and the interval's bounds, with Satterthwaite's degrees of freedom.

    Each of `terms` is an independent part of the gain's variance, with its degrees of freedom.
    """
    variance = np.sum([part for part, _ in terms], 0) + _TOLERANCE**2
    spread = np.sum([part**2 / degrees for part, degrees in terms], 0) + _TOLERANCE**4
    degrees, standard_error = np.maximum(variance**2 / spread, 1), np.sqrt(variance)
    margin = stdtrit(degrees, 1 - SIGNIFICANCE_LEVEL / 2) * standard_error
    p_values = 2 * stdtr(degrees, -np.abs(gain) / standard_error)
    return np.stack([p_values, gain - margin, gain + margin])
