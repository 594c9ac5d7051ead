"""The HTML page of a collection: static, or as the review server's client.

The static page needs no server and no network. It embeds every row. Thumbnails are stored beside
it as scripts, the only kind of data that a page opened from a file: URL may load.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from capmill.collections.rows import Caption, CaptionOptions
from capmill.storage.files import Json, write_atomically
from capmill.text.page_templates import create_environment

_MAX_CHUNK_COUNT, _MIN_CHUNK_SIZE = 256, 200
_FIELDS = "video start end caption error confidence flags duplicate_of transcript frame_rate review".split()


def to_page_row(row: Caption) -> Json:
    return {name: getattr(row, name) for name in _FIELDS}


def render_page(title: str, settings: Json, rows: Iterable[Caption] | None) -> Iterator[str]:
    """Without `rows`, the page gets them from the review server."""
    return (
        create_environment(__package__)
        .get_template("captions.html")
        .generate(
            title=title,
            settings=settings | {"fields": _FIELDS},
            is_review=rows is None,
            rows=(list(to_page_row(row).values()) for row in rows or ()),
        )
    )


def write_page(
    page: Path,
    collection: str,
    videos: str,
    rows: Sequence[Caption],
    thumbnails: Iterator[str | None],
    options: CaptionOptions,
    staged_page: Path | None = None,
) -> None:
    """Links are relative to `page`, also if the HTML is written to `staged_page` first."""
    chunk_size = max(math.ceil(len(rows) / _MAX_CHUNK_COUNT), _MIN_CHUNK_SIZE)
    thumbnail_directory = page.parent / collection / "_thumbnails"
    with write_atomically(thumbnail_directory) as directory:
        directory.mkdir()
        for index, chunk in enumerate(iter(lambda: list(islice(thumbnails, chunk_size)), [])):
            (directory / f"{index}.js").write_text(f"thumbnails({index},{json.dumps(chunk)})\n")
    settings = {
        "videos": _build_url(videos, page),
        "thumbnails": _build_url(str(thumbnail_directory), page),
        "chunkSize": chunk_size,
        "segmented": options.is_segmented,
    }
    with (
        write_atomically(staged_page or page) as partial,
        partial.open("w", encoding="utf-8") as file,
    ):
        file.writelines(render_page(collection, settings, rows))


def _build_url(directory: str, page: Path) -> str:
    """Return a relative URL for a relative `directory`, so that the project can be moved."""
    if os.path.isabs(directory):
        return Path(directory).as_uri() + "/"
    return quote(os.fsencode(os.path.relpath(directory, page.parent))) + "/"
