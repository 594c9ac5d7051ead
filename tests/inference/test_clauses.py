import pytest
from networks import random_clips

from capmill.inference.decoding.clauses import MainVerbDetector
from capmill.inference.decoding.consensus import select_shortlist
from capmill.inference.decoding.neighbours import Neighbours
from capmill.models.outputs import Candidate
from capmill.settings.search import SearchSettings
from capmill.text.words import split_words

ENGLISH = [
    "a man is playing a game",
    "a boy is riding in a game",
    "two girls are cutting a game",
    "a dog is watching",
    "a cook is frying eggs",
    "a man is gaming",
]
SENTENCES = [
    "A cat is asleep.",
    "a woman plays tennis",
    "a woman in red rides a horse",
    "someone cuts bread",
    "a cat watches fish",
    "a chef fries rice",
    "people play chess",
    "two dogs ride a cart",
    "there's a man with a hat",
    "a man wearing a hat is singing",
]
FRAGMENTS = [
    "",
    "a man playing a guitar",
    "a video of a basketball game",
    "a video of a man is talking",
    "a boy enjoying video games",
    "a man who is singing",
    "clips from the plays",
    "a dog play",
]


@pytest.mark.parametrize("caption", SENTENCES + FRAGMENTS)
def test_a_main_verb_is_detected_in_forms_unseen_in_training(caption):
    detector = MainVerbDetector([split_words(text) for text in ENGLISH])
    assert detector.has_main_verb(split_words(caption)) == (caption in SENTENCES)


@pytest.mark.parametrize(
    ("training", "inputs", "expected"),
    [
        (ENGLISH, ["a man playing", "a man plays"], ["a man plays"]),
        (ENGLISH, ["a man playing", "a game"], ["a man playing", "a game"]),
        (
            ["red car", "blue car", "it is a car"],
            ["red car", "it is red"],
            ["red car", "it is red"],
        ),
        (["was ist das", "ein Mann", "eine Frau"], ["ein Mann", "er was"], ["ein Mann", "er was"]),
    ],
)
def test_fragments_are_dropped_only_if_training_has_sentences_and_a_candidate_is_one(
    training, inputs, expected
):
    neighbours = Neighbours.from_clips(random_clips(1), [], [training])
    candidates = [Candidate(text, -index) for index, text in enumerate(inputs)]

    def select_texts(**settings):
        shortlist = select_shortlist(candidates, neighbours, SearchSettings(**settings))
        return [candidate.text for candidate in shortlist]

    assert (select_texts(sentences=True), select_texts()) == (expected, inputs)
