"""Digests, file versions and atomic writes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import Any

from capmill.runtime.errors import CapmillError

Json = dict[str, Any]
FORMAT = 1  # of every JSON record
PARTIAL_SUFFIX = ".capmill-partial"
_SAMPLE_BYTES = 1 << 16


def to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def compute_digest(value: Any) -> str:
    return hashlib.sha256(to_canonical_json(value).encode()).hexdigest()[:32]


def _list_member_files(directory: str | Path) -> list[Path]:
    return sorted(path for path in Path(directory).glob("[!.]*") if path.is_file())


def list_files_recursively(directory: str | Path) -> list[Path]:
    """Return sorted paths without hidden entries. Each linked directory is visited once."""
    files, visited = [], {os.path.realpath(directory)}
    for parent, subdirectories, _ in os.walk(directory, followlinks=True):
        files += _list_member_files(parent)
        names = sorted(name for name in subdirectories if not name.startswith("."))
        targets = {os.path.realpath(Path(parent, name)): name for name in names}
        subdirectories[:] = [name for target, name in targets.items() if target not in visited]
        visited.update(targets)
    return sorted(files)


def compute_content_digest(path: str | Path) -> str:
    """Hash a file, or the files directly in a directory, such as a video's extracted frames."""
    if os.path.isdir(path):
        files = _list_member_files(path)
        return compute_digest([(file.name, compute_content_digest(file)) for file in files])
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def compute_sampled_digest(path: str | Path) -> str:
    """Equal for identical files, without reading all of a large one."""
    if os.path.isdir(path):
        return compute_content_digest(path)
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        file.seek(max(0, size - _SAMPLE_BYTES) // 2)
        return f"{size} {hashlib.sha256(file.read(_SAMPLE_BYTES)).hexdigest()}"


def get_file_version(path: str | Path) -> str:
    """Return `SIZE:VALUE`, where VALUE changes with any edit but not with a move.

    A directory's version covers the files directly in it. Journals store these strings.
    """
    stat = os.stat(path)
    if not S_ISDIR(stat.st_mode):
        return f"{stat.st_size}:{stat.st_mtime_ns}"
    versions = {file.name: get_file_version(file) for file in _list_member_files(path)}
    return f"{sum(map(parse_file_size, versions.values()))}:{compute_digest(versions)}"


def parse_file_size(version: str) -> int:
    return int(version.partition(":")[0])


def compute_stat_digest(paths: Iterable[str | Path]) -> str:
    """The digest changes when a file is added, removed, edited or replaced by an older one."""
    return compute_digest([(str(path), get_file_version(path)) for path in paths])


@contextmanager
def write_atomically(target: str | Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `target` if the block succeeds.

    An existing `target` keeps its permissions, so that a private file stays private.
    """
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with suppress(OSError):  # there is no `target`, or the file system has no permissions
            if target.is_dir() == partial.is_dir():  # a directory needs its execute bits
                shutil.copymode(target, partial)
        if partial.is_dir():
            remove_path(target)
        partial.replace(target)
    finally:
        remove_path(partial)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_if_changed(path: Path, text: str) -> None:
    """An unchanged file keeps its modification time, so nothing that reads it runs again."""
    if not path.exists() or path.read_bytes() != text.encode():
        write_text(path, text)


def write_json(path: str | Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def write_record(path: str | Path, record: Json, indent: int | None = None) -> None:
    write_json(path, {"format": FORMAT, **record}, indent)


def read_record(path: str | Path) -> Json:
    try:
        record = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):
        raise CapmillError(f"{path} is damaged, or is not JSON. Delete and rebuild it.") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise CapmillError(f"{path} was not written by capmill.")
    if record.pop("format") > FORMAT:
        raise CapmillError(f"{path} was written by a newer capmill. Upgrade to open it.")
    return record


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link where the file system allows it."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)


def copy_file(source: str | Path, target: str | Path) -> None:
    """Weights are immutable, so they are linked."""
    (link_or_copy if Path(source).suffix == ".safetensors" else shutil.copyfile)(source, target)


def copy_directory(source: Path, target: Path) -> None:
    hidden = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(source, target, ignore=hidden, copy_function=copy_file, dirs_exist_ok=True)
