"""Finding that a shard's features are all stored, without loading a backbone or importing torch.

A store is identified by its preprocessing too, which only a loaded backbone knows. So each job
that loads one records the store under an *alias*: a digest of the stream and the backbone's code.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from capmill.features.index import SampledClip
from capmill.features.spec import FeatureSpec
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.runtime.project_code import is_project_code
from capmill.storage.features import StreamStore
from capmill.storage.files import compute_digest, read_record, write_record


@dataclass
class FillReport:
    """By each clip's key."""

    computed: set[str] = field(default_factory=set)
    unreadable: dict[str, str] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)

    def add_faults(self, clip: SampledClip, decoding_faults: Iterable[str]) -> None:
        if faults := sorted({*decoding_faults, *clip.plan.faults}):
            self.faults[clip.key] = faults
            log.warning(f"{clip.plan.path} is damaged: {'; '.join(faults)}")

    def log_summary(self, clip_count: int) -> None:
        cached = clip_count - len(self.computed) - len(self.unreadable)
        log.info(
            f"All {cached:,} clips' features were in the cache."
            if cached == clip_count
            else f"Computed the features of {len(self.computed):,} clips; {cached:,} were in the cache."
        )


@dataclass(frozen=True)
class StoreAliases:
    root: Path
    code: str  # the fingerprint of the backbones' code

    def _get_path(self, spec: FeatureSpec) -> Path:
        return (
            self.root.with_name("aliases")
            / f"{compute_digest([spec.get_identity(), self.code])}.json"
        )

    def record_store(self, spec: FeatureSpec, store: StreamStore) -> None:
        with suppress(OSError):  # a shared cache may be read-only
            write_record(self._get_path(spec), {"store": store.directory.name})

    def find_stores(self, specs: Mapping[str, FeatureSpec]) -> dict[str, StreamStore] | None:
        """None unless all are known. A project's backbone may read any file, so it always loads."""
        if any(is_project_code(spec.backbone) for spec in specs.values()):
            return None
        try:
            names = {tag: read_record(self._get_path(spec))["store"] for tag, spec in specs.items()}
        except (CapmillError, OSError, KeyError):
            return None
        stores = {tag: StreamStore(self.root / name) for tag, name in names.items()}
        return stores if all(store.has_description for store in stores.values()) else None


def find_stored_features(
    clips: Iterable[SampledClip], stores: Mapping[str, StreamStore]
) -> FillReport | None:
    """None if any clip lacks an intact entry."""
    by_key, faults = {clip.key: clip for clip in clips}, {}
    for key in by_key:
        entries = [store.read_metadata(key) for store in stores.values()]
        if not all(entries):
            return None
        faults[key] = [fault for entry in entries if entry for fault in entry.faults]
    report = FillReport()
    for key, clip in by_key.items():
        report.add_faults(clip, faults[key])
    if stores:
        report.log_summary(len(by_key))
    return report
