from studies import make_training_record

from capmill.evaluation.report.timings import collect_timings
from capmill.evaluation.results import WorkflowStep
from capmill.features.index import Manifest
from capmill.models.card import CARD_FILE, ModelCard

STREAMS = {"image": {"weights": {"backbone": "grid"}, "points": 8}}


def make_step(here, stage, subject, seconds, rows):
    names = [f"{stage}-{subject}-{job}" for job in range(len(seconds))]
    for name, duration in zip(names, seconds, strict=True):
        if duration is not None:
            (here / f"{name}.tsv").write_text(f"s\tmax_rss\n{duration}\t{10 * duration}\n")
    benchmarks = [f"{name}.tsv" for name in names]
    return WorkflowStep(
        stage=stage, subject=subject, outputs=names, benchmarks=benchmarks, rows=rows
    )


def test_totals_for_each_row_and_cache_hits(here):
    features = make_step(here, "features", "grid", [5, 7], ["a", "b"])
    for path, computed in zip(features.outputs, (["x"], []), strict=True):
        entries = {"x": {}, "y": {}}
        Manifest(
            made_from="",
            streams=STREAMS,
            entries=entries,
            footage={},
            unusable={},
            computed=computed,
        ).write(path)
    trainings = [
        make_step(here, "train", "a", [100], ["a"]),
        make_step(here, "train", "b", [4], ["b"]),
    ]
    for trained in trainings:
        card = ModelCard(
            model="rsfd", network={}, streams=STREAMS, training=make_training_record(3, seconds=30)
        )
        card.write(trained.outputs[0] / CARD_FILE)
    timings = collect_timings([*trainings, features, make_step(here, "score", "b", [None], ["b"])])

    a, b = timings.rows["a"], timings.rows["b"]
    assert (a.total.seconds, b.total.seconds, b.total.unrecorded) == (112, 16, 1)
    assert not a.phases["Training"].is_cached and b.phases["Training"].saved_seconds == 90
    assert next(iter(timings.stages)) == ("features", "grid")
    shared = timings.stages["features", "grid"]
    assert (shared.jobs, shared.cached_clips, shared.megabytes) == (2, 3, 70)
