"""videos.txt and prompts.txt, matched by line number, as trainers of video generators use them."""

from pathlib import Path
from typing import NamedTuple

from capmill.datasets.layouts.base import Listing, read_text_lines
from capmill.datasets.layouts.columns import Header
from capmill.datasets.layouts.rows import read_rows
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations, Columns

_VIDEO_LISTS = ("videos.txt", "video.txt")
_PROMPT_LISTS = ("prompts.txt", "prompt.txt")


class ParallelLists(NamedTuple):
    videos: Path
    prompts: Path


def find_parallel_lists(path: Path) -> ParallelLists | None:
    """The pair of lists that `path` belongs to, if its directory holds one of each."""
    if path.name.lower() not in (*_VIDEO_LISTS, *_PROMPT_LISTS):
        return None
    siblings = list(path.parent.iterdir())
    videos, prompts = (
        [sibling for sibling in siblings if sibling.name.lower() in names]
        for names in (_VIDEO_LISTS, _PROMPT_LISTS)
    )
    return ParallelLists(videos[0], prompts[0]) if len(videos) == len(prompts) == 1 else None


def read_parallel_lists(lists: ParallelLists, settings: Annotations) -> Listing:
    videos, prompts = map(_read_lines, lists)
    if len(videos) != len(prompts):
        raise CapmillError(
            f"{lists.videos} has {len(videos):,} lines and {lists.prompts} has {len(prompts):,}. "
            "Put each caption on the same line number as its video."
        )
    header = Header([f"the same line of {lists.videos.name}", "each line"], [0], [1], {})
    settings = settings.model_copy(update={"columns": Columns(caption=("each line",))})
    rows = enumerate(zip(videos, prompts, strict=True), 1)
    return read_rows(header, rows, settings, str(lists.prompts))


def _read_lines(path: Path) -> list[str]:
    """Only trailing empty lines are dropped, because the others count in the line numbers."""
    lines = read_text_lines(path)
    while lines and not lines[-1]:
        lines.pop()
    return lines
