"""A result in a few lines, for the end of a run."""

from pathlib import Path

from capmill.datasets.corpus import Corpus
from capmill.evaluation.results import Result
from capmill.models.outputs import read_coco_captions

_EXAMPLE_COUNT = 2


def format_result(result: Result, corpus: Corpus) -> str:
    seeds = f", mean of {len(result.runs)} seeds" if len(result.runs) > 1 else ""
    scores = "   ".join(f"{name} {value:.1f}" for name, value in result.metrics.items())
    title = f"{result.experiment} on {result.dataset}"
    lines = [f"{title}, {result.clips:,} test clips{seeds}:  {scores}"]
    captions = list(read_coco_captions(Path(result.runs[0].captions)).items())
    references = {clip.id: clip.captions[0] for clip in corpus.get_split("test")}
    for clip, caption in captions[:: max(1, len(captions) // _EXAMPLE_COUNT)][:_EXAMPLE_COUNT]:
        lines.append(f"  {clip}: {caption}  (reference: {references[clip]})")
    return "\n".join([*lines, *(f"  Note: {note}" for note in result.notes)])
