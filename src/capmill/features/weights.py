"""Locating pretrained weights, and pinning their revision or hash."""

from pathlib import Path

from capmill.features.spec import Weights
from capmill.runtime.errors import CapmillError
from capmill.settings.registry import get_backbone_entry
from capmill.storage.downloads import fetch_checkpoint
from capmill.storage.files import compute_content_digest


def pin_weights(weights: Weights) -> Weights:
    """Return `weights` with their revision or hash, fetching them if they are not cached."""
    location = locate_weights(weights)
    if location is None:
        return weights
    if weights.hub:
        return weights.model_copy(update={"revision": location.name})
    return weights.model_copy(update={"sha256": compute_content_digest(location)})


def locate_weights(weights: Weights) -> Path | None:
    """Return the local file or directory, or None for a backbone without weights."""
    name = weights.title
    if weights.path:
        if not Path(weights.path).exists():
            raise CapmillError(f"The weights for {name} are not at {weights.path}.")
        return Path(weights.path)
    try:
        if weights.hub:
            from capmill.storage.hub import fetch_snapshot  # planning need not import the client

            return fetch_snapshot(weights.hub, weights.revision)
        if weights.url:
            return fetch_checkpoint(weights.url, weights.sha256, _is_loadable)
    except CapmillError:
        raise
    except Exception as error:  # the hub, HTTP and the file system raise different error types
        remedy = (
            "copy its directory into the Hugging Face cache (HF_HOME) from a machine that has it"
            if weights.hub
            else f"download the file and set `weights: {{{name}: PATH}}` in config.yaml"
        )
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CapmillError(
            f"The weights for {name} could not be fetched from {weights.hub or weights.url} "
            f"({reason}). Check the name and the network, or {remedy}."
        ) from error
    if manual := get_backbone_entry(name).manual:
        raise CapmillError(
            f"The weights for {name} are a manual download: {manual}. "
            f"Name the file in config.yaml:\n  weights:\n    {name}: path/to/file"
        )
    return None


def _is_loadable(path: Path) -> bool:
    from capmill.features.checkpoints import read_checkpoint

    try:
        return bool(read_checkpoint(path))
    except CapmillError:
        return False
