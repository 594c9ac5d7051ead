"""The estimate before a run, against the times measured on one core in docs/measurements.md."""

import re

import pytest

from capmill.plan import costs
from capmill.plan.dataset_summary import DatasetSummary
from capmill.plan.graph import Plan
from capmill.plan.resources import Resources
from capmill.plan.shipped import project_files
from capmill.runtime import cpu_flags
from capmill.settings.config import load_config
from capmill.settings.machine import Machine

MINI = DatasetSummary(850, 12_000, {"train", "val", "test"}, [], "", "", [("shard.json", "")], [])
TABLE = (project_files() / "docs/measurements.md").read_text().partition("| On mini |")[2]
MINUTES = dict(re.findall(r"^\| `(\w+)` \|.* (\d+) \|$", TABLE.partition("\n\n")[0], re.M))


@pytest.fixture
def list_costs(here, monkeypatch):
    monkeypatch.setattr(Plan, "summarise_dataset", lambda plan, dataset: MINI)

    def list_job_costs(experiment, stages, config=None):
        datasets = {"mini": {"videos": "videos", "captions": "captions.csv"}}
        plan = Plan(load_config({"datasets": datasets} | (config or {}), None))
        plan.require("score", dataset="mini", experiment=experiment, seed=0)
        return [job.cost for job in plan.jobs.values() if not stages or job.stage.name in stages]

    return list_job_costs


@pytest.fixture
def estimate_minutes(list_costs, here, monkeypatch):
    def estimate(experiment, stages=(), flags="avx512f avx512_bf16", config=None):
        (here / flags).write_text(f"flags\t: fpu {flags}\n")
        monkeypatch.setattr(cpu_flags, "CPU_INFO", here / flags)
        total = sum(list_costs(experiment, stages, config), costs.Cost())
        return total.estimate_seconds(*costs.estimate_local_speeds("cpu", 1)) / 60

    return estimate


@pytest.mark.parametrize("name", ["arb", "rsfd", "lstm", "vmsg", "quick", "vlm", "best"])
def test_training_and_search_are_estimated_within_a_factor_of_two(estimate_minutes, name):
    assert 0.5 < estimate_minutes(name, ("train", "search")) / int(MINUTES[name]) < 2


def test_the_pretrained_search_is_estimated_within_a_factor_of_two(estimate_minutes):
    measured_minutes = 250 * 1.9 / 60  # the held-out clips, at 1.9 seconds each with AVX2
    assert 0.5 < estimate_minutes("pretrained", ["search"], flags="avx2") / measured_minutes < 2


def test_features_and_a_float32_run_are_estimated_within_a_factor_of_two(estimate_minutes):
    assert 0.5 < estimate_minutes("best", ["features"]) / 30 < 2
    assert 0.5 < estimate_minutes("rsfd", flags="avx2") / 58 < 2


def test_a_float32_setting_gets_no_speedup_from_bfloat16(estimate_minutes):
    config = {"experiments": {"rsfd": {"training": {"precision": "float32"}}}}
    expected = estimate_minutes("rsfd", ["train"], flags="avx2")
    assert estimate_minutes("rsfd", ["train"], config=config) == pytest.approx(expected)


@pytest.mark.parametrize(("experiment", "expected"), [("pretrained", 7 * 400), ("rsfd", 0)])
def test_memory_grows_with_up_to_eight_concurrent_batches(list_costs, experiment, expected):
    (cost,) = list_costs(experiment, ["search"])
    low, high = (
        Resources(Machine(threads=n), 1, False).compute_memory_mb(cost, 1) for n in (1, 32)
    )
    assert high - low == expected
