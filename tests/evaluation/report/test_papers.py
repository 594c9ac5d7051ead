from studies import make_training_record

from capmill.evaluation.report.papers import list_paper_differences
from capmill.features.index import ClipMetadata
from capmill.plan.experiments.resolver import Resolver, get_builtin_resolver
from capmill.settings.config import load_config


def format_differences(name, clips=(), **changes):
    experiment = Resolver(load_config(changes, None)).resolve_model("msrvtt", name)
    recipe = get_builtin_resolver().resolve_model("msrvtt", name).to_dict()
    record = make_training_record().model_copy(update={"category_labels": True})
    family = experiment.network.family
    return " ".join(
        list_paper_differences(family, "msrvtt", experiment.to_dict(), recipe, record, clips)
    )


def test_backbones_and_settings_that_differ_from_the_papers():
    assert "is slow_r50; the paper's is hara_resnext101" in format_differences("rsfd")
    assert "category label" in format_differences("rsfd")
    assert "GloVe" in format_differences("vmsg") and "motion" not in format_differences("lstm-c3d")
    assert "search.beam is 2" in format_differences(
        "rsfd", experiments={"rsfd": {"search": {"beam": 2}}}
    )


def test_the_papers_own_setup_differs_only_in_the_clamp():
    exact = {"paper": {"models": {"vmsg": {"motion": "hara_resnet101"}}}}
    glove = {"vmsg": {"training": {"glove": "g.txt"}}}
    assert format_differences("vmsg", feature_sets=exact, experiments=glove) == (
        "Standardised audio features are clamped to 10 deviations from the mean."
    )


def test_a_copy_of_the_benchmark_without_frames_or_sound():
    text = format_differences("vmsg", [ClipMetadata(content="c", rate=3, has_sound=False)] * 4)
    assert "4 of 4 clips have under 10 frames a second" in text and "no sound track" in text
