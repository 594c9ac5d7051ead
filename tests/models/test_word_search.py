import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from networks import MAX_WORDS, VARIANTS, VOCABULARY, random_clips, tiny_model

from benchmarks import plain_rsfd, plain_search, plain_vmsg
from capmill.features.bank import ClipFeatures
from capmill.inference.decoding.decoder import Decoder
from capmill.models.word_search import State, run_beam_search, sample_hypotheses, select_top_k
from capmill.runtime.errors import CapmillError
from capmill.settings.search import SearchSettings
from capmill.text.vocabulary import END, SPECIAL_TOKENS, START, UNKNOWN

parametrize_variants = pytest.mark.parametrize(("name", "network"), VARIANTS)
ONE_VIDEO = State({"video": torch.zeros(1)}, {})


def step_bigram_model(state, tokens):
    """A bigram model whose most probable first tokens are END and UNKNOWN."""
    probabilities = torch.zeros(6, 6) + 1e-12
    probabilities[START] = torch.tensor([0, 0, 0.3, 0.3, 0.25, 0.15])
    probabilities[4] = torch.tensor([0, 0, 0.35, 0, 0.33, 0.32])
    probabilities[5, END] = 1
    return probabilities[tokens].log(), state


def test_wider_beam_finds_higher_score():
    (narrow,), (wide,) = (run_beam_search(step_bigram_model, ONE_VIDEO, beam, 3) for beam in (1, 2))
    assert narrow[0].tokens == (4,)
    assert narrow[0].log_probability == pytest.approx(math.log(0.25 * 0.35))
    assert wide[0].tokens == (5,) and wide[0].normalised_score == pytest.approx(math.log(0.15) / 2)


def test_samples_follow_masked_distribution():
    uniforms = np.random.default_rng(0).random((8000, 4), np.float32)
    results = sample_hypotheses(step_bigram_model, ONE_VIDEO, uniforms)
    counts = Counter(hypothesis.tokens for hypothesis in results)
    expected = {(5,): 0.375, (4,): 0.625 * 0.35, (4, 5): 0.625 * 0.32, (4, 4, 4): 0.625 * 0.33**2}
    assert {tokens: counts[tokens] / 8000 for tokens in expected} == pytest.approx(
        expected, abs=0.015
    )
    scores = {hypothesis.tokens: hypothesis.log_probability for hypothesis in results}
    assert scores[4, 5] == pytest.approx(math.log(0.25 * 0.32))
    low_temperature_counts = Counter(
        hypothesis.tokens[0]
        for hypothesis in sample_hypotheses(step_bigram_model, ONE_VIDEO, uniforms, 0.5)
    )
    assert low_temperature_counts[4] / 8000 == pytest.approx(25**2 / (25**2 + 15**2), abs=0.015)


@parametrize_variants
def test_a_beam_of_one_is_greedy(name, network):
    model, clips = tiny_model(name, **network), random_clips(6)
    for clip, results in zip(clips, model.search(clips, 1), strict=True):
        state, tokens = model.encode(model.video_batch([clip])), [START]
        while len(tokens) <= MAX_WORDS and tokens[-1] != END:
            logits, state = model.step(state, torch.tensor([tokens[-1:]]))
            allowed = [
                t for t in range(logits.shape[-1]) if t > UNKNOWN or (t == END and len(tokens) > 1)
            ]
            tokens.append(max(allowed, key=lambda t: logits[0, 0, t].item()))
        assert results[0].text == VOCABULARY.decode(token for token in tokens[1:] if token != END)


@parametrize_variants
@pytest.mark.parametrize("stock_layers", [False, True])
def test_search_and_explanations_match_reference(name, network, stock_layers):
    model, clips = (
        tiny_model(name, int(stock_layers), stock_layers=stock_layers, **network),
        random_clips(12),
    )
    actual = [results[0].text for results in model.search(clips, 4)]
    reference = plain_search.PlainModel(
        model, (plain_rsfd if name == "rsfd" else plain_vmsg).Stepper
    )
    assert (
        actual == [results[0].text for results in reference.search(clips, 4)]
        and len(set(actual)) > 1
    )
    records = reference.explain(clips, actual)
    for words, expected in zip(model.explain(clips, actual), records, strict=True):
        for word, record in zip(words, expected, strict=True):
            assert word.word == record["word"]
            assert word.probability == pytest.approx(record["probability"], abs=2e-4)
            for group, other in zip(word.groups or [], record["groups"] or [], strict=True):
                assert group.phrase == other["phrase"]
                assert [group.weight, *group.frames] == pytest.approx(
                    [other["weight"], *other["frames"]], abs=2e-3
                )


