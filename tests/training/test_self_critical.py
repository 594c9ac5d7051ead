import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from networks import CAPTIONS, make_tiny_task
from pycocoevalcap.cider.cider import Cider

from capmill.models.base import TrainableModel
from capmill.models.word_search import State, sample_differentiably
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import load_model_class
from capmill.settings.training import TrainingSettings
from capmill.text.vocabulary import END, UNKNOWN
from capmill.training import loop, self_critical
from capmill.training.checkpoint import Checkpoint
from capmill.training.self_critical import CiderAdvantage, SelfCriticalTrainer


def test_advantages_equal_leave_one_out_cider_with_an_end_token():
    references = [["a dog runs fast", "the dog runs"], ["a cat sits", "a man sits down"]]
    samples = [["a cat sits", "a cat sits on a", "dog"], ["a dog runs", "the dog", "a cat"]]
    targets = {i: [f"{text} eos" for text in references[1 - i]] for i in range(2)}
    rewards = np.array(
        [
            Cider().compute_score(targets, {i: [f"{samples[i][n]} eos"] for i in range(2)})[1]
            for n in range(3)
        ]
    ).T
    expected = [[row[n] - np.delete(row, n).mean() for n in range(3)] for row in rewards]
    np.testing.assert_allclose(CiderAdvantage(references)([1, 0], samples), expected, atol=1e-9)


def test_samples_and_log_probabilities_follow_a_known_distribution():
    """After the first word, END has probability 1/2, and each of two words 1/4."""
    first_word = UNKNOWN + 1
    logits = torch.zeros(first_word + 2)
    logits[END] = math.log(2)
    torch.manual_seed(0)
    (samples,), totals = sample_differentiably(
        lambda state, tokens: (logits.expand(*tokens.shape, -1), state),
        State({"memory": torch.zeros(1)}, {}),
        4000,
        max_words=2,
    )
    expected = {1: 1 / 4, 2: 1 / 8}  # by length; the second word is followed by a forced END
    assert totals[0].exp().tolist() == pytest.approx([expected[len(row)] for row in samples])
    counts = Counter(map(tuple, samples))
    assert len(counts) == 6
    assert all(abs(n / 4000 - expected[len(row)]) < 0.025 for row, n in counts.items())


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_steps_raise_the_mean_reward(name):
    task = make_tiny_task(name, {"dropout": 0.0}, self_critical_samples=16)
    torch.manual_seed(0)
    model, clips = load_model_class(name).create(task), list(range(len(CAPTIONS)))
    trainer, cider = SelfCriticalTrainer(model, task, 1), CiderAdvantage(CAPTIONS)._cider

    def compute_mean_reward():
        samples = model.eval().sample([task.features[i] for i in clips], 30, 1.0)
        captions = [c.text.split() for candidates in samples for c in candidates]
        return cider.score_captions(captions, np.repeat(clips, 30)).mean()

    before = compute_mean_reward()
    for _ in range(40):
        trainer.step(clips, 0.01)
    assert compute_mean_reward() > 1.5 * before


def run_training(directory, monkeypatch, crash_step=None):
    """Epoch 2 of 3 is the best of the first phase, and epoch 5 the best of all."""
    task, history, steps = make_tiny_task("rsfd", {"dropout": 0.3}, averaging=1), [], []
    update = {"self_critical_epochs": 2, "self_critical_batch_size": 2}
    task = replace(task, training=task.training.model_copy(update=update))
    monkeypatch.setattr(loop, "ValidationCider", lambda *_: lambda _: (1, 3, 2, 2, 4)[len(history)])

    class CrashingBatches(self_critical.ClipBatches):
        def batch(self, epoch, step):
            if (epoch, step) == crash_step:
                raise KeyboardInterrupt
            steps.append(super().batch(epoch, step))
            return steps[-1]

    monkeypatch.setattr(loop, "ClipBatches", CrashingBatches)
    checkpoint = Checkpoint(directory / "checkpoint.pt", 1e-9)
    arguments = task, task.features, CAPTIONS, checkpoint, history.append
    return loop.train_model(load_model_class("rsfd"), *arguments), steps


def test_a_resumed_second_phase_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    expected, steps = run_training(tmp_path / "a", monkeypatch)
    assert expected.best_epoch == 5 and expected.history[-1].learning_rate == pytest.approx(5e-5)
    assert Counter(i for step in steps for i in step) == dict.fromkeys(range(len(CAPTIONS)), 2)
    for crash_step in [(3, 0), (3, 1), (4, 0)]:
        with pytest.raises(KeyboardInterrupt):
            run_training(tmp_path / "b", monkeypatch, crash_step)
    resumed, _ = run_training(tmp_path / "b", monkeypatch)
    torch.testing.assert_close(
        resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )


def test_an_unsupported_model_fails_before_training(tmp_path):
    class Unsupported(load_model_class("rsfd")):
        sample_with_gradients = TrainableModel.sample_with_gradients
        loss = None

    task = make_tiny_task("rsfd", self_critical_epochs=1)
    with pytest.raises(CapmillError, match="Unsupported does not implement"):
        loop.train_model(Unsupported, task, [], CAPTIONS, Checkpoint(tmp_path / "c", 1), print)


def test_default_settings_keep_their_released_serialisation():
    assert not TrainingSettings().to_dict().keys() & set(TrainingSettings.sparse_keys)
    assert TrainingSettings(self_critical_epochs=2).to_dict()["self_critical_epochs"] == 2
