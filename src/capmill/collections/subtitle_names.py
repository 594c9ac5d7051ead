"""Choosing a distinct, valid subtitle path for each video of a collection."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from capmill.datasets.matching import strip_extension
from capmill.storage.files import compute_digest

SUBTITLE_EXTENSIONS = (".vtt", ".srt")
_MAX_STEM_BYTES = 255 - len(".vtt")


def assign_subtitle_stems(names: Sequence[str]) -> dict[str, str]:
    """Map each video name to its subtitles' path without the extension.

    That is `a` for a.mp4, or `a.mp4` if another video could claim `a`. A stem that is too long, or
    is still not distinct on a case-insensitive file system, ends in a digest of the video name.
    """
    claims = Counter(form.casefold() for name in names for form in {name, strip_extension(name)})
    directories = {str(parent).casefold() for name in names for parent in PurePath(name).parents}
    stems, taken = {}, set()
    for name in names:
        stem = strip_extension(name) if claims[strip_extension(name).casefold()] == 1 else name
        parent, base = os.path.split(stem)
        is_directory = any(
            stem.casefold() + extension in directories for extension in SUBTITLE_EXTENSIONS
        )
        is_taken = is_directory or stem.casefold() in taken
        if is_taken or len(os.fsencode(base)) > _MAX_STEM_BYTES:
            suffix = f"-{compute_digest(name)[:16]}"
            prefix = os.fsencode(base)[: _MAX_STEM_BYTES - len(suffix)].decode(errors="ignore")
            stem = os.path.join(parent, prefix + suffix)
        taken.add(stem.casefold())
        stems[name] = stem
    return stems
