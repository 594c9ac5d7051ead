import numpy as np

from capmill.features.backbone import Backbone
from capmill.video.views import View


class Change(Backbone):
    """The colours of a grid, and how they change in a fifth of a second."""

    view = View(resize=(4, 4), crop=None, frames=2, gap=0.2)

    def __call__(self, view: np.ndarray, classify: bool) -> dict[str, np.ndarray]:
        before, after = view.reshape(len(view), 2, -1).swapaxes(0, 1) / 255
        return {"features": np.hstack([after, after - before])}
