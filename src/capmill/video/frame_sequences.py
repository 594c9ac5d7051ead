"""Distinguishing a video's extracted frames from a directory of numbered photos."""

import os
import re
from collections import Counter
from itertools import pairwise

from PIL import ExifTags, Image

from capmill.video.container import VideoDecodeError, list_frame_files

_CAMERA_FILE_NAME = re.compile(r"(IMG_|_?DSC[_FN]?|PXL_)\d")


def is_frame_sequence(directory: str) -> bool:
    """Whether the images form one regularly numbered series, of one size and not from a camera."""
    try:
        paths = list_frame_files(directory)
    except VideoDecodeError:  # more than one series of names
        return False
    names = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    if len(paths) < 2 or _CAMERA_FILE_NAME.match(names[0]) or not _is_regularly_numbered(names):
        return False
    sizes = set()
    for path in {paths[0], paths[len(paths) // 2], paths[-1]}:
        try:
            with Image.open(path) as image:
                sizes.add(image.size)
                if ExifTags.Base.Model in image.getexif():
                    return False
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            continue  # decoding reports a damaged frame
    return len(sizes) <= 1


def _is_regularly_numbered(names: list[str]) -> bool:
    """Whether the numbers start at 0 or 1, or one step separates most consecutive numbers."""
    numbers = [int("".join(re.findall(r"\d+", name)[-1:]) or 0) for name in names]
    steps = Counter(later - earlier for earlier, later in pairwise(numbers))
    return numbers[0] <= 1 or max(steps.values()) > max(1, steps.total() / 2)
