"""The `search` job reuses its captions while the model, the clips and their features are equal."""

import os
from types import SimpleNamespace

import pytest
from projects import draw

from capmill.plan.numerics import RELEASE_VERSION
from capmill.plan.replacing import OutputKeeper
from capmill.stages import search

RUN = "results/tiny/rsfd/seed0"
OUTPUTS = [f"{RUN}/{name}.json" for name in ("captions", "validation", "words")]


@pytest.fixture
def rerun_search(project, monkeypatch):
    """Runs the job as Snakemake does, and returns whether the model captioned the clips."""
    calls, caption_clips = [], search._caption_clips
    monkeypatch.setattr(search, "_caption_clips", lambda *a: calls.append(1) or caption_clips(*a))
    monkeypatch.chdir(project.directory)

    def rerun(is_forced=False):
        calls.clear()
        plan, _ = project.plan("search", experiment="rsfd", seed=0)
        state = SimpleNamespace(
            list_pending_outputs=lambda: dict.fromkeys(OUTPUTS, is_forced),
            list_pending_output_groups=lambda: [OUTPUTS],
        )
        OutputKeeper(state, plan).back_up_outputs()
        for path in OUTPUTS:
            os.remove(path)
        project.build("search", experiment="rsfd", seed=0)
        return bool(calls)

    return rerun


@pytest.fixture
def release_outputs(project, monkeypatch):
    """Release 0.2 wrote the same outputs, and no _search.json."""
    monkeypatch.setattr(search, "compute_search_code_id", lambda: RELEASE_VERSION)
    (project.directory / RUN / "_search.json").unlink()


def test_captions_are_reused_unless_the_job_is_forced(project, rerun_search):
    before = list(map(project.json, OUTPUTS))
    project.edit_captions(lambda rows: [*rows, ("016", "another reference", "test")])
    assert not rerun_search()
    assert list(map(project.json, OUTPUTS)) == before
    assert rerun_search(is_forced=True)


def test_captions_of_release_0_2_are_reused(project, release_outputs, rerun_search):
    # An earlier run, for another experiment, rebuilds the shared corpus.
    plan, _ = project.plan("corpus")
    OutputKeeper(
        SimpleNamespace(list_pending_outputs=dict, list_pending_output_groups=list), plan
    ).back_up_outputs()
    os.utime("results/tiny/corpus.json")
    before = list(map(project.json, OUTPUTS))
    assert not rerun_search()
    assert list(map(project.json, OUTPUTS)) == before


@pytest.mark.parametrize("change", ["beam", "video", "code", "edited captions"])
def test_other_inputs_caption_again(project, release_outputs, rerun_search, monkeypatch, change):
    if change == "beam":
        project.set("experiments.rsfd.search.beam", 2)
    elif change == "video":
        draw(project.directory / "clips/016.mp4", "green", 77)
    elif change == "code":
        monkeypatch.setattr(search, "compute_search_code_id", lambda: "1+edited")
    else:
        os.utime(OUTPUTS[0])
    assert rerun_search()
