import pytest
import torch
from networks import VARIANTS, make_batch, make_random_batch, tiny_model

from benchmarks import plain_rsfd, plain_vmsg
from capmill.models import cpu, rsfd
from capmill.models.inputs import StreamShape
from capmill.models.word_level import DataSpec
from capmill.settings.registry import load_model_class
from capmill.text.vocabulary import PAD, Vocabulary

parametrize_variants = pytest.mark.parametrize(("name", "network"), VARIANTS)


def compute_gradients(loss, model):
    """This raises for a parameter that the loss does not reach."""
    return torch.autograd.grad(loss, list(model.parameters()))


@parametrize_variants
@pytest.mark.parametrize("use_gpu_path", [False, True])
@pytest.mark.parametrize(("seed", "lengths"), [(0, (7, 6, 5, 3, 1)), (1, (5, 4, 4, 2)), (2, (1,))])
def test_loss_and_gradients_match_reference(
    name, network, use_gpu_path, seed, lengths, monkeypatch
):
    monkeypatch.setattr(rsfd, "_LABEL_DROPOUT", 0)
    monkeypatch.setattr(cpu, "_ACTIVATIONS_PER_BLOCK", 300)
    model = tiny_model(name, seed, stock_layers=use_gpu_path, **network).train()
    batch = make_random_batch(model, lengths, bucketed=use_gpu_path, smoothing=0.1 * seed)
    expected = (plain_rsfd if name == "rsfd" else plain_vmsg).loss(model, batch)
    actual = model.loss(batch)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        compute_gradients(actual, model), compute_gradients(expected, model), rtol=1e-3, atol=2e-4
    )


@parametrize_variants
def test_optimised_layers_are_used_only_on_cpu(name, network):
    def get_optimised_modules(model):
        module_names = {type(layer).__module__ for layer in model.modules()}
        return module_names & {"capmill.runtime.cpu_layers", "capmill.models.cpu"}

    assert not get_optimised_modules(
        tiny_model(name, stock_layers=True, **network).placed(torch.device("meta"))
    )
    assert len(get_optimised_modules(tiny_model(name, **network))) == 2


def compute_training_logits(model, batch):
    """Return the logits (positions, vocabulary) that the loss uses for a single caption."""
    captured = []
    with model.word_loss.register_forward_pre_hook(lambda _, args: captured.append(args[0])):
        model.loss(batch)
    return model.output(captured[0][: int((batch.tokens != PAD).sum()) - 1])


@parametrize_variants
def test_decoder_is_causal(name, network):
    model = tiny_model(name, **network)
    batch = make_random_batch(model, [7])
    before = compute_training_logits(model, batch)
    for position in range(1, 8):
        tokens = batch.tokens.clone()
        tokens[0, position] = 5 if tokens[0, position] != 5 else 6
        after = compute_training_logits(
            model, make_batch(model, batch.videos, tokens, batch.negatives)
        )
        torch.testing.assert_close(after[:position], before[:position])
        assert not torch.allclose(after[position], before[position])


@parametrize_variants
def test_incremental_logits_match_teacher_forcing(name, network):
    model = tiny_model(name, **network)
    batch = make_random_batch(model, [7])
    batch.videos.labels.fill_(2)
    state, step_logits = model.encode(batch.videos), []
    for token in batch.tokens[0, :-1]:
        logits, state = model.step(state, token.view(1, 1))
        step_logits.append(logits[0, 0])
    torch.testing.assert_close(
        torch.stack(step_logits), compute_training_logits(model, batch), rtol=1e-4, atol=1e-4
    )


@parametrize_variants
@pytest.mark.parametrize("use_gpu_path", [False, True])
def test_bfloat16_gradient_is_close_to_float32(name, network, use_gpu_path):
    model = tiny_model(name, stock_layers=use_gpu_path, **network).train()
    batch = make_random_batch(model, bucketed=use_gpu_path)
    with torch.autocast("cpu", torch.bfloat16):
        low = model.loss(batch)
    low, full = (
        torch.cat([g.flatten() for g in compute_gradients(loss, model)])
        for loss in (low, model.loss(batch))
    )
    assert torch.cosine_similarity(low, full, 0) > 0.98