@parametrize_variants
def test_candidate_score_includes_words_and_end_token(name, network):
    model, clips = tiny_model(name, **network), random_clips(1)
    for candidate in [*model.search(clips, 3)[0], *model.sample(clips, 3, 0.7)[0]]:
        tokens = [START, *VOCABULARY.encode(candidate.text), END]
        state, total = model.encode(model.video_batch(clips)), 0
        for token, next_token in itertools.pairwise(tokens):
            logits, state = model.step(state, torch.tensor([[token]]))
            total += logits[0, 0].log_softmax(0)[next_token].item()
        assert candidate.log_probability == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_captions_are_well_formed_and_batch_invariant(name):
    model, clips = tiny_model(name), random_clips(5)
    for search in (lambda batch: model.search(batch, 40), lambda batch: model.sample(batch, 9, 1)):
        for clip, results in zip(clips, search(clips), strict=True):
            captions = [candidate.text.split() for candidate in results]
            assert all(1 <= len(words) <= MAX_WORDS for words in captions)
            assert not {word for words in captions for word in words} & set(SPECIAL_TOKENS)
            assert captions[:5] == [other.text.split() for other in search([clip])[0][:5]]


def test_semantic_groups_use_only_the_prefix():
    (words,) = tiny_model("vmsg").explain(random_clips(1), ["w3 w1 w4 w5 w9"])
    assert [group.phrase for group in words[0].groups] == ["<start>"]
    assert [group.phrase for group in words[1].groups] == ["w3"]
    for word in words:
        assert sum(group.weight for group in word.groups) == pytest.approx(1, abs=0.01)
        assert all(sum(group.frames) == pytest.approx(1, abs=0.01) for group in word.groups)


def test_unknown_and_truncated_words_have_no_probability():
    captions = ["W1 zebra w2.", "w1 " * (MAX_WORDS + 1), ""]
    known = [
        [word.probability is not None for word in words]
        for words in tiny_model("vmsg").explain(random_clips(3), captions)
    ]
    assert known == [[True, False, True], [True] * MAX_WORDS + [False], []]


def test_a_category_changes_the_scores_and_an_unseen_one_counts_as_unknown():
    model, (clip,) = tiny_model("rsfd", category_labels=True, labels="ab"), random_clips(1)
    none, a, b, unseen = (
        model.search([ClipFeatures(clip.streams, category)], 2) for category in (None, *"abz")
    )
    assert list(model.categories) == ["a", "b"]
    assert unseen == none and none != a != b != none


def test_nan_weights_raise_an_error():
    model = tiny_model("vmsg")
    model.output.weight.data.fill_(torch.nan)
    with pytest.raises(CapmillError, match="no caption a finite probability"):
        model.search(random_clips(2), 2)


@parametrize_variants
def test_search_word_probabilities_match_explain(name, network):
    model, clips = tiny_model(name, **network), random_clips(12)
    decoder = Decoder(model, SearchSettings(beam=4), {})
    choices = decoder(clips)
    expected = model.explain(clips, [choice.best.text for choice in choices])
    if name == "rsfd":
        model.explain = None  # it needs no second pass
    for actual, reference in zip(decoder.explain(clips, choices), expected, strict=True):
        assert [(w.word, w.groups) for w in actual] == [(w.word, w.groups) for w in reference]
        assert [w.probability for w in actual] == pytest.approx(
            [w.probability for w in reference], abs=2e-4
        )


@pytest.mark.parametrize("words", [7, 767, 768, 799, 10_537])
def test_top_k_matches_full_sort(words):
    scores = torch.randn(9, 5, words, generator=torch.Generator().manual_seed(words))
    scores[0, :, -6:] += 9  # the remainder after grouping
    scores[1, :, :: max(words // 32, 1)] += 9  # all in one group
    values, indices = scores.sort(descending=True)
    best, results = select_top_k(scores, 6)
    assert torch.equal(best, values[..., :6]) and torch.equal(results, indices[..., :6])
