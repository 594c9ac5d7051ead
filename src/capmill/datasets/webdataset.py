"""WebDataset shards, which are unpacked once into videos with a .txt file beside each."""

import os
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import log
from capmill.storage.files import compute_digest, compute_stat_digest, remove_path, write_atomically
from capmill.video.container import VIDEO_EXTENSIONS


def list_tar_files(paths: Sequence[str]) -> list[Path]:
    """The files that `paths` name or directly hold, if all of those are .tar files."""
    expanded = [Path(path).expanduser() for path in paths]
    files = [file for path in expanded for file in (sorted(path.glob("[!.]*")) or [path])]
    return files if all(file.suffix == ".tar" and file.is_file() for file in files) else []


def unpack_tar_files(paths: Sequence[str], cache: Path) -> Path:
    """Return the directory of their samples. An earlier version of the same `paths` is deleted."""
    files = list_tar_files(paths)
    directory = (
        cache / compute_digest(list(map(os.path.abspath, paths))) / compute_stat_digest(files)
    )
    if not directory.exists():
        remove_path(directory.parent)
        log.info(f"Unpacking {len(files):,} WebDataset shards into {directory}.")
        with write_atomically(directory) as partial:
            partial.mkdir()
            for file in files:
                _unpack_samples(file, partial)
    return directory


def _unpack_samples(path: Path, directory: Path) -> None:
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                # A flat name cannot lead outside `directory`.
                name = member.name.removeprefix("./").replace("/", "-")
                suffix = os.path.splitext(name)[1].lower()
                if (
                    member.isfile()
                    and suffix in {".txt", *VIDEO_EXTENSIONS}
                    and (content := archive.extractfile(member))
                ):
                    with (directory / name).open("xb") as file:
                        shutil.copyfileobj(content, file)
    except FileExistsError:
        raise CapmillError(f"{path} holds {name}, as an earlier sample does.") from None
    except tarfile.TarError as error:
        raise CapmillError(f"{path} is not a whole, uncompressed tar file ({error}).") from None
