"""Resizing and cropping frames on a GPU, within a level or two of `View.crop_image`."""

import math

from torch import Tensor

from capmill.video.views import View

_INTERPOLATIONS = ("bilinear", "bicubic")
# Above this ratio of decoded to retained pixels, the transfer costs more than the resize saves.
_MAX_PIXEL_RATIO = 2


def should_resize_on_device(view: View, size: tuple[int, int]) -> bool:
    """Whether frames of `size` (width, height) should be transferred at full size."""
    if type(view) is not View or view.interpolation not in _INTERPOLATIONS:
        return False
    output_size = view.get_output_size(size)
    needs_padding = view.get_crop_window(size)[0] != output_size
    return not needs_padding and math.prod(size) <= _MAX_PIXEL_RATIO * math.prod(output_size)


def resize_frames(view: View, frames: Tensor) -> Tensor:
    """`frames` and the result are uint8 (points, frames, height, width, 3)."""
    from torchvision.transforms.v2 import functional  # a CPU run need not import it

    size = frames.shape[3], frames.shape[2]
    (width, height), mode = view.get_resized_size(size), functional.InterpolationMode
    pixels = frames.movedim(-1, -3).float()
    for shape in ([size[1], width], [height, width]):  # Pillow also rounds after each axis
        pixels = functional.resize(pixels, shape, mode(view.interpolation)).add(0.5).floor_()
        pixels.clamp_(0, 255)
    cropped = functional.center_crop(pixels, view.get_output_size(size)[::-1])
    return cropped.byte().movedim(-3, -1).contiguous()
