from dataclasses import replace

import numpy as np
import pytest
from networks import random_clips, tiny_model

from capmill.features.bank import ClipFeatures
from capmill.inference.decoding.consensus import compute_expected_cider, select_shortlist
from capmill.inference.decoding.decoder import Decoder
from capmill.inference.decoding.neighbours import Neighbours, compute_regression_weights
from capmill.models.base import CaptionModel
from capmill.models.outputs import Candidate
from capmill.settings.search import SearchSettings

CAPTIONS = [[f"w0 w{n} w{n + 1}", f"W0 w{n}."] * 3 for n in (1, 4, 7, 10)]


def make_candidates(*captions):
    return [Candidate(text, -index) for index, text in enumerate(captions)]


def test_regression_weights_by_hand():
    assert compute_regression_weights(np.ones((1, 1)), np.ones(1)) == pytest.approx([2 / 2.2])
    assert compute_regression_weights(np.ones((2, 2)), np.ones(2)) == pytest.approx([2 / 4.2] * 2)


def test_samples_select_the_most_similar_caption_ignoring_case_and_punctuation():
    neighbours = Neighbours.from_clips(random_clips(4), [], CAPTIONS)
    samples = make_candidates("w1 w2 w3 w7", "W1, w2 w3 w4.", "w6 w2 w3 w4", "w9 w8 w9 w8")
    scores = compute_expected_cider(samples, samples, None, neighbours, SearchSettings(samples=4))
    assert scores.argmax() == 1
    assert compute_expected_cider(
        samples[1:2], make_candidates("w1 w2 w3 w4"), None, neighbours, SearchSettings()
    ) == pytest.approx([10])


def test_neighbours_select_the_caption_of_the_nearest_clip(tmp_path):
    clips, settings = random_clips(4), SearchSettings(neighbours=3)
    Neighbours.from_clips(clips, ["image"], CAPTIONS).save(tmp_path)
    neighbours = Neighbours.load(tmp_path, {})
    inputs = make_candidates(*(texts[0] for texts in CAPTIONS))
    scores = [compute_expected_cider(inputs, [], clip, neighbours, settings) for clip in clips]
    assert [row.argmax() for row in scores] == [0, 1, 2, 3]


def test_the_shortlist_has_the_most_probable_complete_captions():
    neighbours = Neighbours.from_clips(random_clips(4), [], CAPTIONS)  # w0 never ends a caption
    inputs = make_candidates("w1 w0", "", "w1", "w1", "w2", "w3", "w4", "w5", "w6")
    shortlist = select_shortlist(inputs[::-1], neighbours, SearchSettings(beam=1))
    assert [candidate.text for candidate in shortlist] == ["w1", "w2"]


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_consensus_is_independent_of_the_batch_and_rerankers_can_reorder_it(name):
    model, clips = tiny_model(name), random_clips(4)
    settings = SearchSettings(samples=30, neighbours=9)
    decoder = Decoder(model, settings, {}, Neighbours.from_clips(clips, ["image"], CAPTIONS))

    def decode_texts(decoder, clips):
        return [[candidate.text for candidate in choice.candidates] for choice in decoder(clips)]

    first, _, third, _ = decode_texts(decoder, clips)
    assert decode_texts(decoder, clips[2:3]) == [third]
    rerankers = [
        (1, lambda clip, texts: np.array([0, 0, 99])),
        (2, lambda clip, texts: np.array([-500, 0, -150])),
    ]
    reranked = replace(
        decoder, settings=settings.model_copy(update={"rerank": 3}), rerankers=rerankers[:1]
    )
    assert decode_texts(reranked, clips[:1]) == [[first[2], *first[:2], *first[3:]]]
    assert decode_texts(replace(reranked, rerankers=rerankers), clips[:1]) == [
        [first[1], first[2], first[0], *first[3:]]
    ]


class ConstantModel:
    """Returns one caption, and records its input clips."""

    generate = CaptionModel.generate

    def __init__(self, text):
        self.text, self.received = text, []

    def search(self, clips, beam):
        self.received += clips
        return [make_candidates(self.text) for _ in clips]


def test_a_pooled_model_receives_its_own_streams_and_its_candidate_can_be_selected():
    clips = [
        ClipFeatures({"frames": None, "small/image": c.streams["image"]}) for c in random_clips(4)
    ]
    member = Decoder(ConstantModel("w0 w4 w5"), SearchSettings(), {})
    neighbours = Neighbours.from_clips(clips, ["small/image"], CAPTIONS)
    decoder = Decoder(
        ConstantModel("w0 w1 w2"), SearchSettings(neighbours=1), {}, neighbours, {"small": member}
    )
    assert [choice.best.text for choice in decoder(clips[:2])] == ["w0 w1 w2", "w0 w4 w5"]
    assert list(member.model.received[0].streams) == ["image"]
