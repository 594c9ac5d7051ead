"""capmill score"""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from capmill.datasets.corpus import Clip
from capmill.datasets.layouts.base import UnknownLayoutError
from capmill.datasets.predictions import MatchedPredictions, match_predictions, read_references
from capmill.evaluation.metrics.meteor import MeteorAligner
from capmill.evaluation.metrics.per_clip import format_per_clip_csv
from capmill.evaluation.metrics.scoring import METRICS, score_systems
from capmill.evaluation.significance import run_paired_test, summarise_runs
from capmill.runtime.errors import CapmillError, escape_control_characters, format_truncated_list
from capmill.runtime.progress import log
from capmill.storage.files import Json, compute_content_digest, compute_digest, write_text
from capmill.storage.records import Record
from capmill.text.words import is_english

_AGAINST_OPTION = "--against-column NAME"


def run(
    predictions: str,
    references: list[str],
    allow_missing: bool,
    column: str | None,
    id_column: str | None,
    against: str | None,
    against_column: str | None,
    per_clip: Path | None,
    as_json: bool,
) -> None:
    if against_column and not against:
        raise CapmillError("--against-column needs --against.")
    files = [predictions, *([against] if against else [])]
    with MeteorAligner() as aligner:
        corpus = read_references(references, files)
        for problem in corpus.problems:
            if problem.kind == "columns":
                log.warning(f"Warning: {problem.message}")
        systems = [_match_file(predictions, corpus.clips, column, id_column, "--column NAME")]
        if against:
            systems.append(_match_other(against, corpus.clips, against_column, column, id_column))
        targets, split = _select_references(corpus.clips, systems[0])
        if other_splits := [clip for clip in systems[0].captions if clip not in targets]:
            log.warning(
                f"Note: {len(other_splits):,} predictions in {predictions} are for clips outside "
                f"the {split} split, and are not scored: {format_truncated_list(other_splits, 3)}."
            )
        clips = _select_clips(targets, list(zip(files, systems, strict=True)), allow_missing)
        captions = [{clip: system.captions[clip] for clip in clips} for system in systems]
        scores = score_systems(captions, targets, split, aligner)
    if len(clips) == 1:
        log.warning("Warning: the CIDEr of a single video is always 0.")
    if not is_english([text for texts in targets.values() for text in texts]):
        log.warning(
            "Warning: METEOR and the tokenizer assume English, and these references do not look English."
        )
    runs = [score.statistics[None] for score in scores]
    record: Json = {
        "metrics": scores[0].metrics,
        "interval": summarise_runs(runs[0])["interval"],
        "split": split,
        "clips": len(clips),
        "ignored": len(systems[0].extra) + len(other_splits),
        "signature": scores[0].signature,
    }
    if against:
        test = run_paired_test(runs[0], runs[1])
        record["against"] = {"file": against, "metrics": scores[1].metrics}
        record["against"] |= {key: test[key] for key in ("gain", "interval", "p")}
    if per_clip:
        other = (captions[1], scores[1]) if against else None
        _write_per_clip(per_clip, format_per_clip_csv(captions[0], scores[0], other))
    lines = map(escape_control_characters, _format_lines(record))
    print(json.dumps(record, indent=1) if as_json else "\n".join(lines))


class _Checksum(Record):
    """The digest of a --per-clip file as it was written, in a hidden file beside it."""

    digest: str


def _write_per_clip(path: Path, text: str) -> None:
    """Replace `path` only if it is empty, equals `text`, or is unchanged since it was written."""
    checksum_path = path.parent / f".{compute_digest(path.name)}.capmill-checksum"
    if path.exists():
        digest = _Checksum.read(checksum_path).digest if checksum_path.exists() else None
        is_unchanged = digest is not None and digest == compute_content_digest(path)
        content = text.encode()
        same_contents = (b"", content, content.removeprefix(BOM_UTF8))
        is_small_file = path.is_file() and path.stat().st_size <= len(content)
        if not (is_unchanged or (is_small_file and path.read_bytes() in same_contents)):
            raise CapmillError(
                f"{path} exists, and --per-clip did not write it, or it has been edited since. "
                "Choose another name, or delete it."
            )
    write_text(path, text)
    _Checksum(digest=compute_content_digest(path)).write(checksum_path)


