import csv
from collections import defaultdict

import numpy as np
import pytest

from capmill.datasets import demo
from capmill.features.copies import is_near_duplicate
from capmill.plan.experiments.resolver import get_builtin_resolver
from capmill.text.frequency import LFT
from capmill.text.vocabulary import build_vocabulary
from capmill.video.plan import plan_spans
from capmill.video.views import View, decode_views


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """The captions of each video file, by split."""
    directory = tmp_path_factory.mktemp("demo") / "demo"
    demo.draw_demo(directory)
    captions_by_split = defaultdict(lambda: defaultdict(list))
    with open(directory / "captions.csv", newline="") as file:
        for row in csv.DictReader(file):
            captions_by_split[row["split"]][f"{directory}/videos/{row['video']}.mp4"].append(
                row["caption"]
            )
    return captions_by_split


@pytest.mark.parametrize("experiment", ["arb", "rsfd", "vmsg"])
def test_the_rare_colours_are_its_low_frequency_words_and_are_tested(splits, experiment):
    text = get_builtin_resolver().resolve_model("demo", experiment).text.to_dict()
    vocabulary, _ = build_vocabulary(list(splits["train"].values()), **text)
    classes = zip(vocabulary.words, vocabulary.classes, strict=True)
    assert {word for word, kind in classes if kind == LFT} == set(demo.RARE_COLOURS)
    assert {captions[0].split()[1] for captions in splits["test"].values()} > set(demo.RARE_COLOURS)


def test_no_test_clip_is_a_near_duplicate_of_a_training_clip(splits):
    def decode_pixels(path):
        (plan,) = plan_spans(path, 8, [(None, None)])
        return decode_views(plan, [View(resize=(16, 16), crop=None)])[0][0].astype(int)

    training = {path: decode_pixels(path) for path in splits["train"]}
    for path in splits["test"]:
        test_pixels = decode_pixels(path)
        nearest = min(training, key=lambda other: np.abs(training[other] - test_pixels).max())
        assert not is_near_duplicate((nearest, None, None), (path, None, None))
