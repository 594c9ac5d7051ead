"""Downloading a weights file from a URL into PyTorch's cache."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
from urllib.request import urlopen

from capmill.runtime.progress import log
from capmill.storage.files import compute_content_digest, write_atomically

_TIMEOUT_SECONDS = 60  # without receiving a byte


def fetch_checkpoint(url: str, sha256: str | None, is_loadable: Callable[[Path], bool]) -> Path:
    """Return the cached file, verified by its hash or, if none is known, by `is_loadable`."""
    from torch import hub

    target = Path(hub.get_dir(), "checkpoints", PurePosixPath(urlparse(url).path).name)
    # torchvision's file names end in a prefix of their hash.
    match = re.search(r"-([0-9a-f]{8,32})\.\w+$", target.name)
    expected = match[1] if match else sha256

    def is_complete(path: Path) -> bool:
        return compute_content_digest(path).startswith(expected) if expected else is_loadable(path)

    if not (target.exists() and is_complete(target)):
        log.info(f"Downloading {url} into {target.parent}. This happens once.")
        with write_atomically(target) as partial:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
            if not is_complete(partial):
                raise ValueError("the download is truncated, or is a different file")
    return target
