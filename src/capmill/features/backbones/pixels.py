"""Raw frames, for a model that has its own image processor."""

import numpy as np

from capmill.features.backbone import Backbone
from capmill.video.views import BoundedView, FittedView


class Pixels(Backbone):
    """`features` is uint8 (points, height, width, 3): uncropped, in the source aspect ratio."""

    view = FittedView(resize=(512, 512), crop=None, interpolation="bicubic", inside=True)
    stored_as = np.uint8  # type: ignore[assignment]

    def __call__(self, view: np.ndarray, classify: bool) -> dict[str, np.ndarray]:
        return {"features": view[:, 0]}


class BoundedPixels(Pixels):
    """As `Pixels`, but never enlarged, which would only add bytes and tokens."""

    view = BoundedView(resize=(512, 512), crop=None, interpolation="bicubic", inside=True)
