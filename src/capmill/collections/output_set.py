"""Replacing a collection's output files without losing a user's edits.

A manifest records the digest of each file as capmill generated it. A file with any other content
was edited or added by the user, or predates the manifest, and is never deleted.
"""

import shutil
from codecs import BOM_UTF8
from contextlib import suppress
from datetime import datetime
from hashlib import file_digest
from pathlib import Path

from capmill.runtime.errors import format_truncated_list
from capmill.runtime.progress import log
from capmill.storage.files import compute_sampled_digest, read_record, write_record

_BACKUP_DIRECTORY = "edited"


def publish_outputs(staging: Path, results: Path, collection: str, manifest_name: str) -> None:
    """Move each file in `staging` to the same relative path in `results`."""
    directory = results / collection
    manifest = directory / manifest_name
    recorded = read_record(manifest)["digests"] if manifest.exists() else {}
    staged = sorted(path for path in staging.rglob("*") if path.is_file())
    digests = {str(path.relative_to(staging)): _compute_digest(path) for path in staged}
    changed, edited = [], []
    for name, new_digest in digests.items():
        target = results / name
        has_content = target.exists() and target.stat().st_size > 0
        if has_content and _compute_digest(target) not in (new_digest, recorded.get(name)):
            # An edited subtitle or exported file stays in place until its own content changes.
            if target.parent != results and recorded.get(name) == new_digest:
                continue
            edited.append(name)
        changed.append(name)
    if edited:
        back_up_files(results, edited, directory / _BACKUP_DIRECTORY)
    for name in changed:
        (results / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(results / name)
    for name in recorded.keys() - digests.keys():
        if (results / name).is_file() and _compute_digest(results / name) == recorded[name]:
            _remove_output(results, name)
    write_record(manifest, {"digests": digests})


def _compute_digest(path: Path) -> str:
    """Ignore a byte-order mark, which is not an edit."""
    if path.suffix == ".mp4":  # an edit encodes it again
        return compute_sampled_digest(path)
    with path.open("rb") as file:
        file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)
        return file_digest(file, "sha256").hexdigest()[:32]


def back_up_files(results: Path, names: list[str], backups: Path) -> None:
    backup = backups / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
    backup.mkdir(parents=True)
    for name in names:
        (backup / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(results / name, backup / name)
    log.warning(
        f"Warning: files that may contain edits were copied to {backup} before being replaced: "
        f"{format_truncated_list(names)}."
    )


def _remove_output(results: Path, name: str) -> None:
    (results / name).unlink()
    with suppress(OSError):  # stops at the first directory that is not empty
        for parent in Path(name).parents[:-3]:  # those below COLLECTION/subtitles
            (results / parent).rmdir()
