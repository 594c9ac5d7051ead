import random

import pytest
import torch

from capmill.models.vlm import decoding
from capmill.models.vlm.repetition import RepeatLimit, choose_max_repeat, compute_longest_repeat

END, SUFFIX, VOCABULARY_SIZE = 0, 1, 5  # the other tokens start a word


def starts_word(token):
    return token > SUFFIX


def format_tokens(tokens):
    return "".join(f" w{token}" if starts_word(token) else "s" for token in tokens if token != END)


class LoopingCache:
    """Two clips, whose next token depends only on the last one, and is rarely the end."""

    def __init__(self, seed):
        generator = torch.Generator().manual_seed(seed)
        self.table = torch.randn(VOCABULARY_SIZE, VOCABULARY_SIZE, generator=generator)
        self.table[:, END], self.table[SUFFIX, SUFFIX] = -20, -30
        self.clips, self.logits = [0, 1], self.table[[2, 3]]

    def append_tokens(self, rows, tokens):
        self.clips, self.logits = [self.clips[row] for row in rows], self.table[tokens]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", 0),
        ("a dog runs", 0),
        ("a dog and a cat", 1),
        ("the man in a hat sees the man in a coat", 4),
        ("go go go go", 3),
    ],
)
def test_the_longest_repeat_by_hand(text, expected):
    assert compute_longest_repeat(text) == expected


def test_only_paragraphs_get_a_limit_and_it_follows_their_repeats():
    plain = " ".join(f"w{number}" for number in range(40))
    templated = f"the camera cuts to {plain} the camera cuts to"
    assert choose_max_repeat(["a man and a man and a man"]) is None
    assert choose_max_repeat([plain, plain, templated]) == 2
    assert choose_max_repeat([plain, templated, templated]) == 4


def test_only_the_first_token_of_a_word_is_forbidden():
    limit = RepeatLimit(2, starts_word)
    assert limit.find_forbidden_tokens((2, 3, SUFFIX, 4, 2, 3)) == []
    assert limit.find_forbidden_tokens((2, 3, SUFFIX, 4, 2, 3, SUFFIX)) == [4]
    assert limit.find_forbidden_tokens((SUFFIX,) * 9) == []


@pytest.mark.parametrize("seed", range(10))
def test_no_beam_or_sample_repeats_more_words_than_the_limit(seed):
    word_count = random.Random(seed).randint(1, 3)
    unlimited = decoding.StopCriterion((END,), 40)
    stop = decoding.StopCriterion((END,), 40, repeat_limit=RepeatLimit(word_count, starts_word))
    [[looping], _] = decoding.run_beam_search(LoopingCache(seed), 1, unlimited)
    assert compute_longest_repeat(format_tokens(looping.tokens)) > word_count
    beams = decoding.run_beam_search(LoopingCache(seed), 3, stop)
    samples = decoding.sample_hypotheses(LoopingCache(seed), decoding.draw_uniforms(4, 40), 1, stop)
    texts = [format_tokens(h.tokens) for hypotheses in (*beams, *samples) for h in hypotheses]
    assert max(map(compute_longest_repeat, texts)) == word_count
