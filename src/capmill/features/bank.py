"""Many clips' features in one place, to cut batches from."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, overload

import numpy as np


@dataclass(frozen=True)
class ClipFeatures:
    """All that a model sees of one clip."""

    streams: Mapping[str, np.ndarray]  # each (points, width), as stored
    category: str | None = None  # the annotations' label
    # For each decoded stream, its points' seconds from the start of the clip.
    times: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    transcript: str = ""  # of its speech, for a model that takes a prompt

    def with_streams(self, streams: Mapping[str, np.ndarray]) -> Self:
        return replace(self, streams={**self.streams, **streams})

    def select_member(self, member: str) -> Self:
        """The streams named MEMBER/STREAM, as that pooled model names them."""
        names = {
            n: n.removeprefix(f"{member}/") for n in self.streams if n.startswith(f"{member}/")
        }
        times = {names[name]: values for name, values in self.times.items() if name in names}
        return replace(
            self, streams={new: self.streams[n] for n, new in names.items()}, times=times
        )


class StreamArray:
    """One stream's vectors, clip after clip.

    They lie in a mapped temporary file: in memory while they fit, and paged in when they do not.
    """

    def __init__(self, clips: Iterable[np.ndarray]) -> None:
        lengths = []
        self.values: np.ndarray = np.empty((0, 0), np.float32)
        with tempfile.TemporaryFile() as file:
            for vectors in clips:
                file.write(vectors.tobytes())
                lengths.append(len(vectors))
            file.flush()
            if lengths:
                mapped = np.memmap(file, vectors.dtype, "r")
                self.values = np.asarray(mapped).reshape(-1, *vectors.shape[1:])
        self.lengths = np.array(lengths, np.int64)
        self.starts = self.lengths.cumsum() - self.lengths

    def get_clip(self, clip: int) -> np.ndarray:
        return self.values[self.starts[clip] : self.starts[clip] + self.lengths[clip]]

    def compute_means(self) -> np.ndarray:
        """(clips, width): the mean over time."""
        return np.stack(
            [self.get_clip(clip).mean(0, np.float32) for clip in range(len(self.starts))]
        )


class FeatureBank(Sequence[ClipFeatures]):
    """The arrays that it gives are read-only views."""

    def __init__(
        self, streams: Mapping[str, Iterable[np.ndarray]], categories: Sequence[str | None]
    ) -> None:
        self.streams = {name: StreamArray(clips) for name, clips in streams.items()}
        self.categories = list(categories)

    def __len__(self) -> int:
        return len(self.categories)

    @overload
    def __getitem__(self, index: int) -> ClipFeatures: ...

    @overload
    def __getitem__(self, index: slice) -> list[ClipFeatures]: ...

    def __getitem__(self, index: int | slice) -> ClipFeatures | list[ClipFeatures]:
        if isinstance(index, slice):
            return [self[clip] for clip in range(len(self))[index]]
        return self.read_clip(index)

    def read_clip(self, index: int) -> ClipFeatures:
        category = self.categories[index]
        return ClipFeatures(
            {name: rows.get_clip(index) for name, rows in self.streams.items()}, category
        )


def select_segment_points(
    lengths: np.ndarray, segments: int, within: np.ndarray | float = 0.5
) -> np.ndarray:
    """(clips, segments): one point from each equal segment of clips with these numbers of points.

    `within` says where in its segment each lies, from 0 to 1. The default is the middle.
    """
    return ((np.arange(segments) + within) * lengths[:, None] // segments).astype(np.int64)
