import pytest
from projects import write_table

from capmill.plan.graph import Plan
from capmill.runtime.errors import CapmillError
from capmill.settings.config import load_config


@pytest.fixture
def plan(here):
    splits = ["train", "train", "val", "test"]
    write_table("captions.csv", [(f"v{n}", "a man walks", split) for n, split in enumerate(splits)])
    write_table("theirs.csv", [("v3", "A man.")], ("video", "caption"))
    (here / "clips").mkdir()
    for number in range(4):
        (here / f"clips/v{number}.mp4").write_text(str(number))

    def plan_spec(stage, config, dataset=None, **wildcards):
        datasets = {"d": {"videos": "clips", "captions": "captions.csv"} | (dataset or {})}
        graph = Plan(load_config({"datasets": datasets} | config, None))
        return graph.jobs[str(graph.require(stage, dataset="d", **wildcards))].spec

    return plan_spec


def test_rows_get_their_baselines_titles_and_swept_values(plan):
    sweep = [{"key": "search.beam", "values": [5, 2]}, {"key": "text.gamma", "times": [1, 2]}]
    experiments = {
        "s": {"extend": "arb", "sweep": sweep, "title": "Beam"},
        "vmsg": {"predictions": "theirs.csv"},
    }
    config = {"experiments": experiments, "tables": {"t": ["vmsg", "arb", "s"]}}
    spec = plan("table", config, table="t")
    theirs, arb, same, *_, last = spec.rows
    assert (theirs.is_shipped, arb.is_shipped, last.is_shipped) == (False, True, False)
    assert (theirs.baseline, arb.baseline, last.baseline) == (None, "vmsg", "arb")
    assert (last.title, last.swept) == ("Beam 2-x2", {"search.beam": 2, "text.gamma": 0.03})
    assert same.name == "s-5-x1" and spec.results[2] == spec.results[1]


def test_a_rows_steps_leave_out_its_baselines(plan):
    experiments = {"theirs": {"predictions": "theirs.csv", "baseline": "arb"}}
    spec = plan("report", {"experiments": experiments, "report": ["rsfd", "theirs"]})
    stages = {step.stage for step in spec.steps if "theirs" in step.rows}
    assert stages == {"corpus", "vocabulary", "predictions", "score"}
    assert [step.subject for step in spec.steps if step.stage == "train"] == ["rsfd"]


def test_a_table_cannot_take_the_reports_files(plan):
    with pytest.raises(CapmillError, match="cannot be named 'report'"):
        plan("table", {"tables": {"report": ["rsfd"]}}, table="report")


@pytest.mark.parametrize("row", ["theirs", "arb"])
def test_predictions_in_the_captions_directory_are_refused(plan, here, row):
    (here / "annotations").mkdir()
    for name in ("captions.csv", "theirs.csv"):
        (here / name).rename(here / "annotations" / name)
    experiments = {"theirs": {"predictions": "annotations/theirs.csv"}}
    config = {"experiments": experiments, "tables": {"t": [row]}}
    with pytest.raises(CapmillError, match="lie among the references"):
        plan("table", config, {"captions": "annotations"}, table="t")
