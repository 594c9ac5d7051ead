"""Assignment of videos to shards. A video's shard depends only on its name and the shard count."""

import math
import os
import zlib

MAX_SHARDS = 128


def choose_shard_count(video_count: int, load: float) -> int:
    """The smallest power of two that is at least `load`, capped by `video_count` and MAX_SHARDS."""
    exponent = min(math.ceil(math.log2(max(load, 1))), int(math.log2(max(video_count, 1))))
    return min(2**exponent, MAX_SHARDS)


def get_shard_index(name: str, shard_count: int) -> int:
    return zlib.crc32(os.fsencode(name)) % shard_count
