"""Captioning with the transformers backend, on tiny random checkpoints with real processors."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, PreTrainedModel
from vlm.checkpoints import FAMILIES, tiny_internvl, tiny_qwen
from vlm.transformers_cases import (
    CLIPS,
    CPU,
    build_plain_inputs,
    load_model,
    make_clip,
    make_streams,
)

from capmill.features.backbones.hub_model import load_pretrained
from capmill.features.backbones.smolvlm import SmolVlmEncoder
from capmill.features.bank import ClipFeatures
from capmill.features.weight_size import compute_weight_bytes
from capmill.models.card import ModelCard
from capmill.models.vlm import decoding, loading
from capmill.models.vlm.processor import ChatProcessor
from capmill.models.vlm.smolvlm import SmolVlm
from capmill.runtime.errors import CapmillError
from capmill.settings.search import SearchSettings
from capmill.settings.vlm import PROMPT, TransformersSettings


def assert_same_candidates(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        assert [c.text for c in first] == [c.text for c in second]
        scores = [c.log_probability for c in second]
        assert [c.log_probability for c in first] == pytest.approx(scores, rel=1e-3)


def run_plain_generate(directory, clip):
    """Return the greedy tokens, and their log-probability."""
    model = AutoModelForImageTextToText.from_pretrained(directory)
    _, inputs = build_plain_inputs(directory, clip)
    output = model.generate(
        **inputs, max_new_tokens=8, output_scores=True, return_dict_in_generate=True
    )
    scores = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    return tuple(output.sequences[0, inputs.input_ids.shape[1] :].tolist()), scores.sum().item()


def assert_matches_plain_generate(directory):
    model = load_model(directory)
    hypotheses = [decoding.Hypothesis(*run_plain_generate(directory, clip)) for clip in CLIPS[:2]]
    expected = [model._decode_candidates([hypothesis]) for hypothesis in hypotheses]
    assert_same_candidates(model.search(CLIPS, 1)[:2], expected)
    model._encodes_clips_separately = False  # as on a GPU
    assert_same_candidates(model.search(CLIPS[:2], 1), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_matches_plain_generate(get_checkpoint, family):
    assert_matches_plain_generate(get_checkpoint(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_and_samples_do_not_depend_on_the_batch(get_checkpoint, family):
    model = load_model(get_checkpoint(family))
    beams, samples = model.search(CLIPS, 3), model.sample(CLIPS, 5, 2.0)
    assert_same_candidates(beams, [model.search([clip], 3)[0] for clip in CLIPS])
    assert_same_candidates(samples, [model.sample([clip], 5, 2.0)[0] for clip in CLIPS])
    assert len({candidates[0].log_probability for candidates in beams}) == len(CLIPS)
    assert len(set(beams[0])) == 3 and len(set(samples[0])) > 1


def test_the_checkpoints_repetition_penalty_applies(qwen, tmp_path):
    directory = shutil.copytree(qwen, tmp_path / "copy")
    (directory / "generation_config.json").write_text('{"repetition_penalty": 3.0}')
    assert load_model(directory).search(CLIPS, 1) != load_model(qwen).search(CLIPS, 1)
    assert_matches_plain_generate(directory)


def render_prompt(model, clip):
    inputs = model.conversation.encode_clips(
        [clip.streams["frames"]], [clip.times["frames"]], [model.settings.prompt]
    )
    return model.conversation.tokenizer.decode(inputs["input_ids"][0])


@pytest.mark.parametrize(
    ("family", "frame_count", "expected"),
    [
        ("qwen3_5", 4, ["<50.0 seconds>", "<150.0 seconds>"]),  # the mean of each pair of frames
        ("qwen3_5", 1, ["<100.0 seconds>"]),
        ("gemma4", 4, ["00:25", "01:15", "02:05", "02:55"]),
        ("smolvlm", 2, ["0:03:20", "Frame from 00:50", "Frame from 02:30"]),
    ],
)
def test_the_prompt_has_the_frames_timestamps(get_checkpoint, family, frame_count, expected):
    model = load_model(get_checkpoint(family), frame_count)
    prompt = render_prompt(model, make_clip(0, 56, 84, 200, frame_count))
    assert all(text in prompt for text in expected)


@pytest.mark.parametrize("video_token", ["<video>", ""])
def test_internvl_does_not_tile_frames(tmp_path, video_token):
    model = load_model(tiny_internvl(tmp_path, video_token))
    assert model.conversation.takes_video == bool(video_token)
    assert render_prompt(model, CLIPS[0]).count("<IMG_CONTEXT>") == 2 * 4


def test_the_prompt_closes_the_reasoning_block(qwen, tmp_path):
    always_thinking = tiny_qwen(tmp_path, reply_prefix="<think>{{ '\\n' }}")
    for directory in (qwen, always_thinking):
        prompt = render_prompt(load_model(directory), CLIPS[0])
        assert prompt.endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("family", "start", "end"),
    [("qwen3_5", "<think>", "</think>"), ("gemma4", "<|channel>thought\n", "<channel|>")],
)
def test_reasoning_is_never_a_caption(get_checkpoint, monkeypatch, family, start, end):
    model = load_model(get_checkpoint(family))
    replies = [f"{start}A man?{end} a dog", f"{start}A man?{end}", f"{start}A man. Or", " "]
    tokens = model.conversation.tokenizer(replies).input_ids
    hypotheses = [[decoding.Hypothesis((*x, model.conversation.end_token), -1.0)] for x in tokens]
    monkeypatch.setattr(decoding, "run_beam_search", lambda *arguments: hypotheses)
    answered, *failed = model.generate(CLIPS, SearchSettings(beam=1))
    assert answered.beams[0].text == "A dog." and not answered.error
    assert all("empty or only reasoning" in g.error and not g.beams for g in failed)


def test_a_prompt_that_looks_like_special_tokens_stays_text(qwen):
    model = load_model(qwen, prompt="<|video_pad|> <|im_end|>")
    assert render_prompt(model, CLIPS[0]).count("<|im_end|>") == 1
    assert model.search(CLIPS[:1], 1) != load_model(qwen).search(CLIPS[:1], 1)


def test_a_prompt_beyond_the_context_size_is_rejected(qwen):
    model = load_model(qwen)
    model.model.config.text_config.max_position_embeddings = 20
    with pytest.raises(CapmillError, match="the context size is 20"):
        model.search(CLIPS, 1)


def test_smolvlm_backends_agree_on_images(checkpoint, monkeypatch):
    monkeypatch.setattr(ChatProcessor, "_check_video_support", lambda self: False)
    frames = np.random.default_rng(0).integers(0, 256, (2, 512, 512, 3), np.uint8)
    encoder = SmolVlmEncoder("smolvlm-500m-512", checkpoint, CPU, "float32")
    tokens = ClipFeatures({"frames": encoder(frames[:, None], False)["features"]})
    # With 160 tokens, the KV cache must grow.
    card = ModelCard(model="vlm", network={"max_tokens": 160}, streams=make_streams(checkpoint))
    pixels = replace(CLIPS[0], streams={"frames": frames})
    expected = load_model(checkpoint, max_tokens=160).search([pixels], 1)
    assert_same_candidates(SmolVlm.load(card, None, CPU).search([tokens], 1), expected)


def test_new_settings_are_stored_only_where_they_differ_from_their_defaults():
    released = {"prompt": PROMPT, "max_tokens": "auto"}
    assert TransformersSettings(dtype="auto", alpha=32).to_dict() == released
    stated = {"dtype": "float16", "rank": 4, "gradient_checkpointing": False}
    assert TransformersSettings(**stated).to_dict() == released | stated


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_stated_dtype_is_loaded_and_its_size_is_predicted(qwen, dtype):
    model = load_model(qwen, dtype=dtype)
    assert model.model.dtype == getattr(torch, dtype) and model.search(CLIPS[:1], 1)[0]
    assert compute_weight_bytes(qwen, dtype) == sum(p.nbytes for p in model.parameters())


def test_overflow_is_an_error_and_not_a_caption(qwen):
    model = load_model(qwen, dtype="float16")
    model.model.lm_head.weight.mul_(20_000)
    with pytest.raises(CapmillError, match=r"not finite in torch\.float16"):
        model.search(CLIPS[:1], 1)


def test_an_fp8_checkpoint_captions_as_its_dequantised_weights_do(qwen, tmp_path):
    quantised, rounded = (shutil.copytree(qwen, tmp_path / name) for name in ("fp8", "rounded"))
    weights, name = (
        load_file(qwen / "model.safetensors"),
        "model.language_model.layers.0.mlp.up_proj",
    )
    values = (weights[f"{name}.weight"] * 64).to(torch.float8_e4m3fn)
    scales = {f"{name}.weight": values, f"{name}.weight_scale_inv": torch.full((4, 2), 1 / 64)}
    save_file(weights | scales, quantised / "model.safetensors")
    save_file(weights | {f"{name}.weight": values.float() / 64}, rounded / "model.safetensors")
    config = json.loads((qwen / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (quantised / "config.json").write_text(json.dumps(config))
    assert_same_candidates(*(load_model(path).search(CLIPS, 1) for path in (quantised, rounded)))


def test_out_of_memory_halves_the_batch_and_then_is_an_error(qwen):
    model, settings, max_rows = load_model(qwen), SearchSettings(beam=1, samples=6), 2

    def limit_rows(module, arguments, kwargs):
        if len(kwargs["input_ids"]) > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    expected = model.generate(CLIPS, settings)
    model.model.register_forward_pre_hook(limit_rows, with_kwargs=True)
    actual = model.generate(CLIPS, settings)
    assert_same_candidates(*([[*g.beams, *g.samples] for g in x] for x in (actual, expected)))
    max_rows = 0
    with pytest.raises(CapmillError, match="Out of memory on cpu with a batch of one clip"):
        model.generate(CLIPS, settings)


def test_only_a_model_too_large_for_one_gpu_is_sharded(monkeypatch):
    free_bytes, gpu, locks = [20e9, 10e9], torch.device("cuda", 1), []

    def get_memory(device):
        return free_bytes[getattr(device, "index", device)], 20e9

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", get_memory)
    monkeypatch.setattr(loading, "_acquire_sharding_lock", lambda: locks.append(True))
    assert loading.select_placement(gpu, 16e9) == {"device_map": {"": gpu}} and not locks
    assert loading.select_placement(CPU, 99e9) == {"device_map": {"": CPU}}
    expected = {"device_map": "balanced", "max_memory": {0: 17e9, 1: 8.5e9}}
    assert loading.select_placement(gpu, 24e9) == expected and locks
    with pytest.raises(torch.OutOfMemoryError, match=r"30\.0 GB, and 2 GPUs have 25\.5 GB"):
        loading.select_placement(gpu, 30e9)


def test_pickled_weights_are_rejected(qwen, tmp_path):
    directory = shutil.copytree(qwen, tmp_path / "copy")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(CapmillError, match="whose weights are safetensors"):
        load_model(directory)


def test_remote_code_is_never_executed(qwen, tmp_path):
    directory, marker_path = shutil.copytree(qwen, tmp_path / "copy"), tmp_path / "ran"
    (directory / "own.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForImageTextToText": "own.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    with pytest.raises(CapmillError, match="no code of their own"):
        load_model(directory)
    assert not marker_path.exists()


def test_a_transcript_precedes_the_prompt_of_its_own_clip_only(qwen):
    model = load_model(qwen)
    stated = load_model(
        qwen, prompt=f'The speech in this video: "the dog"\n{model.settings.prompt}'
    )
    beams = model.search([CLIPS[0], replace(CLIPS[1], transcript="the dog")], 1)
    assert_same_candidates(beams, [*model.search(CLIPS[:1], 1), *stated.search(CLIPS[1:2], 1)])


def test_loading_never_enables_kernels_from_the_hub(checkpoint, monkeypatch):
    """On a GPU they are downloaded and run, so a node without a network could load no model."""
    calls = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, x, *rest: calls.append(x))
    load_model(checkpoint)
    load_pretrained(AutoModelForImageTextToText, checkpoint)
    assert calls == [False, False]
