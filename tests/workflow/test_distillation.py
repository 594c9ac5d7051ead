"""Datasets whose references are a model's captions, or are paragraphs."""

import csv

import pytest
from footage import MODEL

from capmill.evaluation.metrics.scoring import choose_main_metric
from capmill.runtime.errors import CapmillError


def test_a_model_learns_from_a_sample_of_another_models_captions(project):
    recipe = {"streams": ["image"], "network": {"width": 32, "heads": 2}, "training": {"epochs": 2}}
    dataset = {"features": "quick", "recipes": {"rsfd": recipe}, "report": ["rsfd"]}
    project.set("collections.teacher", {"videos": "clips", "model": str(MODEL), "sample": 12})
    project.set("collections.archive", {"videos": "clips", "model": "distilled_rsfd"})
    project.set("datasets.distilled", {"collection": "teacher", "labels": "model"} | dataset)
    with pytest.raises(CapmillError, match=r"First run: .* results/teacher_captions.csv"):
        project.plan("collect", collection="archive")

    def read_rows(path):
        with path.open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    labels = read_rows(project.build("collect", collection="teacher"))
    assert len(labels) == 12
    assert len(read_rows(project.build("collect", collection="archive"))) == 20
    clips = project.json("results/distilled/corpus.json")["clips"]
    assert {clip["path"].removeprefix("clips/"): clip["captions"] for clip in clips} == {
        row["video"]: [row["caption"]] for row in labels if not row["duplicate_of"]
    }
    result = project.result("rsfd", "distilled")
    assert result["reference_model"] == str(MODEL) and "model-labelled" in " ".join(result["notes"])
    report = project.build("report", dataset="distilled")
    for suffix in (".html", ".md", ".tex", ".csv"):
        assert "model-labelled" in report.with_suffix(suffix).read_text()
    project.set("collections.teacher.model", "distilled_rsfd")
    with pytest.raises(CapmillError, match="cannot be trained on it"):
        project.plan("collect", collection="teacher")


def test_the_main_metric_follows_the_length_of_the_references():
    assert choose_main_metric([["word " * 10, "word " * 50]]) == "CIDEr"
    assert choose_main_metric([["word " * 31], ["字" * 40]]) == "METEOR"


def test_meteor_chooses_the_epoch_and_leads_the_report_for_paragraphs(project):
    project.edit_captions(lambda rows: [(v, f"{text} " * 9, split) for v, text, split in rows])
    project.set("datasets.tiny.recipes.rsfd.training.epochs", 2)
    project.set("datasets.tiny.report", ["rsfd"])
    result = project.result("rsfd")
    training = result["runs"][0]["training"]
    scores = [epoch["meteor"] for epoch in training["history"]]
    assert result["main_metric"] == "METEOR" and scores[training["best_epoch"] - 1] == max(scores)
    assert max(scores) == pytest.approx(result["validation"]["METEOR"])
    assert "has a test METEOR of" in project.build("report").read_text()
