import csv

import numpy as np
import pytest
import torch
from PIL import Image
from projects import write_table

from capmill.datasets import demo
from capmill.evaluation.metrics.meaning import compute_clip_vector, compute_meaning_statistics
from capmill.evaluation.results import ReferenceEmbeddings, RunMeaning
from capmill.features.weights import locate_weights
from capmill.models.card import CARD_FILE, ModelCard
from capmill.plan.graph import Plan
from capmill.runtime.errors import CapmillError
from capmill.settings.config import load_config
from capmill.stages.result import _find_rerankers

REFERENCES = {"red": ["a red screen", "all is red"], "blue": ["a blue screen"], "green": ["green"]}


def test_the_scores_by_hand():
    clip = compute_clip_vector(np.array([[9.0, 0, 0], [0, 1, 0]]))  # long vectors count no more
    assert clip == pytest.approx([0.5**0.5, 0.5**0.5, 0])
    caption, references = np.array([1.0, 0, 7]), np.array([[0, 2.0, 0], [0, 0, 3]])
    # The cosines are 1/10 to the clip, and 0 and 7/sqrt(50) to the references.
    assert compute_meaning_statistics(caption, clip, references) == pytest.approx(
        [0.5, 0.66442, 1], 1e-4
    )
    assert compute_meaning_statistics(-caption, clip, references) == (0, 0, 1)
    assert compute_meaning_statistics(caption, clip, -references[1:]) == pytest.approx([0.5, 0, 1])


def make_plan(dataset):
    write_table("captions.csv", [(c, x, "test") for c, texts in REFERENCES.items() for x in texts])
    predictions = [("red", "A crimson wall."), ("blue", "a yellow taxi"), ("green", "...")]
    write_table("theirs.csv", predictions, ("video", "caption"))
    config = {
        "datasets": {"d": {"captions": "captions.csv"} | dataset},
        "experiments": {"theirs": {"predictions": "theirs.csv"}},
        "feature_sets": {"modern": {"precision": "float32"}},
    }
    return Plan(load_config(config, None))


def run_job(job, done):
    """Run `job` and its dependencies in this process."""
    if job.output not in done:
        done.add(job.output)
        for dependency in job.dependencies:
            run_job(dependency, done)
        job.stage.run(job.spec)


@pytest.fixture
def clips(here):
    (here / "clips").mkdir()
    for colour in REFERENCES:
        image = Image.new("RGB", (demo.SIZE, demo.SIZE), colour)
        demo.write_video(here / f"clips/{colour}.mp4", [image] * 8, None)


def test_training_clips_are_not_embedded(here, clips):
    splits = {"red": "train", "blue": "val", "green": "test"}
    write_table("split.csv", [(clip, "a screen", split) for clip, split in splits.items()])
    plan = make_plan({"videos": "clips", "captions": "split.csv", "meaning": True})
    path = plan.require("references", dataset="d")
    run_job(plan.jobs[str(path)], set())
    assert list(ReferenceEmbeddings.read(path).counts) == ["blue", "green"]
    assert len(list(here.glob("cache/features/*/*/*.zip"))) == 2


def test_the_stages_equal_transformers_own_siglip(clips):
    from transformers import AutoTokenizer, SiglipModel

    plan = make_plan({"videos": "clips", "meaning": True})
    path = plan.require("meaning", dataset="d", experiment="theirs", seed=0)
    run_job(plan.jobs[str(path)], set())
    with open(path.with_suffix(".csv"), encoding="utf-8") as file:
        rows = {clip: list(map(float, rest)) for clip, _, *rest in list(csv.reader(file))[1:]}
    assert rows["red"][0] > rows["blue"][0] and rows["green"] == [0, 0]

    result = RunMeaning.read(path)
    assert result.metrics["SigLIP-S"] == pytest.approx(
        (rows["red"][0] + rows["blue"][0]) / 3, abs=0.01
    )
    weights = locate_weights(result.model)
    texts = ["a crimson wall", *REFERENCES["red"]]
    tokens = AutoTokenizer.from_pretrained(weights)(
        texts, padding="max_length", max_length=64, return_tensors="pt"
    )
    red = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).expand(1, 3, 224, 224)
    with torch.no_grad():
        output = SiglipModel.from_pretrained(weights)(tokens.input_ids, pixel_values=red)
    caption, references = output.text_embeds[0], output.text_embeds[1:]
    clip_score, text_score = (
        5 * float(output.image_embeds[0] @ caption),
        float((references @ caption).max()),
    )
    # The video's red is a level or two from pure red.
    assert rows["red"] == pytest.approx(
        [100 * clip_score, 200 / (1 / clip_score + 1 / text_score)], abs=1.5
    )


def test_meaning_adds_no_job_unless_it_is_enabled(here):
    plan = make_plan({})
    plan.require("result", dataset="d", experiment="theirs")
    stages = {job.stage.name for job in plan.jobs.values()}
    assert stages == {"corpus", "predictions", "score", "result"}
    with pytest.raises(CapmillError, match="names no `videos`"):
        make_plan({"meaning": True}).require("result", dataset="d", experiment="theirs")


@pytest.mark.parametrize(("weight", "expected"), [(2, "siglip"), (0, None)])
def test_a_reranker_in_the_pool_is_named(here, weight, expected):
    def make_card(backbone, **fields):
        streams = {"image": {"weights": {"backbone": backbone}, "points": 8}}
        return ModelCard(model="rsfd", network={}, streams=streams, **fields)

    search = {"samples": 9, "rerank": 3, "rerank_weight": weight}
    make_card("siglip", search=search).write(here / "member" / CARD_FILE)
    make_card("grid", members=["member"]).write(here / CARD_FILE)
    result = _find_rerankers(here)
    assert (result.match and result.match.backbone, result.fluency) == (expected, None)
