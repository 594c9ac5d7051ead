"""The paired test's false-positive rate on simulated equal systems, as a Markdown table.

python -m benchmarks.significance [TRIALS]
"""

import sys

import numpy as np

from capmill.evaluation.significance import SIGNIFICANCE_LEVEL, MetricSet, run_paired_test

CLIP_COUNTS = (10, 22, 100, 1000)
# Both systems' seed counts, and the standard deviation of a seed's effect on all of its clips.
DESIGNS = (((1, 1), 0.0), ((1, 3), 0.0), ((3, 3), 0.0), ((3, 3), 0.3), ((2, 5), 0.3))
# A mean over clips, like CIDEr, and a nonlinear function of summed counts, like BLEU.
MEASURE = MetricSet(
    ("mean", "ratio"),
    lambda sums: np.stack([sums[..., 0] / sums[..., 3], (sums[..., 1] / sums[..., 2]) ** 0.25], -1),
    (np.inf, 1),
)


def simulate_runs(
    rng: np.random.Generator, clip_means: np.ndarray, seed_count: int, seed_deviation: float
) -> np.ndarray:
    """(seeds, clips, 4): a skewed score, matched n-grams, all n-grams, and 1."""
    means = clip_means * rng.lognormal(0, seed_deviation, (seed_count, 1))
    lengths = rng.integers(4, 12, means.shape)
    matches = rng.binomial(lengths, means / (1 + means))
    return np.stack([rng.gamma(2, means / 2), matches, lengths, np.ones(means.shape)], -1)


def measure_false_positive_rates(
    trial_count: int, clip_count: int, seed_counts: tuple[int, int], seed_deviation: float
) -> np.ndarray:
    """The share of trials with p < SIGNIFICANCE_LEVEL, for each score of MEASURE."""
    rng, p_values = np.random.default_rng(0), []
    for _ in range(trial_count):
        clip_means = rng.exponential(0.4, clip_count)
        ours, theirs = (simulate_runs(rng, clip_means, n, seed_deviation) for n in seed_counts)
        p_values.append(list(run_paired_test(ours, theirs, MEASURE)["p"].values()))
    return (np.array(p_values) < SIGNIFICANCE_LEVEL).mean(0)


def print_table(trial_count: int) -> None:
    print("| Seeds | Seed effect |", " | ".join(f"{n:,} clips" for n in CLIP_COUNTS), "|")
    print("|---|---|" + "--:|" * len(CLIP_COUNTS))
    for seeds, deviation in DESIGNS:
        rates = (
            measure_false_positive_rates(trial_count, n, seeds, deviation) for n in CLIP_COUNTS
        )
        cells = " | ".join(f"{mean:.1%}, {ratio:.1%}" for mean, ratio in rates)
        print(f"| {seeds[0]} and {seeds[1]} | {deviation:.0%} | {cells} |", flush=True)


if __name__ == "__main__":
    print_table(int(sys.argv[1]) if sys.argv[1:] else 1000)
