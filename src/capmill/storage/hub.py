"""Complete snapshots of model repositories on the Hugging Face hub.

Other programs share the hub's cache and fetch only the files that they need, so the presence of a
snapshot proves nothing. A snapshot is complete when it holds every file of its *manifest*, which
is written after a download from the hub's own listing.
"""

import glob
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub import hf_hub_download as hf_hub_download  # for use with the cap below
from huggingface_hub.errors import GatedRepoError

from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import format_size, log
from capmill.storage.files import write_json

TEXT_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja"]
SHARD_INDEX = "model.safetensors.index.json"
# The hub's HTTP client raises OverflowError for a timeout of over 2**31 milliseconds.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)


def fetch_snapshot(repository: str, revision: str | None) -> Path:
    """Return the snapshot's directory. A snapshot that matches its manifest needs no network."""
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    cached = Path(config).parent if isinstance(config, str) else None
    if cached and _matches_manifest(cached):
        return cached
    try:
        return _download_snapshot(repository, revision)
    except Exception as error:  # the hub and its HTTP client have error types of their own
        # Offline, a copied cache cannot be verified. It gets no manifest, so a later run checks it.
        if cached and _has_files(cached, list_weight_files(cached)):
            return cached
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise CapmillError(
                f"{repository} is a gated repository. Accept its licence at "
                f"https://huggingface.co/{repository}, log in with `hf auth login`, and run again."
            ) from error
        raise


def list_weight_files(snapshot: Path) -> list[str]:
    """Return the shards that the index file lists, or else the single safetensors file."""
    if not (index := snapshot / SHARD_INDEX).exists():
        return ["model.safetensors"]
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _download_snapshot(repository: str, revision: str | None) -> Path:
    def download_files(patterns: list[str], dry_run: bool = False) -> Any:
        options: dict[str, Any] = {"ignore_patterns": ["*/*"], "dry_run": dry_run}
        return snapshot_download(repository, revision=revision, allow_patterns=patterns, **options)

    # A dry run raises when the hub is unreachable, where a download would return the cache.
    names = [file.filename for file in download_files(TEXT_PATTERNS, dry_run=True)]
    snapshot = Path(download_files(TEXT_PATTERNS))
    weight_names = list_weight_files(snapshot)
    patterns = [glob.escape(name) for name in weight_names]
    if not _has_files(snapshot, weight_names):
        if len(files := download_files(patterns, dry_run=True)) < len(weight_names):
            raise ValueError("it has no weights as safetensors")
        size = format_size(sum(file.file_size or 0 for file in files))
        log.info(
            f"Downloading {repository} ({size}) from huggingface.co into "
            f"{constants.HF_HUB_CACHE}. This happens once."
        )
        download_files(patterns)
    with suppress(OSError):  # the cache may be read-only
        write_json(_get_manifest_path(snapshot), names + weight_names)
    return snapshot


def _get_manifest_path(snapshot: Path) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "capmill/snapshots/manifests", f"{snapshot.name}.json")


def _matches_manifest(snapshot: Path) -> bool:
    manifest = _get_manifest_path(snapshot)
    return manifest.exists() and _has_files(snapshot, json.loads(manifest.read_bytes()))


def _has_files(snapshot: Path, names: Iterable[str]) -> bool:
    return all((snapshot / name).exists() for name in names)
