from itertools import product

import numpy as np
import pytest

from benchmarks.significance import measure_false_positive_rates
from capmill.evaluation import significance
from capmill.evaluation.metrics.scoring import CIDER_COLUMN, compute_metrics
from capmill.evaluation.significance import run_paired_test, summarise_runs


def simulate_system(rng, difficulty, seeds, seed_deviation=0.0, gain=0.0):
    """Skewed scores for each clip, like CIDEr's; and n-gram matches, for BLEU."""
    runs = np.ones((seeds, len(difficulty), 36))
    runs[..., CIDER_COLUMN] = (
        difficulty * rng.gamma(2, 0.5, runs.shape[:2])
        + gain
        + rng.normal(0, seed_deviation, (seeds, 1))
    )
    runs[..., 4:8] = 8
    runs[..., :4] = rng.binomial(
        8, (0.2 + difficulty.clip(0, 0.7))[:, None], (seeds, len(difficulty), 4)
    )
    return runs


def measure_rejection_rates(trials, seeds, seed_deviation=0.0, gain=0.0):
    rng, rejected = np.random.default_rng(0), []
    for _ in range(trials):
        difficulty = rng.exponential(0.4, 100)
        p = run_paired_test(
            simulate_system(rng, difficulty, seeds, seed_deviation, gain),
            simulate_system(rng, difficulty, seeds, seed_deviation),
        )["p"]
        rejected.append([p["CIDEr"] < 0.05, p["BLEU-4"] < 0.05])
    return np.mean(rejected, 0)


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(significance, "RESAMPLES", 200)


@pytest.mark.parametrize(
    ("clip_count", "seed_counts", "seed_deviation"),
    [(10, (1, 1), 0), (22, (1, 1), 0), (10, (1, 3), 0), (10, (3, 3), 0.3), (100, (2, 5), 0.3)],
)
def test_false_positive_rate(monkeypatch, clip_count, seed_counts, seed_deviation):
    monkeypatch.setattr(significance, "SWAP_BITS", 7)
    rates = measure_false_positive_rates(500, clip_count, seed_counts, seed_deviation)
    assert rates.max() <= 0.05 + 3 * (0.05 * 0.95 / 500) ** 0.5  # three standard errors


def test_at_most_5_percent_of_all_assignments_are_significant(monkeypatch):
    """Under the null hypothesis, all 256 assignments of 8 differing clips are equally likely."""
    monkeypatch.setattr(significance, "SWAP_BITS", 6)  # fewer patterns than a full enumeration
    pair = simulate_system(np.random.default_rng(0), np.full(10, 0.4), 2)
    pair[1, 8:] = pair[0, 8:]
    p_values = []
    for swaps in product([False, True], repeat=8):
        runs = np.where(np.array([*swaps, False, False])[:, None], pair[::-1], pair)
        p_values.append(list(run_paired_test(runs[:1], runs[1:])["p"].values()))
    rates = (np.array(p_values) < 0.05).mean(0)
    assert 0 < rates.max() <= 0.05


@pytest.mark.parametrize("seed_count", [1, 3])
def test_a_gain_on_4_of_22_clips_has_the_sign_flip_p_value(seed_count):
    baseline = simulate_system(np.random.default_rng(0), np.full(22, 0.4), 1).repeat(seed_count, 0)
    system = baseline.copy()
    system[:, [3, 9, 14, 21], CIDER_COLUMN] += 1
    result = run_paired_test(system, baseline)
    assert result["p"]["CIDEr"] == 2 / 2**4 and result["interval"]["CIDEr"][0] <= 0


def test_p_values_equal_a_plain_enumeration():
    pair = simulate_system(np.random.default_rng(1), np.full(9, 0.4), 2)
    gains = []
    for swaps in product([False, True], repeat=9):
        scores = compute_metrics(np.where(np.array(swaps)[:, None], pair[::-1], pair).sum(1))
        gains.append(np.abs(scores[0] - scores[1]))
    expected = (np.array(gains) >= gains[0] - 1e-9).mean(0)
    assert list(run_paired_test(pair[:1], pair[1:])["p"].values()) == expected.tolist()


def test_the_interval_excludes_zero_exactly_when_p_is_significant():
    rng, verdicts = np.random.default_rng(0), set()
    for clip_count, seeds, gain in product(
        [1, 2, 5, 6, 10, 30], [(1, 1), (1, 2), (3, 2)], [0, 0.2, 1]
    ):
        difficulty = rng.exponential(0.4, clip_count)
        system, baseline = (
            simulate_system(rng, difficulty, seeds[0], gain=gain),
            simulate_system(rng, difficulty, seeds[1]),
        )
        result = run_paired_test(system, baseline)
        for metric, (low, high) in result["interval"].items():
            assert -1000 <= low <= result["gain"][metric] <= high <= 1000
            assert (result["p"][metric] < 0.05) == (low > 0 or high < 0)
            verdicts.add(result["p"][metric] < 0.05)
    assert verdicts == {False, True}


@pytest.mark.parametrize("clip_count", [2990, 9000])
def test_the_gain_interval_matches_the_standard_error(clip_count):
    pair = simulate_system(np.random.default_rng(0), np.full(clip_count, 0.4), 2)
    differences = 100 * (pair[0] - pair[1])[:, CIDER_COLUMN]
    margin = 1.96 * differences.std() / clip_count**0.5
    assert run_paired_test(pair[:1], pair[1:])["interval"]["CIDEr"] == pytest.approx(
        differences.mean() + np.array([-margin, margin]), abs=0.1 * margin
    )


def test_a_real_gain_is_found():
    assert measure_rejection_rates(50, seeds=1, gain=0.25)[0] > 0.9


def test_a_system_does_not_differ_from_itself():
    runs = simulate_system(np.random.default_rng(0), np.full(50, 0.4), 1)
    assert set(run_paired_test(runs, runs)["p"].values()) == {1}


def test_the_interval_matches_the_standard_error():
    runs = simulate_system(np.random.default_rng(0), np.full(2000, 0.4), 2)
    summary, ciders = summarise_runs(runs), 100 * runs[..., CIDER_COLUMN]
    assert summary["metrics"]["CIDEr"] == pytest.approx(ciders.mean())
    assert summary["spread"]["CIDEr"] == pytest.approx(ciders.mean(1).std(ddof=1))
    assert np.diff(summary["interval"]["CIDEr"])[0] == pytest.approx(
        3.92 * ciders.mean(0).std() / 2000**0.5, rel=0.15
    )
