"""A clip's frames as one small image. This runs in the decoding workers."""

import base64
import io

from PIL import Image, ImageOps

from capmill.video.frames import read_frames
from capmill.video.plan import FramePlan


def render_strip(plan: FramePlan, max_bytes: int) -> str:
    """A data URL of the frames side by side, as large as fits in about `max_bytes`."""
    indices = sorted(set(plan.frames))
    height = max(24, min(108, int((max_bytes / 1.6) ** 0.5)))
    width = height * 4 // 3
    frames = read_frames(plan, indices, [])
    padded = (ImageOps.pad(frame, (width, height), color="#111") for frame in frames)
    images = dict(zip(indices, padded, strict=True))
    strip = Image.new("RGB", (width * len(plan.frames), height))
    for position, index in enumerate(plan.frames):
        strip.paste(images[index], (position * width, 0))
    while True:
        encoded = io.BytesIO()
        strip.save(encoded, "WEBP", quality=55, method=3)
        if encoded.tell() <= max_bytes or strip.height <= 12:
            return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
        strip = strip.resize((strip.width * 5 // 6, strip.height * 5 // 6))
