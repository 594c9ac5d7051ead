"""capmill's SmolVLM implementation, against transformers and PEFT on a tiny random checkpoint."""

import json
import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from vlm.checkpoints import tiny_smolvlm

from capmill.features.backbones.smolvlm import SmolVlmEncoder as Backbone
from capmill.features.bank import ClipFeatures
from capmill.features.spec import FeatureSpec, Weights
from capmill.models.base import TrainingTask
from capmill.models.card import ModelCard, TrainingRecord
from capmill.models.vlm import smolvlm
from capmill.models.vlm.smolvlm import SmolVlm
from capmill.models.vlm.stream import ModelStream
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import BACKBONES
from capmill.settings.training import TrainingSettings
from capmill.settings.vlm import PROMPT, VlmSettings
from capmill.storage.files import compute_digest

CPU = torch.device("cpu")
CAPTIONS = [
    ["A red square moves left.", "A red square moves up!", "A red ball", "A red ball"],
    ["Ein Würfel fällt. Then it goes down, 下へ。"],
    ["The <image> is blue <end_of_utterance> on the box.", "the dog goes over"],
]
# Two frames of each clip, each of 4 x 4 colours.
FRAMES = (
    np.random.default_rng(0)
    .integers(0, 256, (3, 2, 4, 4, 3), np.uint8)
    .repeat(128, 2)
    .repeat(128, 3)
)


def make_streams(checkpoint, precision="float32"):
    weights = Weights(
        backbone="smolvlm-500m-512", path=str(checkpoint), sha256=compute_digest(checkpoint.name)
    )
    return {"frames": FeatureSpec(weights=weights, points=2, kind="tokens", precision=precision)}


@pytest.fixture(scope="module")
def clips(checkpoint):
    backbone = Backbone("smolvlm-500m-512", checkpoint, CPU, "float32")
    return [ClipFeatures({"frames": backbone(f[:, None], False)["features"]}) for f in FRAMES]


@pytest.fixture(scope="module")
def task(checkpoint, clips):
    return TrainingTask(
        network=VlmSettings(rank=4, alpha=8),
        training=TrainingSettings(batch_size=3, learning_rate=0.02),
        seed=0,
        streams=make_streams(checkpoint),
        features=clips,
        captions=CAPTIONS,
        vocabulary=None,
        starting_model=None,
        device=CPU,
        precision="float32",
    )


def train_model(task, steps):
    torch.manual_seed(0)
    model = SmolVlm.create(task)
    batches, optimizer = model.batches(task), model.optimizer(task.training)
    for epoch in range(steps):
        optimizer.zero_grad()
        model.loss(batches.batch(epoch, 0)).backward()
        optimizer.step()
    model.zero_grad()
    return model


@pytest.fixture(scope="module")
def model(task):
    """Trained, so that its captions end, and at different lengths."""
    return train_model(task, 80)