@pytest.mark.parametrize(("name", "network"), [VARIANTS[0], VARIANTS[2], VARIANTS[-1], VARIANTS[4]])
def test_dropout_positions_match_reference(name, network, monkeypatch):
    """Each dropout becomes a deterministic function of its rate, so a misplaced one is detected."""

    def perturb(x, p, training, inplace=False):
        return x * (1 + p * x.sin()) if training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", perturb)
    rates = {"dropout": 0.5} | ({"phrase_dropout": 0.2} if name == "vmsg" else {})
    model = tiny_model(name, stock_layers=True, **network | rates).train()
    batch = make_random_batch(model)
    expected = (plain_rsfd if name == "rsfd" else plain_vmsg).loss(model, batch)
    torch.testing.assert_close(model.loss(batch), expected, rtol=1e-5, atol=1e-5)
    assert abs(tiny_model(name, stock_layers=True, **network).train().loss(batch) - expected) > 1e-3


def test_label_dropout_rate():
    model, captured = tiny_model("rsfd", category_labels=True, labels="ab"), []
    batch = make_random_batch(model, [1] * 2000)
    batch.videos.labels.fill_(1)
    model.category_embedding.register_forward_pre_hook(lambda _, args: captured.append(args[0]))
    model.eval().loss(batch), model.train().loss(batch)
    fractions = [(labels == 0).float().mean().item() for labels in captured]
    assert fractions[0] == 0 and fractions[1] == pytest.approx(0.1, abs=0.02)


def test_fad_can_be_disabled_at_inference():
    assert not torch.equal(tiny_model("rsfd").table, tiny_model("rsfd").embedding.weight)
    model = tiny_model("rsfd", fad_at_inference=False)
    assert torch.equal(model.table, model.embedding.weight)


def count_affine(inputs, outputs):
    return (inputs + 1) * outputs


WORDS, D, FRAME = 10_000, 512, 2 * 300 + 2 * 64
ARB = (
    2 * (count_affine(2048, D) + 2 * count_affine(D, D) + 2 * D)  # highway encoders with their batch norms
    + (WORDS + 29) * D + 2 * D  # words, positions and their layer norm
    + 8 * count_affine(D, D) + count_affine(D, 2048) + count_affine(2048, D)  # two attentions and the feed-forward
    + D * WORDS
)  # fmt: skip
VMSG_MEAN = (
    2 * count_affine(2048, 300) + count_affine(400, 64) + count_affine(69, 64) + WORDS * 300
    + 3 * count_affine(300, 32) + count_affine(32, 300) + count_affine(300, D) + count_affine(D, 300) + 4 * 300  # phrases
    + 300 * D + count_affine(FRAME, D) + D  # the aligner
    + 4 * (count_affine(FRAME + 2 * 300, D) + count_affine(D, D)) + count_affine(D, WORDS)  # the LSTM and its output
)  # fmt: skip


@pytest.mark.parametrize(
    ("name", "network", "expected"),
    [
        ("rsfd", {"fad": False, "dss": False}, ARB),
        ("rsfd", {}, ARB + 4 * D * D),
        ("vmsg", {"semantic_attention": False}, VMSG_MEAN),
        ("vmsg", {}, VMSG_MEAN + 300 * D + count_affine(FRAME, D) + D * D + D),
    ],
)
def test_parameter_counts_at_the_papers_sizes(name, network, expected):
    streams = dict.fromkeys(["image", "motion"], StreamShape("vectors", 2048))
    if name == "vmsg":
        streams |= {"category": StreamShape("category", 1), "audio": StreamShape("sound", 69)}
    vocabulary = Vocabulary([""] * WORDS, [], [1, 2] * (WORDS // 2), 28)
    model_type = load_model_class(name)
    model = model_type(model_type.Settings(**network), DataSpec(streams, 30, vocabulary, []))
    assert sum(parameter.numel() for parameter in model.parameters()) == expected