def _match_file(
    path: str, clips: Sequence[Clip], column: str | None, id_column: str | None, option: str
) -> MatchedPredictions:
    try:
        return match_predictions(path, clips, column, id_column, option)
    except UnknownLayoutError as error:
        raise UnknownLayoutError(f"{error} --id-column NAME chooses the column of ids.") from None


def _match_other(
    path: str,
    clips: Sequence[Clip],
    column: str | None,
    first_column: str | None,
    id_column: str | None,
) -> MatchedPredictions:
    """The --against file. It takes the first file's `id_column` and `first_column` if it has them."""

    def match_column(name: str | None) -> MatchedPredictions:
        with suppress(UnknownLayoutError):
            return match_predictions(path, clips, name, id_column, _AGAINST_OPTION)
        return _match_file(path, clips, name, None, _AGAINST_OPTION)

    inherited = None
    if first_column and not column:
        with suppress(UnknownLayoutError):
            inherited = match_column(first_column)
    if inherited is None:
        return match_column(column)
    try:
        is_ambiguous = match_column(None).captions != inherited.captions
    except CapmillError:  # the column names are ambiguous, so compare the texts with the references
        copy_count = sum(inherited.captions.get(clip.id) in clip.captions for clip in clips)
        is_ambiguous = copy_count > len(inherited.captions) / 2
    if is_ambiguous:
        raise CapmillError(
            f"{path}: the column '{first_column}' may hold references, and another column the "
            f"predictions. Choose one with {_AGAINST_OPTION}."
        )
    return inherited


def _select_references(
    clips: Sequence[Clip], predicted: MatchedPredictions
) -> tuple[dict[str, list[str]], str]:
    """The references of the split to score, and its name.

    Of the splits that have predictions, that is test, or else val, with any clips that state no
    split. Training clips are scored only if no other clip has a prediction.
    """
    splits = {clip.split for clip in clips if clip.id in predicted.captions}
    splits = splits - ({"train", "val"} if "test" in splits else {"train"}) or splits
    references = {clip.id: clip.captions for clip in clips if clip.split in splits}
    return references, "+".join(sorted(split or "unstated" for split in splits))


def _select_clips(
    references: dict[str, list[str]],
    systems: list[tuple[str, MatchedPredictions]],
    allow_missing: bool,
) -> list[str]:
    for file, predicted in systems:
        if predicted.extra:
            log.warning(
                f"Note: {len(predicted.extra):,} predictions in {file} have no references, and "
                f"are not scored: {format_truncated_list(predicted.extra, 3)}."
            )
        missing = [clip for clip in references if clip not in predicted.captions]
        if missing and not allow_missing:
            raise CapmillError(
                f"{file} has no caption for {len(missing):,} of the {len(references):,} clips: "
                f"{format_truncated_list(missing)}. Pass --allow-missing to score the rest."
            )
    if clips := [c for c in references if all(c in predicted.captions for _, predicted in systems)]:
        return clips
    raise CapmillError("The two files of predictions have no clip in common.")


def _format_lines(record: Json) -> Iterator[str]:
    for name in METRICS:
        low, high = record["interval"][name]
        yield f"{name:8}{record['metrics'][name]:7.3f}   95% interval {low:.1f} to {high:.1f}"
    yield record["signature"]
    if other := record.get("against"):
        yield f"Against {other['file']}, on the same clips:"
        for name in METRICS:
            (low, high), p = other["interval"][name], other["p"][name]
            yield (
                f"{name:8}{other['metrics'][name]:7.3f}   gain {other['gain'][name]:+.3f}, 95% "
                f"interval {low:+.1f} to {high:+.1f}, p {'< 0.001' if p < 0.001 else f'= {p:.3f}'}"
            )
