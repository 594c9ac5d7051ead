"""Restoring the store entries that a feature index names and that are missing or damaged."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from capmill.datasets.corpus import Clip
from capmill.features.imported import import_features
from capmill.features.reader import FeatureReader, MissingFeaturesError
from capmill.features.sampling import sample_clips
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.settings.machine import Machine, count_usable_cores
from capmill.video.workers import WorkerPool

Result = TypeVar("Result")


def run_with_repair(job: Callable[[], Result]) -> Result:
    """Run `job`. If it meets a missing entry, repair the store and run it once more."""
    try:
        return job()
    except MissingFeaturesError as error:
        log.warning(f"{error} Building it again.")
        reader = error.reader
    repair_store(reader)
    return job()


def repair_store(reader: FeatureReader) -> None:
    index = reader.index
    clips = [clip for clip in reader.corpus.clips if clip.id in index.entries]
    computed: dict[int, list[str]] = defaultdict(list)  # streams with equal points share a decode
    for name, spec in index.streams.items():
        if spec.files:
            list(import_features(reader.root, spec.files, spec.kind, clips))
        elif spec.is_stored:
            computed[spec.points].append(name)
    for points, names in computed.items():
        if lost := [clip for clip in clips if not _has_entries(reader, clip, names)]:
            _extract_clips(reader, lost, names, points)


def _has_entries(reader: FeatureReader, clip: Clip, streams: list[str]) -> bool:
    entries = (reader.locate_entry(clip, stream) for stream in streams)
    return all(store.read_metadata(key) for store, key in entries)


def _extract_clips(reader: FeatureReader, clips: list[Clip], names: list[str], points: int) -> None:
    # Imported late: a job that finds its entries need not import torch.
    from capmill.features.cache_writer import describe_store, fill_store
    from capmill.features.extractor import Extractor
    from capmill.runtime.device import acquire_device

    machine, specs = Machine.from_environment(), [reader.index.streams[name] for name in names]
    threads = min(count_usable_cores(), machine.threads)
    with (
        acquire_device(machine.device) as device,
        WorkerPool(threads, machine.video_seconds) as pool,
    ):
        sampled = sample_clips({c.id: (str(c.path), c.start, c.end) for c in clips}, points, pool)
        for clip in clips:
            current = sampled.videos.get(clip.id)
            if not current or current.content != reader.index.footage[clip.id].content:
                raise CapmillError(f"{clip.path} changed while the workflow ran. Run it again.")
        extractor = Extractor(device, threads)
        for name, spec in zip(names, specs, strict=True):
            store, _ = reader.locate_entry(clips[0], name)
            if not store.has_description:  # so that the entries return to the indexed directory
                store.write_description(describe_store(spec, extractor))
        fill_store(reader.root, sampled.videos.values(), specs, extractor, pool)
