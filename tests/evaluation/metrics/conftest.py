from contextlib import nullcontext

import pytest

from capmill.evaluation.metrics.meteor import MeteorAligner


@pytest.fixture(scope="module")
def running_aligner():
    with MeteorAligner() as aligner:
        yield aligner


@pytest.fixture
def aligner(running_aligner, monkeypatch):
    """One paraphrase table for a module's tests, and for the commands that they run."""
    monkeypatch.setattr("capmill.cli.score.MeteorAligner", lambda: nullcontext(running_aligner))
    return running_aligner
