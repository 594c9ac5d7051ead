"""The content digests of a model's training videos, for detecting test leakage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import Self

from capmill.datasets.corpus import Corpus
from capmill.features.index import ClipMetadata, FeatureIndex
from capmill.models.card import read_pooled_cards
from capmill.runtime.errors import CapmillError, format_truncated_list
from capmill.storage.records import Record

TRAINING_CLIPS_FILE = "trained_on.json"
_MAX_OVERLAP_SECONDS = 0.05  # between adjacent segments
_UNKNOWN_CLIPS_NOTE = (
    "capmill cannot tell whether the model has been trained on any of the test clips: it "
    "comes from a folder of the first release, and those do not list their videos."
)


class TrainingClips(Record):
    clips: list[tuple[str, float | None, float | None]]  # (content digest, start, end)
    complete: bool = True  # False if it derives from a format 1 model, which lists no clips

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Include the clips of the model's members."""
        clips, is_complete = [], True
        for member, card in read_pooled_cards(directory).items():
            part = (
                cls.read(member / TRAINING_CLIPS_FILE)
                if TRAINING_CLIPS_FILE in card.files
                else None
            )
            clips += part.clips if part else []
            is_complete &= part.complete if part else not card.training
        return cls(clips=clips, complete=is_complete)

    def add_clips(self, metadata: Iterable[ClipMetadata]) -> Self:
        clips = [*self.clips, *((clip.content, clip.start, clip.end) for clip in metadata)]
        return self.model_copy(update={"clips": list(dict.fromkeys(clips))})

    def check_test_split(self, corpus: Corpus, index: FeatureIndex, directory: Path) -> None:
        training, test = (index.get_clip_metadata(corpus, split) for split in ("train", "test"))
        # A benchmark's standard split may contain duplicates, which validation reports.
        known_duplicates = set(
            TrainingClips(clips=[]).add_clips(training.values()).find_overlapping_clips(test)
        )
        if leaked := [
            clip for clip in self.find_overlapping_clips(test) if clip not in known_duplicates
        ]:
            raise CapmillError(
                f"The model in {directory} was trained on {len(leaked):,} of the test clips: "
                f"{format_truncated_list(leaked)}. Take them out of the test split."
            )

    def list_notes(self) -> list[str]:
        """Return the notes for a result."""
        return [] if self.complete else [_UNKNOWN_CLIPS_NOTE]

    def find_overlapping_clips(self, metadata: Mapping[str, ClipMetadata]) -> list[str]:
        """Return the names of the clips that overlap a training clip in time."""
        spans = defaultdict(list)
        for content, start, end in self.clips:
            spans[content].append((start or 0, end or inf))

        def is_overlapping(clip: ClipMetadata) -> bool:
            return any(
                min(end, clip.end or inf) - max(start, clip.start or 0) > _MAX_OVERLAP_SECONDS
                or (start, end) == (clip.start, clip.end)
                for start, end in spans.get(clip.content, ())
            )

        return [name for name, clip in metadata.items() if is_overlapping(clip)]
