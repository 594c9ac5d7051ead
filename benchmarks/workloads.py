"""The benchmarks. Each builds one side, capmill's or the baseline's, on the same inputs."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch

from benchmarks import plain_rsfd, plain_scores, plain_search, plain_vmsg
from benchmarks.data import get_input_paths, read_msrvtt, with_predictions
from benchmarks.tasks import make_paper_task
from capmill.datasets.matching import list_video_files
from capmill.evaluation.metrics.meteor import MeteorAligner
from capmill.evaluation.metrics.scoring import score_captions
from capmill.features.cache_writer import fill_store
from capmill.features.extractor import Extractor
from capmill.features.index import SampledClip
from capmill.features.spec import FeatureSpec, get_stated_weights
from capmill.features.weights import pin_weights
from capmill.inference.decoding.decoder import Decoder
from capmill.inference.decoding.neighbours import Neighbours, select_comparable_streams
from capmill.models.base import TrainingTask
from capmill.models.word_level import WordModel
from capmill.plan.experiments.resolver import get_builtin_resolver
from capmill.runtime.device import (
    autocast,
    enable_determinism,
    retain_freed_memory,
    select_device,
    select_precision,
)
from capmill.settings.machine import count_usable_cores
from capmill.settings.registry import load_model_class
from capmill.settings.search import SearchSettings
from capmill.storage.files import compute_content_digest
from capmill.text.vocabulary import build_vocabulary
from capmill.text.words import split_words
from capmill.training.trainer import Trainer
from capmill.training.validation import ValidationCider
from capmill.video.plan import compute_feature_key, plan_windows
from capmill.video.workers import WorkerPool

DEVICE = select_device()
_VIDEOS = 600  # whose captions are trained on; the vocabulary is that of all 6,513
_PLAIN = {"rsfd": plain_rsfd, "vmsg": plain_vmsg}


@dataclass(frozen=True)
class Side:
    turn: Callable[[], int]  # does some work, and says how many units
    precision: str = "float32"
    counts_arithmetic: bool = False


def _create_model(
    name: str, ours: bool, scratch: Path, precision: str
) -> tuple[WordModel, TrainingTask]:
    """After some real steps: captions then end by themselves, and the suppressor has work to do.

    The baseline gets the same weights in stock layers.
    """
    captions = [clip.captions for clip in read_msrvtt().get_split("train")]
    task = make_paper_task(name, captions, _VIDEOS, DEVICE, select_precision(precision, DEVICE))
    torch.manual_seed(0)
    model = load_model_class(name).create(task)
    if not (path := scratch / f"{name}.pt").exists():
        batches, fastest = model.batches(task), select_precision("auto", DEVICE)
        trainer = Trainer(model, task.training, fastest, DEVICE, batches.steps)
        for step in range(60):
            trainer.step(batches.batch(0, step), 1e-3)
        torch.save(model.state_dict(), path)
    if not ours:
        model = type(model)(model.settings, model.data).to(DEVICE)
    model.load_state_dict(torch.load(path))
    return model, task


def train(name: str, ours: bool, scratch: Path) -> Side:
    return build_training_side(name, *_create_model(name, ours, scratch, "auto"), ours, 3)


def build_training_side(
    name: str, model: WordModel, task: TrainingTask, ours: bool, step_count: int
) -> Side:
    """Both sides have the same batches, precision, fused Adam, clipping and allocator."""
    batches = model.batches(task)
    if not ours:
        batches.bucketed = model.replayable = False
        model.loss = partial(_PLAIN[name].loss, model)
    trainer = Trainer(model, task.training, task.precision, task.device, batches.steps)
    steps = itertools.cycle(range(batches.steps))

    def turn() -> int:
        done = 0
        for step in itertools.islice(steps, step_count):
            batch = batches.batch(1, step)
            trainer.step(batch, 5e-4)
            done += len(batch.tokens)
        return done

    return Side(turn, task.precision, counts_arithmetic=ours)


def search(
    name: str, ours: bool, scratch: Path, precision: str = "float32", consensus: bool = False
) -> Side:
    """From features to each clip's caption and its explanation, as the search stage does it.

    With `consensus`, each side finds and samples its own candidates, and both share the vote.
    """
    model, task = _create_model(name, ours, scratch, precision)
    model.eval()
    settings, neighbours, size = SearchSettings(), None, model.batch_size
    if consensus:
        settings, size = SearchSettings(beam=10, samples=256, neighbours=200), 2
        neighbours = Neighbours.from_clips(
            task.features, select_comparable_streams(task.streams), task.captions
        )
    if not ours:
        table = {"table": model.table} if name == "rsfd" else {}
        model = plain_search.PlainModel(model, partial(_PLAIN[name].Stepper, **table))
    decoder = Decoder(model, settings, task.streams, neighbours)
    starts = itertools.cycle(range(0, _VIDEOS - size, size))

    def turn() -> int:
        clips = task.features[(start := next(starts)) : start + size]
        with autocast(task.precision, DEVICE):
            return len(decoder.explain(clips, decoder(clips)))

    return Side(turn, task.precision)


def extract(ours: bool, scratch: Path, is_quantized: bool = False) -> Side:
    files = itertools.cycle(path for _, path in list_video_files([str(get_input_paths()[1])]))
    precision, count = "int8" if ours and is_quantized else select_precision("auto", DEVICE), 8
    if not ours:
        from benchmarks.plain_extract import PlainExtractor

        plain = PlainExtractor(DEVICE, precision)
        return Side(
            lambda: plain(list(itertools.islice(files, count)), scratch) or count, precision
        )
    threads = torch.get_num_threads()
    sources = [
        FeatureSpec(weights=pin_weights(get_stated_weights(stream)), precision=precision, points=8)
        for stream in get_builtin_resolver().resolve_model("demo", "rsfd").streams.values()
    ]
    extractor, workers = Extractor(DEVICE, threads), WorkerPool(threads, 600)

    def sampled(path: str) -> SampledClip:
        content, (plan,) = compute_content_digest(path), workers.call(plan_windows, path, 8)
        return SampledClip(content=content, key=compute_feature_key(content, plan), plan=plan)

    def turn() -> int:
        clips = [sampled(path) for path in itertools.islice(files, count)]
        fill_store(scratch / "store", clips, sources, extractor, workers)
        shutil.rmtree(scratch / "store")
        return count

    return Side(turn, precision)


def build_cider_side(ours: bool, scratch: Path) -> Side:
    """Each side tokenizes the references once, outside the timing."""
    captions, references, corpus = with_predictions("val")
    if ours:
        vocabulary, _ = build_vocabulary(
            [clip.captions for clip in corpus.get_split("train")], 3, 28, 0.015, 0.0015
        )
        scorer = ValidationCider(list(references.values()), vocabulary.words)
        # As a word-level model writes them, so that none needs the tokenizer.
        known = (
            [w for w in split_words(text) if w.isalpha() and w in vocabulary.index]
            for text in captions.values()
        )
        texts = [" ".join(caption) for caption in known]
        return Side(lambda: bool(scorer(texts)) * len(texts))
    theirs, said = (
        plain_scores.tokenize_captions(references),
        {clip: [text] for clip, text in captions.items()},
    )
    return Side(lambda: len(plain_scores.Cider().compute_score(theirs, said)[1]))


def build_scoring_side(ours: bool, scratch: Path) -> Side:
    captions, references, _ = with_predictions("test")

    def turn() -> int:
        if ours:
            with MeteorAligner() as aligner:
                score_captions(captions, references, "test", aligner)
        else:
            plain_scores.compute_scores(captions, references)
        return len(captions)

    return Side(turn)


@dataclass(frozen=True)
class Benchmark:
    build: Callable[[bool, Path], Side]
    unit: str
    turns: int = 5
    warm: bool = True  # whether each side does one turn before any is timed


def _import_side(name: str) -> Callable[[bool, Path], Side]:
    """A row in a module of its own, which only that row's processes import."""
    return lambda ours, scratch: resolve_name(f"benchmarks.{name}")(ours, scratch)


