"""Fine-tuning with the transformers backend, against plain transformers with PEFT."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from torch.nn import functional as F
from transformers import AutoModelForImageTextToText
from vlm.checkpoints import FAMILIES
from vlm.transformers_cases import CLIPS, CPU, build_plain_inputs, make_streams

from capmill.models.base import TrainingTask
from capmill.models.card import ModelCard, TrainingRecord
from capmill.models.vlm.transformers import TransformersVlm
from capmill.runtime.errors import CapmillError
from capmill.settings.training import TrainingSettings
from capmill.settings.vlm import TransformersSettings
from capmill.training.trainer import Trainer

CAPTIONS = [["A red square", "A red ball goes left.", "A box"], ["the dog goes over", "Würfel"]]


def make_task(directory, captions=CAPTIONS, label_smoothing=0, **network):
    return TrainingTask(
        network=TransformersSettings(**{"rank": 8, "alpha": 8, "micro_batch_size": 2} | network),
        training=TrainingSettings(batch_size=4, label_smoothing=label_smoothing),
        seed=0,
        streams=make_streams(directory),
        features=CLIPS[: len(captions)],
        captions=captions,
        vocabulary=None,
        starting_model=None,
        device=CPU,
        precision="float32",
    )


def create_model(task):
    """With a non-zero adapter, so that every adapter weight has a gradient."""
    torch.manual_seed(0)
    model = TransformersVlm.create(task)
    for weight in model.learned_state().values():
        weight.normal_(std=0.1)
    return model


def compute_gradients(model, task):
    loss = model.train().accumulate_gradients(model.batches(task).batch(0, 0), model.loss)
    return loss, {n: p.grad for n, p in model.model.named_parameters() if p.requires_grad}


def compute_plain_logits(reference, directory, clip, caption, end_token):
    tokenizer, inputs = build_plain_inputs(directory, clip)
    targets = tokenizer.encode(caption + end_token, return_tensors="pt")
    suffixes = {"input_ids": targets, "attention_mask": torch.ones_like(targets)}
    suffixes |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(targets))
    for name in suffixes.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], suffixes[name]], 1)
    return reference(**inputs).logits[0, -targets.shape[1] - 1 : -1], targets[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_transformers_and_peft(get_checkpoint, tmp_path, family):
    directory = get_checkpoint(family)
    model = create_model(task := make_task(directory, label_smoothing=0.1))
    model.save(tmp_path)
    base = AutoModelForImageTextToText.from_pretrained(directory)
    reference = PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    end_token = {"smolvlm": "<end_of_utterance>", "gemma4": "<turn|>"}.get(family, "<|im_end|>")
    separator = " " if family == "smolvlm" else ""
    pairs = [
        compute_plain_logits(reference, directory, clip, separator + caption, end_token)
        for clip, captions in zip(CLIPS, CAPTIONS, strict=False)
        for caption in captions
    ]
    expected = F.cross_entropy(*map(torch.cat, zip(*pairs, strict=True)), label_smoothing=0.1)
    expected.backward()
    loss, gradients = compute_gradients(model, task)
    expected_gradients = {n: p.grad for n, p in base.named_parameters() if p.requires_grad}
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-4)
    assert all(".layers." in name and "vis" not in name for name in gradients)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "internvl", "llava_onevision"])
def test_four_clips_are_overfitted(get_checkpoint, tmp_path, family):
    captions = ["red square", "green ball moves", "blue box", "yellow dog goes left"]
    task = make_task(get_checkpoint(family), [[c] for c in captions], gradient_checkpointing=False)
    torch.manual_seed(0)
    model = TransformersVlm.create(task)
    trainer = Trainer(model, task.training.model_copy(update={"clip_norm": 1}), "float32", CPU, 1)
    batch = model.batches(task).batch(0, 0)
    while trainer.step(batch, 0.01) > 0.03 and trainer.steps < 200:
        pass
    record, state = TrainingRecord.model_construct(), model.save(tmp_path)
    card = ModelCard(
        model="chat", network=task.network.to_dict(), streams=task.streams, state=state
    )
    loaded = TransformersVlm.load(card.model_copy(update={"training": record}), tmp_path, CPU)
    assert [best.text for [best] in loaded.search(CLIPS, 1)] == captions


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 1), (True, 2)])
def test_the_vision_tower_runs_once_per_clip(qwen, checkpointing, passes):
    model = create_model(task := make_task(qwen, gradient_checkpointing=checkpointing))
    tower, layer, calls = model.model.model.visual, model.model.get_decoder().layers[0].mlp, []
    for module in (tower, layer):
        module.register_forward_pre_hook(lambda module, arguments: calls.append(module))
    compute_gradients(model, task)
    micro_batch_count = 3
    assert (calls.count(tower), calls.count(layer)) == (2, passes * micro_batch_count)


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradients(qwen):
    task, row_counts = make_task(qwen, micro_batch_size=4), []

    def fail_second_call(module, arguments, kwargs):
        row_counts.append(len(kwargs["input_ids"]))
        if len(row_counts) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model = create_model(task)
    model.model.register_forward_pre_hook(fail_second_call, with_kwargs=True)
    expected = compute_gradients(create_model(task), task)
    torch.testing.assert_close(compute_gradients(model, task), expected, rtol=1e-3, atol=1e-5)
    assert sorted(row_counts[2:]) == [1, 2, 2]


def test_bfloat16_trains_a_float32_adapter_and_float16_is_rejected(qwen):
    task = make_task(qwen)
    expected, _ = compute_gradients(create_model(task), task)
    model = create_model(task := replace(task, precision="bfloat16"))
    loss = Trainer(model, task.training, "bfloat16", CPU, 1).step(
        model.batches(task).batch(0, 0), 0
    )
    assert model.model.dtype == torch.bfloat16 and loss.item() == pytest.approx(
        expected.item(), rel=0.05
    )
    assert {weight.dtype for weight in model.learned_state().values()} == {torch.float32}
    with pytest.raises(CapmillError, match="Gradients underflow in float16"):
        TransformersVlm.create(make_task(qwen, dtype="float16"))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_paragraphs_set_a_repeat_limit_in_words(get_checkpoint, family):
    model = TransformersVlm.create(
        make_task(get_checkpoint(family), [["a red box goes left " * 7]])
    )
    assert model.max_repeat == 30
    [tokens] = model.conversation.encode_captions(["Würfel goes, Würfel."])
    assert sum(map(model.conversation.starts_word, tokens[1:])) == 2
