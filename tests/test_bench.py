import json
import re
from pathlib import Path

import pytest

from benchmarks import gpu_bench, gpu_check, run
from benchmarks.generated_project import TINY, create_project
from capmill.settings.registry import BACKBONES, MODELS


def test_running_one_row_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, figure in [("a", 1), ("b", 2), ("a", 3)]:
        run.record_row(name, {"figure": figure})
    rows = json.loads(Path("results/bench.json").read_text())
    assert rows == {"a": {"figure": 3}, "b": {"figure": 2}}


def test_the_gpu_check_covers_every_model_and_network():
    without_a_network = {"audio", "frames", "grid", "openai", "pixels"}
    assert {*MODELS, *BACKBONES} - gpu_check.CHECKS.keys() == without_a_network


@pytest.mark.parametrize(("error", "repeats"), [(0.1, True), (float("nan"), True), (0, False)])
def test_the_gpu_check_fails_on_other_numbers_and_goes_on(error, repeats, monkeypatch, capsys):
    outcome = gpu_check.CheckResult(gpu_check.compute_distance([1, 1 + error], [1, 1]), repeats, "")
    monkeypatch.setitem(gpu_check.CHECKS, "rsfd", lambda *_: outcome)
    monkeypatch.setenv("CAPMILL_MACHINE", "{}")  # so that what the check sets is undone
    monkeypatch.setattr("sys.argv", ["gpu_check", "--device", "cpu", "rsfd", "resnet18"])
    assert gpu_check.main() == 1
    *_, failed, passed, summary = capsys.readouterr().out.splitlines()
    assert [failed.split()[1], passed.split()[1], summary] == ["FAILED", "ok", "Failed: rsfd."]


def test_the_gpu_bench_runs_every_row_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu_bench", "--device", "cpu", "--tiny"])
    status, output = gpu_bench.main(), capsys.readouterr().out
    assert status == 0, output
    rows = re.findall(r"^(.{16})[\d,.]+ against [\d,.]+ ", output, re.M)
    expected = ["extraction", "training rsfd", "training vmsg", "captioning", "fine-tuning"]
    assert [row.strip() for row in rows] == expected


def test_a_generated_project_never_overwrites_an_existing_one(tmp_path):
    (config := tmp_path / "config.yaml").write_text("datasets: {}")
    with pytest.raises(FileExistsError):
        create_project(tmp_path, TINY, "cpu")
    assert (list(tmp_path.iterdir()), config.read_text()) == ([config], "datasets: {}")
