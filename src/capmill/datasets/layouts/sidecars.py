"""Files that caption the video of the same name: plain text, WebVTT and SRT."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from capmill.datasets.corpus import ColumnMapping
from capmill.datasets.layouts.base import (
    Listing,
    matches_language,
    read_text_lines,
    reject_mixed_languages,
)
from capmill.datasets.layouts.cells import InvalidCaptionError, extract_texts
from capmill.datasets.layouts.subtitles import read_cues
from capmill.datasets.matching import strip_extension
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

SUBTITLES = (".srt", ".vtt")


def read_sidecars(
    files: Mapping[Path, tuple[str, str]], settings: Annotations, location: str
) -> Listing:
    """`files` maps each path to its video id and its language tag, as in talk.en.vtt."""
    selected = _select_by_language(files, settings, location)
    extensions = sorted({path.suffix.lower() for path in files})
    columns = {"video": ["each file's name"]}
    columns["caption"] = ["each line" if e == ".txt" else f"each {e} cue" for e in extensions]
    description = f"{location} ({len(files):,} {' and '.join(extensions)} files)"
    listing = Listing(ColumnMapping(description, columns))
    for path, video in selected.items():
        annotation = listing.add(video)
        if path.suffix.lower() not in SUBTITLES:
            captions = _read_captions(path, settings.caption_separator)
            annotation.captions += listing.drop_nulls(captions, str(path))
            continue
        for span, text in read_cues(path):
            segment = annotation.get_segment(span if settings.segments else None)
            # The same subtitles are often kept in both formats.
            segment.captions += [text] if text not in segment.captions[-1:] else []
    return listing


def _select_by_language(
    files: Mapping[Path, tuple[str, str]], settings: Annotations, location: str
) -> dict[Path, str]:
    """The video of each file to read. A tagged file replaces an untagged one of its kind."""

    def get_key(path: Path) -> tuple[str, bool]:
        return strip_extension(files[path][0]), path.suffix.lower() in SUBTITLES

    if not settings.language:
        reject_mixed_languages((language for _, language in files.values()), location)
    matching = [path for path in files if matches_language(files[path][1], settings.language)]
    tagged = {get_key(path): path for path in matching if files[path][1]}
    selected = {}
    for path in matching:
        video, language = files[path]
        if language or get_key(path) not in tagged:
            selected[path] = video
        elif not settings.language:
            other = tagged[get_key(path)]
            raise CapmillError(
                f"{path} and {other} may be in different languages. Set `language: "
                f"{files[other][1]}` in the dataset's config to read the second, or remove one."
            )
    return selected


def _read_captions(path: Path, separator: str | None) -> list[str]:
    lines = [line for line in read_text_lines(path) if line]
    # In a hard-wrapped paragraph, a line ends in the middle of a sentence.
    has_continuation = any(a[-1] not in ".!?" and b[0].islower() for a, b in pairwise(lines))
    is_wrapped = has_continuation and lines[-1][-1] in ".!?"
    is_list = separator is None and not is_wrapped and len(lines) > 1
    try:
        return extract_texts(lines if is_list else "\n".join(lines), separator)
    except InvalidCaptionError as error:
        raise CapmillError(f"{path}: {error}.") from None
