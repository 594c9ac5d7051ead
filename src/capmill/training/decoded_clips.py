"""Training clips whose frames are decoded on each access, so that memory does not grow with them."""

from collections.abc import Sequence

from capmill.datasets.corpus import Clip
from capmill.features.bank import ClipFeatures, FeatureBank
from capmill.inference.loader import ClipLoader, LoadedClip
from capmill.runtime.errors import CapmillError


class DecodedClips(FeatureBank):
    def __init__(self, clips: Sequence[Clip], loader: ClipLoader) -> None:
        super().__init__({}, [clip.category for clip in clips])
        self.clips, self.loader = clips, loader

    def read_clip(self, index: int) -> ClipFeatures:
        [[loaded]] = self.loader.load_batches([[LoadedClip(self.clips[index])]])
        if not loaded.features:
            raise CapmillError(f"{loaded.clip.path} {loaded.error}.")
        return loaded.features
