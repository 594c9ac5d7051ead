"""Records that map a clip to its frame plan and to its entries in the feature store."""

from typing import Self

from capmill.datasets.corpus import Clip, Corpus
from capmill.features.spec import FeatureSpec, Weights
from capmill.storage.records import FrozenModel, Record
from capmill.video.plan import FramePlan

ClipLocation = tuple[str, float | None, float | None]  # a clip's file, start and end


class ClipShard(Record):
    """The clips of one job."""

    clips: dict[str, ClipLocation]


class PinnedWeights(Record):
    INDENT = 2

    weights: Weights


class SampledClip(FrozenModel):
    content: str  # the digest of its video's file
    key: str  # its key in the store, which also covers its span
    plan: FramePlan


class FrameIndex(Record):
    """The frame plans of one shard, or of all."""

    videos: dict[str, SampledClip]
    unreadable: dict[str, str]  # the error message of each clip

    def select_clips(self, clips: set[str]) -> "FrameIndex":
        return FrameIndex(
            videos={clip: sampled for clip, sampled in self.videos.items() if clip in clips},
            unreadable={clip: reason for clip, reason in self.unreadable.items() if clip in clips},
        )


class ClipMetadata(FrozenModel):
    """The source file and the time span of a clip."""

    content: str  # the digest of its file, or of its features if those were imported
    start: float | None = None  # seconds from the video's first frame
    end: float | None = None
    rate: float | None = None  # frames per second
    has_sound: bool | None = None

    @classmethod
    def from_sampled(cls, sampled: SampledClip) -> Self:
        plan = sampled.plan
        start, end = plan.relative_span
        return cls(
            content=sampled.content,
            start=round(start, 3),
            end=round(end, 3),
            rate=round(plan.rate, 2),
            has_sound=plan.has_sound,
        )


class Manifest(Record):
    """The store entries of one job. Streams are keyed by tag, so experiments can share it."""

    made_from: str  # the digest of the job's spec
    streams: dict[str, FeatureSpec]
    entries: dict[str, dict[str, str]]  # clip, then stream, to STORE/KEY
    footage: dict[str, ClipMetadata]
    unusable: dict[str, str]  # the error message of each clip
    damaged: dict[str, list[str]] = {}
    computed: list[str] = []  # the clips that were not in the cache


class ExcludedClip(FrozenModel):
    video: str
    split: str | None
    reason: str


class FeatureIndex(Record):
    """All of an experiment's features. A pooled model's streams are named MEMBER/STREAM."""

    streams: dict[str, FeatureSpec]
    entries: dict[str, dict[str, str]]  # clip, then stream, to STORE/KEY
    footage: dict[str, ClipMetadata] = {}
    manifests: list[str]
    left_out: list[ExcludedClip]
    damaged: dict[str, list[str]]
    notes: list[str] = []

    def list_usable_clips(self, corpus: Corpus, split: str) -> list[Clip]:
        return [clip for clip in corpus.get_split(split) if clip.id in self.entries]

    def get_clip_metadata(self, corpus: Corpus, split: str) -> dict[str, ClipMetadata]:
        return {clip.id: self.footage[clip.id] for clip in self.list_usable_clips(corpus, split)}