@pytest.fixture(scope="module")
def saved(model, task, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    card = ModelCard(model="vlm", network=task.network.to_dict(), streams=task.streams)
    record = TrainingRecord.model_construct(precision="float32")
    return card.model_copy(update={"state": model.save(directory), "training": record}), directory


class ReferenceModel:
    def __init__(self, checkpoint, adapter):
        self.processor = AutoProcessor.from_pretrained(checkpoint, do_image_splitting=False)
        base = AutoModelForImageTextToText.from_pretrained(checkpoint)
        self.model = PeftModel.from_pretrained(base, adapter, is_trainable=True)

    def build_inputs(self, clip):
        content = [{"type": "image", "image": Image.fromarray(frame)} for frame in FRAMES[clip]]
        return self.processor.apply_chat_template(
            [{"role": "user", "content": [*content, {"type": "text", "text": PROMPT}]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def logits(self, clip, caption):
        """For each token of the caption and for its end; and those tokens."""
        inputs, tokenizer = self.build_inputs(clip), self.processor.tokenizer
        answer = tokenizer.encode(f" {caption}", split_special_tokens=True)
        answer = torch.tensor([*answer, tokenizer.eos_token_id])
        tokens = torch.cat([inputs.input_ids[0], answer])
        logits = self.model(input_ids=tokens[None], pixel_values=inputs.pixel_values).logits
        return logits[0, -len(answer) - 1 : -1], answer

    def log_probability(self, clip, caption):
        return -torch.nn.functional.cross_entropy(
            *self.logits(clip, caption), reduction="sum"
        ).item()


@pytest.fixture(scope="module")
def reference(checkpoint, saved):
    return ReferenceModel(checkpoint, saved[1])


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_loss_and_gradients_match_transformers_and_peft(model, task, reference, smoothing):
    pairs = [reference.logits(clip, text) for clip, texts in enumerate(CAPTIONS) for text in texts]
    logits, targets = (torch.cat(part) for part in zip(*pairs, strict=True))
    reference_loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    task = replace(task, training=TrainingSettings(label_smoothing=smoothing), starting_model=model)
    reloaded = SmolVlm.create(task)
    actual = reloaded.loss(reloaded.batches(task).batch(0, 0))
    torch.testing.assert_close(actual, reference_loss)
    reference.model.zero_grad()
    (actual + reference_loss).backward()
    expected = {n: p.grad for n, p in reference.model.named_parameters() if p.requires_grad}
    results = {
        f"base_model.model.{name}": weight.grad
        for name, weight in reloaded.language.named_parameters()
        if weight.requires_grad
    }
    assert len(results) == 2 * 7 * 2
    torch.testing.assert_close(results, expected)


def test_greedy_captions_match_transformers_and_peft(model, saved, clips, reference):
    for actual in (model, SmolVlm.load(*saved, CPU)):
        for clip, [results] in enumerate(actual.search(clips, 1)):
            inputs = reference.build_inputs(clip)
            output = reference.model.generate(**inputs, max_new_tokens=actual.token_limit)
            answer = output[0, inputs.input_ids.shape[1] :]
            assert (
                results.text == reference.processor.decode(answer, skip_special_tokens=True).strip()
            )


def test_it_learns_captions_with_their_capitals_punctuation_and_language(task, clips):
    captions = [CAPTIONS[0][1], CAPTIONS[1][0], CAPTIONS[2][0]]
    model = train_model(replace(task, captions=[[caption] for caption in captions]), 80)
    assert [results[0].text for results in model.search(clips, 1)] == captions


def test_a_beam_gives_different_captions_with_their_true_probabilities(model, clips, reference):
    [results] = model.search(clips[:1], 3)
    assert len({candidate.text for candidate in results}) == 3
    assert results == sorted(results, key=lambda candidate: -candidate.log_probability)
    for candidate in results:
        expected = reference.log_probability(0, candidate.text)
        assert candidate.log_probability == pytest.approx(expected, abs=1e-4)


def test_sample_frequencies_match_probabilities(model, clips, reference):
    [samples] = model.sample(clips[:1], 300, 1.0)
    assert len(samples) == 300
    for text, count in Counter(sample.text for sample in samples).most_common(3):
        expected = 300 * math.exp(reference.log_probability(0, text))
        assert abs(count - expected) < 4 * math.sqrt(expected)


def test_low_temperature_sampling_is_greedy(model, clips):
    for [best], samples in zip(model.search(clips, 1), model.sample(clips, 3, 0.001), strict=True):
        assert [sample.text for sample in samples] == [best.text] * 3


@pytest.mark.parametrize("rows", [4, 128])
def test_captions_do_not_depend_on_the_batch(model, clips, monkeypatch, rows):
    def texts(batch):
        results = zip(model.search(batch, 3), model.sample(batch, 9, 0.7), strict=True)
        return [[candidate.text for candidate in beam + samples] for beam, samples in results]

    alone = [texts([clip])[0] for clip in clips]
    monkeypatch.setattr(smolvlm, "_MAX_ROWS", rows)
    assert texts(clips) == alone


def test_each_word_is_explained_by_its_probability(model, clips, reference):
    caption = CAPTIONS[1][0]
    [words] = model.explain(clips[1:2], [caption])
    assert [word.word for word in words] == caption.split()
    logits, tokens = reference.logits(1, caption)
    expected = -torch.nn.functional.cross_entropy(logits[:-1], tokens[:-1], reduction="sum").item()
    assert sum(math.log(word.probability) for word in words) == pytest.approx(expected, abs=1e-3)


def test_bfloat16_is_close_to_float32(model, task):
    task = replace(task, precision="bfloat16", starting_model=model)
    bfloat16_model = SmolVlm.create(task)
    batch = model.batches(task).batch(0, 0)
    assert bfloat16_model.loss(batch).item() == pytest.approx(model.loss(batch).item(), rel=0.05)
    assert {tensor.dtype for tensor in bfloat16_model.learned_state().values()} == {torch.float32}


def test_epoch_contains_each_caption_once_and_is_seeded(task):
    task = replace(
        task, network=VlmSettings(captions_per_clip=2), training=TrainingSettings(batch_size=1)
    )
    model = SmolVlm.create(task)

    def epoch(number, seed=0):
        batches = model.batches(replace(task, seed=seed))
        assert (batches.steps, batches.examples) == (4, 7)
        return [
            token for step in range(4) for token in batches.batch(number, step).targets.tolist()
        ]

    answers = [
        answer for captions in CAPTIONS for answer in model.conversation.encode_captions(captions)
    ]
    assert sorted(epoch(0)) == sorted(token for answer in answers for token in answer)
    assert epoch(0) == epoch(0)
    assert epoch(1) != epoch(0) != epoch(0, seed=1)


def test_long_captions_form_smaller_groups_and_are_truncated(task):
    captions = [["a dog " * 200] * 3, ["a dog"], ["a dog"]]
    task = replace(task, captions=captions, network=VlmSettings(max_tokens=390))
    model = SmolVlm.create(task)
    assert len(model.batches(task).groups) == 5
    assert model.notes[0].startswith("3 of 5 training captions are longer than 390 tokens")


def test_learning_rate_warms_up_and_decays(model):
    settings = TrainingSettings(learning_rate=1)
    rates = [model.learning_rate(settings, epoch, 2) for epoch in (0, 0.05, 0.1, 1.05, 2)]
    assert rates == pytest.approx([0.1, 0.55, 1, 0.5, 0])


def test_save_writes_adapter_and_model_card(saved, checkpoint):
    _, directory = saved
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert set(files) == {"README.md", "adapter_config.json", "adapter_model.safetensors"}
    assert b"7 captions of 3 clips" in files["README.md"]
    assert json.loads(files["adapter_config.json"])["r"] == 4
    assert not any(str(checkpoint).encode() in content for content in files.values())


def test_starting_model_must_have_a_compatible_adapter(model, task, tmp_path):
    other = make_streams(tiny_smolvlm(tmp_path, seed=1))
    for change in ({"network": VlmSettings(rank=4, alpha=4)}, {"streams": other}):
        with pytest.raises(CapmillError, match="same pretrained weights"):
            SmolVlm.create(replace(task, starting_model=model, **change))


def load_pretrained(checkpoint, **network):
    return SmolVlm.load(
        ModelCard(model="vlm", network=network, streams=make_streams(checkpoint)), None, CPU
    )


def test_a_prompt_that_looks_like_special_tokens_stays_text(checkpoint, clips):
    model = load_pretrained(checkpoint, prompt="<image> {{ 1 }} <end_of_utterance>", max_tokens=9)
    tokens = model.conversation.encode_prompt(model.settings.prompt, 2, 16)
    assert tokens.count(model.conversation.image) == 32
    assert "<image> {{ 1 }} <end_of_utterance>" in model.conversation.decode_tokens(tokens)
    assert model.search(clips[:1], 1)[0][0].text.endswith(".")


def test_exceeding_context_length_raises_an_error(checkpoint):
    clip = ClipFeatures({"frames": np.zeros((128, 64 * 32), np.float16)})
    with pytest.raises(CapmillError, match="context size is 8,192"):
        load_pretrained(checkpoint).search([clip], 1)


def test_published_model_describes_a_red_square():
    entry = BACKBONES["smolvlm-256m"]
    weights = Weights(backbone="smolvlm-256m", hub=entry.hub, revision=entry.revision)
    source = FeatureSpec(weights=weights, points=1, kind="tokens", precision="bfloat16")
    network = {"prompt": "What colour is the square?"}
    model = SmolVlm.load(
        ModelCard(model="vlm", network=network, streams={"frames": source}), None, CPU
    )
    frame = np.full((1, 1, 384, 384, 3), 255, np.uint8)
    frame[:, :, 96:288, 96:288, 1:] = 0
    tokens = Backbone("smolvlm-256m", model.stream.directory, CPU, "float32")(frame, False)[
        "features"
    ]
    [[caption]] = model.search([ClipFeatures({"frames": tokens})], 1)
    assert "red" in caption.text.lower() and caption.text.endswith(".")


def test_exactly_one_token_stream_is_required(checkpoint):
    own, image = make_streams(checkpoint), {"image": FeatureSpec(files=("features.h5",), points=8)}
    assert ModelStream(image | own).name == "frames"
    for given in (image, own | {"again": own["frames"]}):
        with pytest.raises(CapmillError, match="exactly one stream"):
            ModelStream(given)


def test_training_step_has_no_host_sync(task, monkeypatch):
    """The meta device holds no values, so reading one fails, as does mixing in a CPU's tensor."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta
    model = SmolVlm.create(replace(task, device=torch.device("meta")))
    model.loss(model.batches(task).batch(0, 0)).backward()
    assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)


def test_a_small_dataset_gets_more_epochs():
    assert [VlmSettings().choose_epoch_count(n) for n in (10, 1000, 3000, 200_000)] == [4, 3, 1, 1]


def test_a_transcript_precedes_the_prompt_of_its_own_clip_only(checkpoint, clips):
    model, spoken = (
        load_pretrained(checkpoint, max_tokens=6),
        replace(clips[1], transcript="the dog"),
    )
    stated = load_pretrained(
        checkpoint, max_tokens=6, prompt=f'The speech in this video: "the dog"\n{PROMPT}'
    )
    expected = [*model.search(clips[:1], 1), *stated.search(clips[1:2], 1)]
    assert (
        model.search([clips[0], spoken], 1)
        == expected
        != [expected[0], *model.search(clips[1:2], 1)]
    )


def test_self_critical_log_probabilities_are_those_of_the_samples(model, clips):
    torch.manual_seed(0)
    texts, totals = model.eval().sample_with_gradients(clips, 6)
    assert totals.shape == (3, 6) and totals.requires_grad
    for row, values, beams in zip(texts, totals.tolist(), model.search(clips, 1), strict=True):
        assert values[row.index(beams[0].text)] == pytest.approx(beams[0].log_probability, abs=1e-3)


def test_int8_gives_a_fine_tuned_models_captions(model, saved, clips, checkpoint):
    card, directory = saved
    card = card.model_copy(update={"streams": make_streams(checkpoint, "int8")})
    backbone = Backbone("smolvlm-500m-512", checkpoint, CPU, "int8")
    features = [backbone(frames[:, None], False)["features"] for frames in FRAMES]
    for values, clip in zip(features, clips, strict=True):
        expected = clip.streams["frames"]
        assert 0 < np.linalg.norm(values - expected) < 0.05 * np.linalg.norm(expected)
    quantized = SmolVlm.load(card, directory, CPU)
    [[actual]] = quantized.search([ClipFeatures({"frames": features[1]})], 1)
    [[expected]] = model.search(clips[1:2], 1)
    assert actual.text == CAPTIONS[1][0] and actual.log_probability != expected.log_probability


def test_a_saved_model_keeps_its_repeat_limit(task, clips, tmp_path):
    caption = "the dog goes over the dog goes left"
    network = VlmSettings(rank=4, alpha=8, max_repeat=2)
    task = replace(task, captions=[[caption]] * 3, network=network)
    state = train_model(task, 80).save(tmp_path)
    assert state["max_repeat"] == 2

    def caption_clip(max_repeat, state):
        settings = network.model_copy(update={"max_repeat": max_repeat}).to_dict()
        card = ModelCard(model="vlm", network=settings, streams=task.streams, state=state)
        card = card.model_copy(update={"training": TrainingRecord.model_construct()})
        return SmolVlm.load(card, tmp_path, CPU).search(clips[:1], 1)[0][0].text

    limited = caption_clip("auto", state)
    assert limited.startswith("the dog goes over the dog")
    assert not limited.startswith("the dog goes over the dog goes")
    assert caption_clip(None, state) == caption
    del state["max_repeat"]  # as in a model folder of release 0.4
    assert caption_clip("auto", state) == caption
