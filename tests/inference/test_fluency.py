import pytest
import torch

from capmill.inference.decoding.rerankers import FluencyReranker
from capmill.stages.model import LANGUAGE_MODEL


@pytest.fixture(scope="module")
def fluency():
    return FluencyReranker(LANGUAGE_MODEL, torch.device("cpu"))


@torch.no_grad()
def test_a_padded_batch_equals_the_librarys_loss_on_each_sentence(fluency):
    captions = ["dogs run", "a woman in a white shirt is talking about her hair", "squidward"]
    for caption, score in zip(captions, fluency(None, captions), strict=True):
        sentence = f"<|endoftext|>{caption[0].upper()}{caption[1:]}."
        tokens = torch.tensor([fluency.tokenizer.encode(sentence)])
        assert score == pytest.approx(-fluency.network(tokens, labels=tokens).loss.item(), abs=1e-3)


@torch.no_grad()
@pytest.mark.parametrize(
    "pair",
    [
        ["a man is driving a car", "a man is driving a song"],
        ["a woman is showing how to use a computer", "a woman is talking about how to a computer"],
        ["a man is talking to a woman", "a man is talking to a"],
    ],
)
def test_a_fluent_sentence_scores_higher_than_a_disfluent_one(fluency, pair):
    fluent, disfluent = fluency(None, pair)
    assert fluent > disfluent