BENCHMARKS = {
    "train_rsfd": Benchmark(partial(train, "rsfd"), "captions"),
    "train_vmsg": Benchmark(partial(train, "vmsg"), "captions", turns=3),
    "search_rsfd": Benchmark(partial(search, "rsfd"), "videos"),
    "search_vmsg": Benchmark(partial(search, "vmsg"), "videos"),
    "search_consensus": Benchmark(partial(search, "rsfd", consensus=True), "videos", turns=3),
    "extract": Benchmark(extract, "videos", turns=3),
    "caption_vlm": Benchmark(_import_side("vlm:caption_vlm"), "videos", turns=1),
    "caption_paragraphs": Benchmark(_import_side("vlm:caption_paragraphs"), "videos", turns=1),
    "caption_openvino": Benchmark(_import_side("vlm:caption_with_openvino"), "videos", turns=1),
    "caption_server": Benchmark(_import_side("server:caption_server"), "videos", turns=3),
    "caption_hf": Benchmark(
        _import_side("transformers_vlm:caption_hf"), "videos", turns=1, warm=False
    ),
    "train_vlm": Benchmark(_import_side("vlm:train_vlm"), "captions", turns=3),
    "shots": Benchmark(_import_side("shots:build_shots_side"), "frames", turns=3, warm=False),
    "export": Benchmark(_import_side("export:build_export_side"), "frames", turns=2, warm=False),
    "transcribe": Benchmark(_import_side("speech:build_transcription_side"), "seconds", turns=1),
    "cider": Benchmark(build_cider_side, "clips"),
    "score": Benchmark(build_scoring_side, "clips", turns=2, warm=False),
    "extract_int8": Benchmark(partial(extract, is_quantized=True), "videos", turns=2),
    # capmill searches with these models in float32. Here both sides run under autocast instead.
    "search_rsfd_bfloat16": Benchmark(partial(search, "rsfd", precision="bfloat16"), "videos"),
    "search_vmsg_bfloat16": Benchmark(partial(search, "vmsg", precision="bfloat16"), "videos"),
}


def build(name: str, ours: bool, scratch: Path) -> Side:
    torch.set_num_threads(min(count_usable_cores(), 8))
    retain_freed_memory()  # as the stages do
    if ours and DEVICE.type == "cuda":
        enable_determinism()  # likewise; the baseline does not pay for it
    return BENCHMARKS[name].build(ours, scratch)
