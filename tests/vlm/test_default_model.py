"""The default model's prompt, early end and confidence, and outputs begun with earlier defaults."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from archives import plan_jobs
from footage import CLIPS

from capmill.cli.main import main
from capmill.features.backbones.smolvlm import SmolVlmEncoder
from capmill.features.bank import ClipFeatures
from capmill.inference import model_source
from capmill.inference.captioner import Captioner
from capmill.inference.decoding.agreement import compute_agreement
from capmill.models.outputs import Candidate
from capmill.models.vlm import decoding
from capmill.models.vlm.packing import compute_log_probabilities
from capmill.plan.experiments.resolver import Resolver
from capmill.runtime.errors import CapmillError
from capmill.settings.config import load_config
from capmill.settings.inference import ModelOptions
from capmill.settings.vlm import PROMPT, SHORT_PROMPT
from capmill.video.plan import plan_windows
from capmill.video.views import decode_views

END, FULL_STOP, WORD, SUFFIX = range(4)


class ScriptedCache:
    """One clip, whose next-token probabilities are the rows of `script`."""

    def __init__(self, script):
        self.clips, self.rows = [0], iter(torch.tensor(script).log())
        self.append_tokens([0], [])

    def append_tokens(self, rows, tokens):
        self.clips, self.logits = [0] * len(rows), next(self.rows).repeat(len(rows), 1)


def test_a_sentence_ends_at_the_first_plausible_word_boundary():
    plausible, implausible = [0.01, 0.04, 0.95, 0], [0, 0.005, 0.995, 0]
    script = [*[plausible] * 4, implausible, [0.1, 0.1, 0, 0.8], plausible]
    early_end = decoding.EarlyEnd(
        0.01, torch.tensor([END, FULL_STOP]), torch.tensor([False, False, True, False])
    )
    stop = decoding.StopCriterion((END,), 20, early_end)
    [[hypothesis]] = decoding.run_beam_search(ScriptedCache(script), 1, stop)
    assert hypothesis.tokens == (*[WORD] * 5, SUFFIX, END)
    assert hypothesis.log_probability == pytest.approx(math.log(0.95**4 * 0.995 * 0.8 * 0.05))
    [beams] = decoding.run_beam_search(ScriptedCache([plausible] * 6), 3, stop)
    assert all(math.isfinite(beam.log_probability) for beam in beams)


def test_agreement_by_hand():
    samples = [Candidate("The dog runs.", -4), Candidate("A dog sleeps.", -6)]
    expected = math.sqrt((1 + 0.5 + 0.5) / 3 * math.exp(-0.5))
    assert compute_agreement(Candidate("A dog runs.", -1), samples) == pytest.approx(expected)


@pytest.fixture
def tiny_default(checkpoint, monkeypatch, here):
    build = model_source.build_pretrained_card
    paths = {"smolvlm-500m": str(checkpoint)}
    monkeypatch.setattr(model_source, "build_pretrained_card", lambda name, _: build(name, paths))


def load_earlier_default(**options):
    origin, options = model_source.find_model(None), ModelOptions(**options)
    source = model_source.ModelSource(origin=origin, options=options, has_earlier_defaults=True)
    return Captioner(source, torch.device("cpu"))


def test_one_prefill_gives_the_captions_and_samples_of_two(tiny_default):
    decoder = Captioner.load(max_tokens=8, dtype="float32").decoder
    generator = torch.Generator().manual_seed(0)
    clips = [
        ClipFeatures({"frames": x.numpy()}) for x in torch.randn(3, 4, 288, generator=generator)
    ]
    generations = decoder.model.generate(clips, decoder.settings)
    for actual, expected in [
        ([g.beams for g in generations], decoder.model.search(clips, 1)),
        ([g.samples for g in generations], decoder.model.sample(clips, 16, 0.7)),
    ]:
        assert [[c.text for c in row] for row in actual] == [
            [c.text for c in row] for row in expected
        ]


def test_only_the_default_prompt_ends_early_and_samples(tiny_default):
    default, custom = Captioner.load().decoder, Captioner.load(prompt="Describe it.").decoder
    assert default.model.settings.prompt == SHORT_PROMPT and default.model.early_end
    assert not custom.model.early_end and not custom.settings.sample_count
    detailed = Captioner.load(detailed=True)
    assert detailed.decoder.model.settings.prompt == PROMPT
    assert detailed.streams["frames"].points == 2


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, (SHORT_PROMPT, 16)),
        ({"network": {"prompt": "Why?"}}, ("Why?", 0)),
        ({"training": {"epochs": 1}}, (PROMPT, 0)),
        ({"model": "openai/large", "base_url": "http://localhost:1"}, (PROMPT, 0)),
    ],
)
def test_the_short_prompt_is_only_for_the_untrained_default(stated, expected):
    config = load_config({"experiments": {"own": {"extend": "pretrained"} | stated}}, None)
    experiment = Resolver(config).resolve_model("msvd", "own")
    assert (experiment.network.prompt, experiment.search.confidence_samples) == expected


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_int8_is_the_default_without_bfloat16(tiny_default, monkeypatch, has_bfloat16):
    monkeypatch.setattr("capmill.runtime.device.has_bfloat16", lambda device: has_bfloat16)
    monkeypatch.setattr("capmill.runtime.onednn.has_bfloat16", lambda device: False)
    expected = {None: "bfloat16" if has_bfloat16 else "int8", "float32": "float32", "int8": "int8"}
    for dtype, precision in expected.items():
        captioner = Captioner.load(device="cpu", dtype=dtype)
        assert captioner.streams["frames"].precision == precision
        assert captioner.decoder.model.language.precision == precision
    with pytest.raises(CapmillError, match="one of auto, float32, bfloat16, int8, not float16"):
        Captioner.load(dtype="float16")


def test_a_repeated_frame_is_computed_once(tiny_default, monkeypatch):
    counts, forward = [], SmolVlmEncoder.forward
    monkeypatch.setattr(SmolVlmEncoder, "forward", lambda *a: counts.append(1) or forward(*a))
    (row,) = Captioner.load(frames=128, max_tokens=2).caption(CLIPS[0])
    assert 1 < len(counts) <= row.frame_count < 128


def test_an_output_goes_on_with_the_earlier_defaults(tiny_default):
    earlier, current = load_earlier_default(max_tokens=8), Captioner.load(max_tokens=8)
    expected = earlier.caption(CLIPS[:3], out="expected.csv")
    earlier.caption(CLIPS[:1], out="out.csv")
    main(["caption", *map(str, CLIPS[:2]), "--max-tokens", "8", "--out", "out.csv"])
    resumed = current.caption(CLIPS[:3], out="out.csv")
    assert [row.caption for row in resumed] == [row.caption for row in expected]
    Path("out.csv").unlink()  # its journal remains
    assert current.caption(CLIPS[:3], out="out.csv") == resumed
    replaced = current.caption(CLIPS[:3], out="out.csv", overwrite=True)
    assert replaced == current.caption(CLIPS[:3]) != resumed


def test_a_collection_goes_on_with_the_earlier_defaults(checkpoint, here):
    Path("videos").mkdir()
    shutil.copy(CLIPS[0], "videos")

    def plan_shard(**settings):
        config = {"weights": {"smolvlm-500m": str(checkpoint)}}
        jobs = plan_jobs(config, model=None, max_tokens=4, **settings)
        return next(job for job in jobs if job.stage.name == "caption")

    job = plan_shard()
    assert job.spec.source.read_card().network["prompt"] == SHORT_PROMPT
    earlier = job.spec.source.model_copy(update={"has_earlier_defaults": True})
    job.stage.run(job.spec.model_copy(update={"source": earlier}))
    assert plan_shard().spec.source == earlier
    assert plan_shard(prompt=SHORT_PROMPT).spec.source.read_card() == job.spec.source.read_card()


def test_int8_does_not_bias_the_real_models_end_of_sentence(data):
    """With 7-bit weights, the mean log-probability was lower by 0.6."""
    int8 = Captioner.load(device="cpu", dtype="int8", frames=1)
    exact = Captioner.load(device="cpu", dtype="float32").decoder.model
    backbone, model = int8.extractor.get_backbone(int8.streams["frames"]), int8.decoder.model
    differences = []
    for path in sorted(data.glob("msvd-part/videos/*"))[:3]:
        [frames], _ = decode_views(plan_windows(str(path), 1)[0], [backbone.view])
        clip = ClipFeatures({"frames": backbone(frames, False)["features"]})
        [[best]] = exact.search([clip], 1)
        tokens = exact.conversation.encode_captions([best.text])
        with torch.inference_mode():
            first, second = (
                compute_log_probabilities(m.language, m._pack_batch([clip], [tokens]))[-2]
                for m in (model, exact)
            )
        differences.append(float(first - second))
    assert abs(sum(differences) / len(differences)) < 0.25
