import pytest
import torch
from networks import CAPTIONS, make_tiny_task

from benchmarks import plain_scores
from capmill.models.base import TrainableModel
from capmill.models.outputs import Candidate
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import load_model_class
from capmill.settings.training import TrainingSettings
from capmill.training import loop
from capmill.training.checkpoint import Checkpoint
from capmill.training.trainer import Trainer
from capmill.training.validation import ValidationCider


class SimulatedCrash(Exception):
    pass


def run_training(name, directory, monkeypatch, crash_epoch=None, **settings):
    """Return the outcome and each epoch's validated weights. Epoch 2 scores highest."""
    task = make_tiny_task(name, {"dropout": 0.3}, **{"averaging": 1} | settings)
    history, validated = [], {}

    class RecordingModel(load_model_class(name)):
        def learning_rate(self, settings, epoch, epochs):
            if epoch == crash_epoch:
                raise SimulatedCrash
            return super().learning_rate(settings, epoch, epochs)

        def search(self, clips, beam):
            assert not self.training
            validated[len(history) + 1] = self.output.weight.clone()
            return super().search(clips, beam)

    monkeypatch.setattr(loop, "ValidationCider", lambda *_: lambda _: (1, 3, 2)[len(history)])
    checkpoint = Checkpoint(directory / "checkpoint.pt", 1e-9)
    outcome = loop.train_model(
        RecordingModel, task, task.features, CAPTIONS, checkpoint, history.append
    )
    assert history == outcome.history and not outcome.model.training
    return outcome, validated


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch, name):
    uninterrupted, validated = run_training(name, tmp_path / "a", monkeypatch)
    assert uninterrupted.best_epoch == 2 and torch.equal(
        uninterrupted.model.output.weight, validated[2]
    )
    assert not torch.equal(validated[2], validated[3])
    for epoch in [0.5, 1, 2.75]:
        with pytest.raises(SimulatedCrash):
            run_training(name, tmp_path / "b", monkeypatch, epoch)
    resumed, _ = run_training(name, tmp_path / "b", monkeypatch)
    torch.testing.assert_close(
        resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0
    )
    assert [epoch.loss for epoch in resumed.history] == [
        epoch.loss for epoch in uninterrupted.history
    ]


def test_ema_changes_final_weights_but_not_losses(tmp_path, monkeypatch):
    with_ema, without = (
        run_training("rsfd", tmp_path / str(n), monkeypatch, averaging=n, decay=0.5)[0]
        for n in (1, 0)
    )
    assert [epoch.loss for epoch in with_ema.history] == [epoch.loss for epoch in without.history]
    assert not torch.equal(with_ema.model.output.weight, without.model.output.weight)
    assert [epoch.learning_rate for epoch in without.history] == [5e-4, 2.5e-4, 1.25e-4]


class LinearModel(TrainableModel):
    """A token-free model trained by SGD, whose gradient equals its batch."""

    steps = examples = 2
    create = classmethod(lambda cls, task: cls())
    load = sample = save = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.frozen = torch.nn.Parameter(torch.ones(1000), requires_grad=False)

    def batches(self, task):
        return self

    def batch(self, epoch, step):
        return torch.tensor([-1.0, 0])

    def loss(self, batch):
        return self.weight @ batch

    def optimizer(self, settings):
        return torch.optim.SGD([self.weight], 1e9)

    def learning_rate(self, settings, epoch, epochs):
        return epoch

    def learned_state(self):
        return {"weight": self.weight}

    def search(self, clips, beam):
        predictions = ["A dog runs.", "A cat sits."] if self.weight[0] == 3 else ["Nothing."] * 2
        return [[Candidate(text, 0)] for text in predictions]


