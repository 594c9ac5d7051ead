"""The mean colours of a 4x4 grid: a backbone without weights, for smoke tests."""

import numpy as np

from capmill.features.backbone import Backbone
from capmill.video.views import View


class Grid(Backbone):
    view = View(resize=(4, 4), crop=None, interpolation="box")

    def __call__(self, view: np.ndarray, classify: bool) -> dict[str, np.ndarray]:
        return {"features": view.reshape(len(view), -1) / 127.5 - 1}
