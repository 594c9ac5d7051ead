"""The views of a video that backbones require, computed in one decoding pass."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from capmill.video.frames import read_frames
from capmill.video.plan import FramePlan
from capmill.video.sound import SoundView, compute_sound_features

Box = tuple[float, float, float, float]  # left, top, right, bottom
_BLACK: tuple[int, ...] = (0, 0, 0)


@dataclass(frozen=True)
class View:
    resize: int | tuple[int, int]  # the short side, or an exact width and height
    # The centre crop, as a side or a width and height; None keeps the whole image. A crop that
    # is larger than the resized image is padded with the fill colour.
    crop: int | tuple[int, int] | None
    interpolation: str = "bilinear"
    frames: int = 1  # around each point
    gap: float | None = None  # seconds between those frames; None takes consecutive ones
    fill = _BLACK  # not a field, so it is not in the stored description of a plain view

    @property
    def has_fixed_size(self) -> bool:
        """Whether the output size is the same for every video."""
        return self.crop is not None or (type(self) is View and not isinstance(self.resize, int))

    def get_frame_indices(self, plan: FramePlan) -> np.ndarray:
        """Return (points, frames) indices, with the first and last frame repeated at the edges."""
        stride = 1 if self.gap is None else self.gap * plan.rate
        offsets = np.rint((np.arange(self.frames) - self.frames // 2) * stride).astype(int)
        return np.clip(np.array(plan.frames)[:, None] + offsets, plan.first, plan.last)

    def crop_image(self, image: Image.Image) -> np.ndarray:
        (width, height), box = self.get_crop_window(image.size)
        cropped = image.resize((width, height), Image.Resampling[self.interpolation.upper()], box)
        if cropped.size == (shape := self.get_output_size(image.size)):
            return np.asarray(cropped)
        padded = Image.new("RGB", shape, self.fill)
        padded.paste(cropped, ((shape[0] - width) // 2, (shape[1] - height) // 2))
        return np.asarray(padded)

    def get_output_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the output width and height for an image of `size`."""
        crop = self.get_resized_size(size) if self.crop is None else self.crop
        return (crop, crop) if isinstance(crop, int) else crop

    def get_crop_window(self, size: tuple[int, int]) -> tuple[tuple[int, int], Box]:
        """Return the size of the crop after resizing, and its box in the source image.

        Resampling only that box equals resizing the whole image and then cropping.
        """
        resized = self.get_resized_size(size)
        width, height = np.minimum(self.get_output_size(size), resized).tolist()
        left, top = round((resized[0] - width) / 2), round((resized[1] - height) / 2)
        edges = np.array([left, top, left + width, top + height])
        x0, y0, x1, y1 = (edges * (size * 2) / (resized * 2)).tolist()
        return (width, height), (x0, y0, x1, y1)

    def get_resized_size(self, size: tuple[int, int]) -> tuple[int, int]:
        if isinstance(self.resize, int):
            return size[0] * self.resize // min(size), size[1] * self.resize // min(size)
        return self.resize[0], self.resize[1]


@dataclass(frozen=True)
class FittedView(View):
    """Keeps the aspect ratio, and scales the image to cover `resize` or to fit inside it."""

    resize: tuple[int, int]
    inside: bool = False
    fill: tuple[int, ...] = _BLACK

    def get_resized_size(self, size: tuple[int, int]) -> tuple[int, int]:
        ratio = (max if self.inside else min)(size[0] / self.resize[0], size[1] / self.resize[1])
        return max(1, round(size[0] / ratio)), max(1, round(size[1] / ratio))


@dataclass(frozen=True)
class BoundedView(FittedView):
    """Shrinks the image to fit inside `resize`, and leaves a smaller one unchanged."""

    def get_resized_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return min(size, super().get_resized_size(size))


@dataclass(frozen=True)
class FullFrameView(View):
    """Full-size frames, which the GPU resizes and crops."""

    resize: int = 0
    crop: None = None

    def crop_image(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image)


def decode_views(
    plan: FramePlan, views: Sequence[View | SoundView]
) -> tuple[list[np.ndarray], list[str]]:
    """Return an array for each view, and the decoding faults.

    An image view is uint8 (points, frames, height, width, 3). Only one full-size frame is
    held at a time, so memory does not grow with the video's length.
    """
    faults = list(plan.faults)
    masks: dict[int, dict[View, np.ndarray]] = defaultdict(dict)
    for view in views:
        if isinstance(view, View):
            indices = view.get_frame_indices(plan)
            for index in np.unique(indices).tolist():
                masks[index][view] = indices == index
    arrays: dict[View, np.ndarray] = {}
    order = sorted(masks)
    images = read_frames(plan, order, faults) if order else ()
    for image, index in zip(images, order, strict=True):
        for view, mask in masks[index].items():
            pixels = view.crop_image(image)
            if view not in arrays:
                arrays[view] = np.empty(mask.shape + pixels.shape, np.uint8)
            height, width = arrays[view].shape[2:4]
            if pixels.shape[:2] != (height, width):  # the resolution changed within the video
                pixels = np.asarray(ImageOps.pad(image, (width, height)))
            arrays[view][mask] = pixels
    results = [
        arrays[view] if isinstance(view, View) else compute_sound_features(plan, faults)
        for view in views
    ]
    return results, sorted(set(faults))
