"""Matching predicted captions from any tool to clips."""

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from capmill.datasets.annotations import list_annotation_files, read_listings
from capmill.datasets.corpus import Clip, ColumnMapping, Corpus
from capmill.datasets.evaluation_logs import read_evaluation_log
from capmill.datasets.layouts.columns import is_prediction_name
from capmill.datasets.listing import list_corpus
from capmill.datasets.matching import Matcher
from capmill.datasets.spans import Span, format_clip_id, parse_clip_id
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.settings.dataset import Annotations, Columns, PredictionAnnotations
from capmill.text.spreadsheet import unescape_formula

_TOLERANCE = 0.051  # seconds, so that times rounded to one decimal still match their segment


@dataclass(frozen=True)
class MatchedPredictions:
    captions: dict[str, str]  # by clip id
    extra: list[str]  # the names of predictions that match no clip
    readings: list[ColumnMapping]  # the files and columns that were read


def match_predictions(
    path: str | Path,
    clips: Sequence[Clip],
    column: str | None = None,
    id_column: str | None = None,
    column_option: str = "--column NAME",
) -> MatchedPredictions:
    if not Path(path).expanduser().exists():
        raise CapmillError(f"There are no predictions at {path}.")
    columns = Columns(video=id_column, caption=(column,) if column else ())
    settings = PredictionAnnotations(
        captions=(str(path),), columns=columns, split="test", column_option=column_option
    )
    log = read_evaluation_log(Path(path).expanduser(), settings)
    listings = [log] if log else list(read_listings(settings)[0].values())
    predicted = MatchedPredictions({}, [], [listing.mapping for listing in listings])
    finder, repeated = _ClipFinder(clips), []
    for listing in listings:
        for name, span, captions in listing.list_captions():
            matches = finder.find(name, span) or finder.find(listing.renames.get(name, name), span)
            if len(matches) > 1:
                candidates = format_truncated_list(matches)
                raise CapmillError(f"{path}: {name} could mean {candidates}. Write its whole id.")
            if not matches:
                predicted.extra.append(format_clip_id(name, span))
            elif len(captions) > 1 or matches[0] in predicted.captions:
                repeated.append(format_clip_id(name, span))
            else:
                predicted.captions[matches[0]] = unescape_formula(captions[0])
    if repeated:
        raise CapmillError(
            f"{path} has more than one caption for {format_truncated_list(repeated)}. Predictions "
            "need one for each clip, and come before the references."
        )
    if not predicted.captions:
        raise CapmillError(
            f"No references match {format_truncated_list(predicted.extra)} in {path}; theirs are "
            f"for clips such as {format_truncated_list([clip.id for clip in clips[:2]])}. Check "
            "that both are of one dataset and split."
        )
    return predicted


class _ClipFinder:
    """Finds clips by their id, or by their video and their times."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.clips: dict[str, dict[Span | None, str]] = defaultdict(dict)
        for clip in clips:
            self.clips[clip.video][clip.span] = clip.id
        self.spans = {video: sorted(filter(None, spans)) for video, spans in self.clips.items()}
        names = {(name, clip.video) for clip in clips for name in (clip.video, clip.alias) if name}
        names |= {(unescape_formula(name), video) for name, video in names}
        self.videos = Matcher(sorted(names))

    def find(self, name: str, span: Span | None) -> list[str]:
        if name not in self.clips:
            name, id_span = parse_clip_id(name)
            span = span or id_span
        videos = self.videos.find(name) or self.videos.find(unescape_formula(name))
        if not videos and name.isdigit():
            videos = self.videos.find(f"video{name}")  # MSR-VTT's ids as numbers
        return [self.clips[v][match] for v in videos for match in self._find_nearby_spans(v, span)]

    def _find_nearby_spans(self, video: str, span: Span | None) -> list[Span | None]:
        if span in self.clips[video]:
            return [span]
        if span is None:
            return []
        spans = self.spans[video]
        first, last = (bisect(spans, (span.start + gap,)) for gap in (-_TOLERANCE, _TOLERANCE))
        return [other for other in spans[first:last] if abs(other.end - span.end) < _TOLERANCE]


def reject_predictions_in_directories(settings: Annotations, predictions: Iterable[str]) -> None:
    """Rejects `predictions` that a directory in `settings.captions` adds to the references.

    A file that `settings.captions` names itself may hold both, in different columns.
    """
    prediction_files: set[Path] = set()
    for path in predictions:
        with suppress(CapmillError):  # reading the predictions reports this error
            files = list_annotation_files(PredictionAnnotations(captions=(path,)))
            prediction_files |= {file.resolve() for file in files}
    prediction_files -= {Path(path).expanduser().resolve() for path in settings.captions}
    for file in list_annotation_files(settings) if prediction_files else ():
        if file.resolve() in prediction_files:
            raise CapmillError(f"The predictions {file} lie among the references. Move them out.")


def reject_shared_columns(predicted: MatchedPredictions, corpus: Corpus) -> None:
    """Rejects a column that was read both as predictions and as references."""
    reference_columns = {
        (os.path.realpath(mapping.file), column)
        for mapping in corpus.readings
        for column in mapping.columns.get("caption", [])
    }
    for mapping in predicted.readings:
        for column in mapping.columns.get("caption", []):
            if (os.path.realpath(mapping.file), column) in reference_columns:
                raise CapmillError(
                    f"The predictions {mapping.file} lie among the references: the column "
                    f"'{column}' is read as both. Remove it from the dataset's `captions`."
                )


def read_references(paths: Sequence[str], predictions: Sequence[str]) -> Corpus:
    """Rejects files in `paths` that look like predictions, which would inflate the scores."""
    settings = Annotations(captions=tuple(paths))
    remedy = "To compare two files of predictions, name the second after --against."
    reject_predictions_in_directories(settings, predictions)
    corpus = list_corpus(settings, [])
    for mapping in corpus.readings:
        if any(map(is_prediction_name, mapping.columns.get("caption", []))):
            raise CapmillError(f"{mapping.file} holds predictions, not references. {remedy}")
    finder = _ClipFinder(corpus.clips)
    counts = {clip.id: len(clip.captions) for clip in corpus.clips}
    for path in paths if len(paths) > 1 else ():
        if Path(path).is_file() and _adds_one_caption_each(path, finder, counts):
            raise CapmillError(
                f"{path} has one caption for each clip, and another file has references for some "
                f"of them, so it looks like predictions. {remedy} If it does hold references, put "
                "the reference files in a directory, and name that."
            )
    return corpus


def _adds_one_caption_each(path: str, finder: _ClipFinder, counts: dict[str, int]) -> bool:
    try:
        (listing,) = read_listings(Annotations(captions=(path,), split="test"))[0].values()
    except CapmillError:  # split lists and id mappings have no captions
        return False
    captioned = list(listing.list_captions())

    def has_other_captions(name: str, span: Span | None) -> bool:
        # Differently spelled ids of one video are separate clips in the corpus.
        spellings = (name, f"video{name}", name.rpartition("/")[2])
        matches = {clip for spelling in spellings for clip in finder.find(spelling, span)}
        return sum(counts[clip] for clip in matches) > 1

    is_single = all(len(captions) == 1 for _, _, captions in captioned)
    return is_single and any(has_other_captions(name, span) for name, span, _ in captioned)
