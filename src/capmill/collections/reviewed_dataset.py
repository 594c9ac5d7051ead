"""A collection's captions as a dataset, with the model's own captions as predictions."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from capmill.collections.corrections import Correction, normalise_name
from capmill.collections.corrections_file import CorrectionsFile
from capmill.collections.rows import Caption
from capmill.collections.search import ClipSearcher
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Dataset
from capmill.storage.files import write_if_changed
from capmill.storage.records import translate_validation_errors

_MIN_SEEDED_VIDEOS = 10  # with fewer, each recording is split in time
_HELD_OUT_FRACTION = 0.15  # for validation, and for test
_MIN_CLIP_COUNT = 3
_ROW_ADAPTER = TypeAdapter(Caption)


def write_reviewed_dataset(dataset: Dataset, predictions: Path) -> Dataset:
    """Write the files of `dataset.captions` and `predictions`, and return the final settings."""
    assert dataset.collection
    read_clips = _read_captioned_clips if dataset.labels == "model" else _read_reviewed_clips
    clips = read_clips(dataset.collection)
    clips.sort(key=lambda clip: (normalise_name(clip.video), clip.span or (0, 0)))
    is_segmented = any(clip.span for clip in clips)
    video_count = len({normalise_name(clip.video) for clip in clips})
    splits_in_time = is_segmented and video_count < _MIN_SEEDED_VIDEOS and dataset.split == "auto"
    splits = _split_in_time(clips) if splits_in_time else None
    header = ["video", *["start", "end"] * is_segmented, "caption"]
    rows = [[normalise_name(c.video), *(c.span or ("", "")) * is_segmented] for c in clips]
    references = [[*header, *["split"] * bool(splits)]]
    references += [
        [*row, c.caption, *([splits[c.clip_id]] if splits else [])]
        for row, c in zip(rows, clips, strict=True)
    ]
    write_if_changed(Path(dataset.captions[0]), _format_table(references))
    model_captions = _read_model_captions(dataset.collection, clips)
    predicted = [[*row, model_captions[c.clip_id]] for row, c in zip(rows, clips, strict=True)]
    write_if_changed(predictions, _format_table([header, *predicted]))
    return dataset.model_copy(update={"allow_copies": True} if splits else {})


def _read_reviewed_clips(collection: str) -> list[Correction]:
    file = CorrectionsFile(collection)
    clips = [c for c in file.read_corrections().by_id.values() if c.status != "rejected"]
    if len(clips) < _MIN_CLIP_COUNT:
        raise CapmillError(
            f"{file.path} has {len(clips)} accepted or corrected clips, and a dataset needs "
            f"{_MIN_CLIP_COUNT} or more. Run: capmill review {collection}"
        )
    return clips


def _read_captioned_clips(collection: str) -> list[Correction]:
    """The collection's final rows. A duplicate is omitted, because it could leak across splits."""
    path = Path("results", f"{collection}_captions.jsonl")
    lines = path.read_bytes().splitlines() if path.exists() else []
    with translate_validation_errors(path):
        rows = [_ROW_ADAPTER.validate_json(line) for line in lines if line.strip()]
    clips = [
        Correction(row.video, row.span if row.end else None, "accepted", row.caption, row.caption)
        for row in rows
        if row.caption and not row.duplicate_of
    ]
    if len(clips) < _MIN_CLIP_COUNT:
        raise CapmillError(
            f"The collection '{collection}' has {len(clips)} captioned clips, and a dataset needs "
            f"{_MIN_CLIP_COUNT} or more. First run: snakemake --cores all {path.with_suffix('.csv')}"
        )
    return clips


def _format_table(rows: Iterable[Iterable[object]]) -> str:
    """Without a spreadsheet's escapes, which the annotation reader would take for text."""
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def _read_model_captions(collection: str, clips: list[Correction]) -> dict[str, str]:
    """By clip id. A row that a person typed into the file has no `model_caption`."""
    captions = {clip.clip_id: clip.model_caption for clip in clips}
    if not all(captions.values()):
        searcher = ClipSearcher(collection, None)
        searcher.refresh_corrections()
        for index, correction in searcher.reviews.items():
            caption = searcher.read_model_row(index)[0].caption or "[blank]"
            captions[correction.clip_id] = correction.model_caption or caption
    return captions


def _split_in_time(clips: list[Correction]) -> dict[str, str]:
    """Each recording's first clips are for training, the next for validation, the last for test."""
    by_video = defaultdict(list)
    for clip in clips:
        by_video[normalise_name(clip.video)].append(clip.clip_id)
    positions = {
        clip_id: (index + 0.5) / len(ids)
        for ids in by_video.values()
        for index, clip_id in enumerate(ids)
    }
    count = max(1, round(_HELD_OUT_FRACTION * len(clips)))
    names = ["train"] * (len(clips) - 2 * count) + ["val"] * count + ["test"] * count
    return dict(zip(sorted(positions, key=positions.__getitem__), names, strict=True))
