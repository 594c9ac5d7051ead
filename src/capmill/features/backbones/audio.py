"""Audio features. The decoding workers compute them, so this backbone is the identity."""

import numpy as np

from capmill.features.backbone import Backbone
from capmill.video.sound import SoundView


class Audio(Backbone):
    view = SoundView()
    stored_as = np.float32  # the features span seven orders of magnitude

    def __call__(self, view: np.ndarray, classify: bool) -> dict[str, np.ndarray]:
        return {"features": view}
