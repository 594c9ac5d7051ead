"""A dataset's sizes, its shards, and digests of the files that its jobs read."""

from dataclasses import dataclass
from pathlib import Path

from capmill.datasets import demo
from capmill.datasets.annotations import list_annotation_files
from capmill.datasets.listing import list_corpus
from capmill.datasets.matching import list_video_files
from capmill.datasets.validation import check_listing
from capmill.features.index import ClipLocation, ClipShard
from capmill.plan.fingerprint import compute_fingerprint
from capmill.plan.shipped import STATE
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations
from capmill.storage.files import compute_digest, compute_stat_digest
from capmill.storage.records import Record
from capmill.storage.sharding import choose_shard_count, get_shard_index

CLIPS_PER_SHARD = 512  # maximum mean


@dataclass(frozen=True)
class DatasetSummary:
    clips: int
    captions: int  # in training
    splits: set[str]  # that have clips
    errors: list[str]
    corpus_inputs: str  # the digest of what the corpus depends on
    ids: str  # of the clips' ids alone
    shards: list[tuple[Path, str]]  # each one's list of clips, and the digest of their files
    paths: list[str]

    @property
    def held_out(self) -> float:
        """About how many clips are for validation or testing, by MSR-VTT's share."""
        return self.clips * (0.35 if "train" in self.splits else 1)


class _CachedListing(Record):
    """Cached between runs, because parsing millions of captions is slow."""

    key: str
    ids: str
    clips: int
    captions: int
    splits: list[str]
    seeded: bool
    errors: list[str]
    shards: list[tuple[Path, list[str]]]  # each one's list of clips, and their files


def draw_demo_if_missing(settings: Annotations) -> None:
    if Path(settings.captions[0]).parent == demo.DIRECTORY and not demo.DIRECTORY.exists():
        demo.draw_demo()


def summarise_dataset(settings: Annotations) -> DatasetSummary:
    draw_demo_if_missing(settings)
    files = list_video_files(settings.videos)
    inputs = [compute_stat_digest(list_annotation_files(settings)), compute_digest(files)]
    listing = _load_listing(
        settings, files, compute_digest([inputs, compute_fingerprint(__name__)])
    )
    shards = [(path, compute_stat_digest(videos)) for path, videos in listing.shards]
    # A seeded split depends on the videos' content; an explicit one only on their names.
    contents = [stats for _, stats in shards] if listing.seeded else None
    return DatasetSummary(
        clips=listing.clips,
        captions=listing.captions,
        splits=set(listing.splits),
        errors=listing.errors,
        corpus_inputs=compute_digest([inputs, contents]),
        ids=compute_digest([listing.ids, contents]),
        shards=shards,
        paths=[video for _, videos in listing.shards for video in videos],
    )


def _load_listing(settings: Annotations, files: list[tuple[str, str]], key: str) -> _CachedListing:
    path = STATE / f"survey-{compute_digest(settings.to_dict())}.json"
    try:
        cached = _CachedListing.read(path)
        if cached.key == key and all(shard.exists() for shard, _ in cached.shards):
            return cached
    except (FileNotFoundError, CapmillError):
        pass  # rebuilt below
    corpus = list_corpus(settings, files)
    located_clips = [clip for clip in corpus.clips if clip.path]
    shard_count = choose_shard_count(len(located_clips), len(located_clips) / CLIPS_PER_SHARD)
    shard_clips: list[dict[str, ClipLocation]] = [{} for _ in range(shard_count)]
    for clip in located_clips:  # a recording's segments share a shard, so that one job reads it
        shard = shard_clips[get_shard_index(clip.video or clip.id, shard_count)]
        shard[clip.id] = str(clip.path), clip.start, clip.end
    listing = _CachedListing(
        key=key,
        ids=compute_digest([clip.id for clip in corpus.clips]),
        clips=len(located_clips) or len(corpus.clips),
        captions=sum(len(c.captions) for c in corpus.clips if c.split in ("train", None)),
        splits=["train", "val", "test"]
        if corpus.seeded
        else sorted({str(c.split) for c in corpus.clips}),
        seeded=corpus.seeded,
        errors=[p.message for p in check_listing(corpus, settings) if p.severity == "error"],
        shards=[
            (_write_shard(clips), sorted({clip[0] for clip in clips.values()}))
            for clips in shard_clips
        ],
    )
    listing.write(path)
    return listing


def _write_shard(clips: dict[str, ClipLocation]) -> Path:
    """The file name is the digest of `clips`."""
    path = STATE / "shards" / f"{compute_digest(clips)}.json"
    if not path.exists():
        ClipShard(clips=clips).write(path)
    return path
