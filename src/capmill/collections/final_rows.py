"""A collection's rows as every output shows them: with duplicates flagged, and corrected."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from capmill.collections.corrections import Corrections
from capmill.collections.rows import CaptionOptions, JournalRecord, merge_shots
from capmill.storage.records import Record


class Duplicates(Record):
    originals: dict[str, str]  # by the id of each repeated clip

    @staticmethod
    def get_path(collection: str) -> Path:
        return Path("results", collection, "_duplicates.json")


@dataclass(frozen=True)
class FinalRows:
    """It can be iterated more than once if `records` can."""

    records: Iterable[JournalRecord]
    originals: Mapping[str, str]
    corrections: Corrections = field(default_factory=lambda: Corrections([]))
    options: CaptionOptions = field(default_factory=CaptionOptions)  # whether shots are merged
    applied_ids: set[str] = field(default_factory=set)  # of the corrections that matched so far

    def __iter__(self) -> Iterator[JournalRecord]:
        return merge_shots(map(self._update_record, self.records), self.options)

    def _update_record(self, record: JournalRecord) -> JournalRecord:
        row = record.caption
        if original := self.originals.get(row.clip_id or ""):
            row = replace(row, flags=[*row.flags, "duplicate"], duplicate_of=original)
        if correction := self.corrections.find_correction(row, record.count == 1):
            self.applied_ids.add(correction.clip_id)
            row = correction.apply_to(row)
        return record if row is record.caption else replace(record, caption=row)
