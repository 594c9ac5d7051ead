import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from networks import CAPTIONS, VOCABULARY, make_tiny_task

from capmill.features.bank import ClipFeatures, FeatureBank, select_segment_points
from capmill.models import word_batches
from capmill.models.word_batches import NegativeSampler
from capmill.settings.registry import load_model_class


def make_batches(name, task=None, **network):
    task = task or make_tiny_task(name, network)
    return load_model_class(name).create(task).batches(task)


def test_a_bank_is_a_sequence_of_clips():
    clips = [np.arange(n * 2, dtype=np.float16).reshape(n, 2) for n in (3, 1, 2)]
    bank = FeatureBank({"a": iter(clips)}, ["x", None, "y"])
    assert [clip.streams["a"].tolist() for clip in bank] == [clip.tolist() for clip in clips]
    assert [clip.category for clip in bank[1:]] == [None, "y"]
    assert isinstance(bank[-1], ClipFeatures) and not list(FeatureBank({"a": []}, []))


def test_epoch_contains_each_caption_once_with_its_video_and_label():
    task = make_tiny_task("rsfd", {"category_labels": True})
    batches, epochs = make_batches("rsfd", task), []
    for epoch in (0, 1):
        decoded = []
        for batch in (batches.batch(epoch, step) for step in range(batches.steps)):
            for row, tokens in enumerate(batch.tokens.tolist()):
                decoded.append(VOCABULARY.decode(token for token in tokens if token > 3))
                video = next(n for n, captions in enumerate(CAPTIONS) if decoded[-1] in captions)
                image = task.features[video].streams["image"]
                assert batch.videos.streams["image"][row].tolist() == image.tolist()
                assert batch.videos.labels[row] == video % 3
        epochs.append(decoded)
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(np.ravel(CAPTIONS))
    assert epochs[0] != epochs[1]


def test_each_segment_gives_its_middle_point():
    assert select_segment_points(np.array([12, 2]), 4).tolist() == [[1, 4, 7, 10], [0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rsfd", [{n, n + 1, n + 2} for n in (0, 3, 6, 9)]), ("vmsg", [{1}, {4}, {7}, {10}])],
)
def test_only_rsfd_jitters_segment_points(name, expected):
    bank = FeatureBank({"image": [np.arange(12.0)[:, None]] * 8}, [None] * 8)
    batches = make_batches(name, replace(make_tiny_task(name, {"segments": 4}), features=bank))
    sampled = torch.cat([batches.batch(0, step).videos.streams["image"] for step in range(4)])
    assert [set(column.tolist()) for column in sampled[..., 0].T] == expected


def test_device_cached_streams_give_identical_batches(monkeypatch):
    before = make_batches("vmsg").batch(1, 2)
    monkeypatch.setattr(
        word_batches, "get_device_cache_bytes", lambda device: 8 * 4 * 2 * (9 + 1 + 4)
    )
    batches = make_batches("vmsg")
    assert list(batches.resident) == ["image", "category"]
    after = batches.batch(1, 2)
    torch.testing.assert_close(after.videos.streams, before.videos.streams, rtol=0, atol=0)
    torch.testing.assert_close(after.negatives.streams, before.negatives.streams, rtol=0, atol=0)


def test_negatives_share_no_content_word_or_the_fewest():
    videos = [
        ["a dog is running"],
        ["the Dog sleeps", "a cat"],
        ["a cat is running"],
        ["a car is there"],
    ]
    sampled = (
        NegativeSampler(videos, 0)
        .sample_negatives(np.repeat(np.arange(4), 50), np.random.default_rng(0))
        .reshape(4, 50)
    )
    assert [set(row) for row in sampled.tolist()] == [{3}, {3}, {3}, {0, 1, 2}]
    sampled = NegativeSampler([["red dog runs"], ["red dog"], ["red cat"]], 0).sample_negatives(
        np.zeros(20, int), np.random.default_rng(0)
    )
    assert set(sampled.tolist()) == {2}


def test_negative_sampler_memory_is_linear_in_video_count():
    def measure_peak_memory(count):
        rng = random.Random(0)
        videos = [[" ".join(f"w{rng.randrange(300)}" for _ in range(9))] for _ in range(count)]
        tracemalloc.start()
        NegativeSampler(videos, 0)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(4000) < 11 * measure_peak_memory(400)
