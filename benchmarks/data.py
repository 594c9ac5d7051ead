"""The real data that the benchmarks read."""

import os
import random
from pathlib import Path

from capmill.datasets.corpus import Corpus
from capmill.datasets.listing import list_corpus
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations


def get_input_paths() -> tuple[Path, Path]:
    """MSR-VTT's annotations, and a directory of its clips."""
    if data := os.environ.get("CAPMILL_TEST_DATA"):
        return Path(data, "msrvtt"), Path(data, "msrvtt-mini/videos")
    if not Path("data/msrvtt/videos").is_dir():
        raise CapmillError("The benchmarks need MSR-VTT: run `capmill download msrvtt`.")
    return Path("data/msrvtt/captions"), Path("data/msrvtt/videos")


def read_msrvtt() -> Corpus:
    return list_corpus(Annotations(captions=(str(get_input_paths()[0]),)), [])


def with_predictions(split: str) -> tuple[dict[str, str], dict[str, list[str]], Corpus]:
    """A real caption of a similar clip stands in for each prediction."""
    corpus, rng = read_msrvtt(), random.Random(0)
    pools: dict[str | None, list[str]] = {}
    for clip in corpus.get_split("train"):
        pools.setdefault(clip.category, []).extend(clip.captions)
    clips = corpus.get_split(split)
    return (
        {c.id: rng.choice(pools[c.category]) for c in clips},
        {c.id: c.captions for c in clips},
        corpus,
    )