def test_loop_accepts_any_trainable_model(tmp_path):
    task, checkpoint = make_tiny_task("rsfd"), Checkpoint(tmp_path / "c.pt", 1e-9)
    references = [["a dog runs"], ["a cat sits"]]
    outcome = loop.train_model(
        LinearModel, task, task.features[:2], references, checkpoint, lambda _: None
    )
    # Rates of 0, 0.5, 1 and 1.5 take the weight to 3 in two epochs.
    assert outcome.best_epoch == 2 and outcome.model.weight.tolist() == [3, 0]
    assert [epoch.cider for epoch in outcome.history] == pytest.approx([0, 750, 0])
    assert list(checkpoint.load()["trainer"]["weights"]) == ["weight"]


def make_trainer(**settings):
    return Trainer(LinearModel(), TrainingSettings(**settings), "float32", torch.device("cpu"), 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [-3, 4]), ({"clip_value": 3.5}, [-3, 3.5]), ({"clip_norm": 1}, [-0.6, 0.8])],
)
def test_clipping_by_hand(settings, expected):
    trainer = make_trainer(**settings)
    trainer.step(torch.tensor([3.0, -4]), 1)
    assert trainer.model.weight.tolist() == pytest.approx(expected)


def test_learning_rate_schedule():
    paper = TrainingSettings(epochs=50, decay=0.9, least_learning_rate=5e-5)
    rates = [paper.compute_learning_rate(epoch, 50) for epoch in (0, 2, 40)]
    assert rates == pytest.approx([5e-4, 4.05e-4, 5e-5])
    auto, network = TrainingSettings(decay=0.9), make_tiny_task("rsfd").network
    assert [auto.get_epoch_count(network, n) for n in (130_000, 12_000, 6000, 600)] == [
        12,
        12,
        24,
        100,
    ]
    assert paper.get_epoch_count(network, 600) == 50
    assert auto.compute_learning_rate(2, 24) == pytest.approx(auto.compute_learning_rate(1, 12))


def test_the_ema_by_hand():
    trainer, expected = make_trainer(averaging=1), 0
    # The horizon grows by a quarter of a step each step, until it is an epoch of 2 steps.
    for weight, horizon in enumerate([1.25, 1.5, 1.75, 2, 2, 2], 1):
        trainer.step(torch.tensor([-1.0, 0]), 1)
        expected += (weight - expected) / horizon
        with trainer.use_eval_weights():
            assert trainer.model.weight[0].item() == pytest.approx(expected)
        assert trainer.model.weight[0].item() == weight


def test_validation_cider_equals_pycocoevalcaps():
    references = {
        "a": ["A man's dog cannot run.", "the dog can not run"],
        "b": ["He paid $5 (in the U.S.) for a t-shirt", "a t-shirt for 5 dollars"],
        "c": ["they're gonna win", "A team wins!"],
    }
    cider = ValidationCider(
        list(references.values()), "a man's dog cannot run t-shirt u.s 5 they're gonna win".split()
    )
    for captions in (
        ["a man's dog cannot run", "a t-shirt", "they're gonna win"],
        ["The dog can't run.", "he paid $5 (in the u.s.)", "they're gonna win"],
    ):
        predictions = plain_scores.tokenize_captions(
            {k: [c] for k, c in zip(references, captions, strict=True)}
        )
        expected, _ = plain_scores.Cider().compute_score(
            plain_scores.tokenize_captions(references), predictions
        )
        assert cider(captions) == pytest.approx(100 * expected)


def test_corrupt_checkpoint_is_ignored(tmp_path):
    checkpoint = Checkpoint(tmp_path / "c.pt", 1)
    checkpoint.save({"weights": torch.ones(9999)})
    data = checkpoint.path.read_bytes()
    checkpoint.path.write_bytes(data[:20000] + b"x" + data[20001:])
    assert checkpoint.load() is None


def test_non_finite_loss_raises_and_is_not_checkpointed(tmp_path, monkeypatch):
    with pytest.raises(CapmillError, match="The loss became nan at step 2 of epoch 1"):
        run_training("rsfd", tmp_path, monkeypatch, learning_rate=1e30)
    assert len(Checkpoint(tmp_path / "checkpoint.pt", 1).load()["loop"]["losses"]) == 1
