"""Results built without the workflow, with a given CIDEr for each clip."""

from pathlib import Path

import numpy as np

from capmill.datasets.corpus import Clip, Corpus
from capmill.evaluation.metrics.overlap import count_bleu_matches
from capmill.evaluation.metrics.scoring import CIDER_COLUMN, Scores
from capmill.evaluation.metrics.wording import compute_wording_statistics
from capmill.evaluation.report.comparison import Comparison
from capmill.evaluation.results import Result, RowDefinition, RunMeaning, RunScores, SplitScores
from capmill.models.card import Epoch, TrainingRecord
from capmill.models.outputs import Explanations, Word, write_coco_captions
from capmill.stages import report, result, table
from capmill.stages.report import ReportSpec
from capmill.stages.result import ResultSpec, RunFiles
from capmill.stages.table import TableSpec

_BLEU = count_bleu_matches("a b c d e".split(), ["a b c d f".split()])
_METEOR = [5, 5, 0, 0, 4, 4, *[0] * 14, 1, 4, 4]


def make_clips(count, **fields):
    return [Clip(f"c{n:02}", "test", [f"a man walks {n} miles"], **fields) for n in range(count)]


def make_training_record(epochs=3, seconds=1.0):
    history = [
        Epoch(epoch=n, loss=3 / n, cider=10 * n, learning_rate=0.1, seconds=seconds)
        for n in range(1, epochs + 1)
    ]
    return TrainingRecord(
        key="k",
        seed=0,
        best_epoch=epochs,
        history=history,
        precision="float32",
        device="cpu",
        threads=2,
        versions={"torch": "2"},
    )


def _make_scores(ciders):
    statistics = np.tile([*_BLEU, *_METEOR, 0.5, 0, 1.0], (len(ciders), 1))
    statistics[:, CIDER_COLUMN] = np.array(list(ciders.values())) / 100
    scores = Scores(list(ciders), statistics, f"clips:{len(ciders)}")
    return SplitScores(**vars(scores) | {"statistics": statistics.tolist()}, metrics=scores.metrics)


class Study:
    def __init__(self, directory, clips, **corpus):
        self.directory, self.rows, self.results, self.words = Path(directory), [], [], []
        self.corpus = Corpus(clips, **corpus)
        self.corpus.write(self.directory / "corpus.json")

    def add(self, name, *seeds, validation=(), predictions=None, meaning=(), transform=None, **row):
        """Each seed is a CIDEr for all clips, or one for each of the first clips."""
        runs = [
            self._write_run(
                name, seed, ciders, validation[seed] if validation else None, predictions or {}
            )
            for seed, ciders in enumerate(seeds)
        ]
        meanings = [
            self._write_meaning(run, value) for run, value in zip(runs, meaning, strict=False)
        ]
        spec = ResultSpec(
            out=self.directory / f"d_{name}.json",
            corpus=self.directory / "corpus.json",
            check=None,
            vocabulary=None,
            features=None,
            scores=[run.scores for run in runs],
            baseline_scores=[],
            meanings=meanings,
            runs=runs,
            dataset="d",
            experiment=name,
            baseline=None,
            settings={"predictions": [f"{name}.json"], "column": None},
            family=None,
            paper_recipes={},
        )
        result.run_job(spec)
        if transform:
            Result.model_validate(transform(Result.read(spec.out).model_dump())).write(spec.out)
        first = self.rows[0].name if self.rows else None
        self.rows.append(RowDefinition(**{"name": name, "title": name, "baseline": first} | row))
        self.results.append(spec.out)
        self.words.append(runs[0].words)
        return self

    def _write_run(self, name, seed, ciders, validation, predictions):
        directory, test = self.directory / name / f"seed{seed}", self.corpus.get_split("test")
        ciders = [ciders] * len(test) if np.isscalar(ciders) else ciders
        ciders = {clip.id: cider for clip, cider in zip(test, ciders, strict=False)}
        given = {clip: predictions.get(clip, f"{name} sees {clip}") for clip in ciders}
        words = {c: Word.split_caption(x) if isinstance(x, str) else x for c, x in given.items()}
        captions = {clip: " ".join(word.word for word in words[clip]) for clip in words}
        files = {kind: directory / f"{kind}.json" for kind in ("captions", "words", "scores")}
        write_coco_captions(files["captions"], captions)
        Explanations(videos=words).write(files["words"])
        RunScores(
            **dict(_make_scores(ciders)),
            wording=compute_wording_statistics(
                captions, {clip.id: clip.captions for clip in test}, [], None
            ),
            validation=validation and _make_scores({"v0": validation, "v1": validation}),
        ).write(files["scores"])
        return RunFiles(seed=seed, model=None, **files)

    def _write_meaning(self, run, value):
        """The run's SigLIP-S is this value for every clip, and its RefSigLIP-S half of it."""
        ids, path = RunScores.read(run.scores).clips, run.scores.with_name("meaning.json")
        RunMeaning(
            metrics={"SigLIP-S": value, "RefSigLIP-S": value / 2},
            signature="",
            clips=ids,
            statistics=[[value / 100, value / 200, 1]] * len(ids),
            model={"backbone": "siglip"},
            validation=None,
        ).write(path)
        return path

    def build_comparison(self):
        return Comparison(self.rows, self.results)

    def _get_table_fields(self):
        return {"results": self.results, "scores": [], "dataset": "d", "rows": self.rows}

    def write_table(self):
        table.run_job(TableSpec(out=self.directory / "d_table.json", **self._get_table_fields()))
        return self.directory / "d_table.json"

    def write_report(self, vocabulary=None, steps=()):
        spec = ReportSpec(
            out=self.directory / "d_report.html",
            corpus=self.directory / "corpus.json",
            vocabulary=vocabulary,
            words=self.words,
            cached=[],
            steps=steps,
            **self._get_table_fields(),
        )
        report.run_job(spec, threads=1)
        return spec.out
