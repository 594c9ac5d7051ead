"""Keeping trained models that a run replaces.

Snakemake deletes a job's output before the job starts. So each model directory at risk is first
copied into `replaced/` beside it, and the copy is removed afterwards if the model is still there.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from capmill.models.card import CARD_FILE, ModelCard, TrainingRecord, read_card
from capmill.runtime.errors import CapmillError
from capmill.storage.files import (
    compute_content_digest,
    compute_digest,
    copy_file,
    remove_path,
    write_atomically,
)

_BACKUP_DIR = "replaced"
_MODEL, _TRAINED = "model", "trained"


def back_up_models(directories: Iterable[Path]) -> None:
    """A backup is named by its content. Weights are hard-linked where the file system allows it."""
    for directory in directories:
        files = {name: compute_content_digest(directory / name) for name in _list_files(directory)}
        backup = directory.with_name(_BACKUP_DIR) / f"{directory.name}-{compute_digest(files)[:12]}"
        if files and not backup.exists():
            with write_atomically(backup) as partial:
                shutil.copytree(directory, partial, symlinks=True, copy_function=copy_file)


def prune_backups(directories: Iterable[Path]) -> list[Path]:
    """Remove the redundant backups, and return the others."""
    kept: list[Path] = []
    for run_directory in sorted({directory.parent for directory in directories}):
        # A backup of `trained` is redundant beside any model that was assembled from it.
        records = [_read_training_record(run_directory / _MODEL)]
        for name in (_MODEL, _TRAINED):
            records.append(_read_training_record(run_directory / name))
            for backup in _list_backups(run_directory, name):
                card = _read_unedited_card(backup)
                if card and (card.training is None or card.training in records):
                    remove_path(backup)
                else:
                    kept.append(backup)
                    records.append(_read_training_record(backup))
        parent = run_directory / _BACKUP_DIR
        if parent.is_dir() and not any(parent.iterdir()):
            parent.rmdir()
    return kept


def find_trained_models(run_directory: Path, keys: list[str]) -> Iterator[Path]:
    """Yield the run's models and backups that have one of the training `keys`, newest first."""
    for name in (_MODEL, _TRAINED):
        for directory in (run_directory / name, *_list_backups(run_directory, name)):
            if (record := _read_training_record(directory, verify=False)) and record.key in keys:
                yield directory


def _list_backups(run_directory: Path, name: str) -> list[Path]:
    backups = (run_directory / _BACKUP_DIR).glob(f"{name}-{'[0-9a-f]' * 12}")
    return sorted(backups, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _list_files(directory: Path) -> set[str]:
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    names = {path.relative_to(directory).as_posix() for path in paths if path.is_file()}
    return names - {".snakemake_timestamp"}


def _read_training_record(directory: Path, verify: bool = True) -> TrainingRecord | None:
    with suppress(CapmillError):
        return read_card(directory, verify).training
    return None


def _read_unedited_card(directory: Path) -> ModelCard | None:
    """Return None if a file was edited, removed or added."""
    with suppress(CapmillError):
        card = read_card(directory)
        return card if _list_files(directory) == {CARD_FILE, *card.files} else None
    return None
