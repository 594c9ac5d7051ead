"""Fetching MSR-VTT and MSVD from their public copies on the Hugging Face hub."""

import functools
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from capmill.datasets.matching import strip_extension
from capmill.runtime.errors import CapmillError
from capmill.runtime.progress import Progress, format_size, log
from capmill.storage.files import write_atomically


@dataclass(frozen=True)
class DatasetMirror:
    repository: str
    revision: str
    videos: str
    captions: str
    caveat: str = ""


MIRRORS = {
    "msrvtt": DatasetMirror(
        "friedrichor/MSR-VTT",
        "c1af215a96934854f42683c19c51391aaee6f962",
        "MSRVTT_Videos.zip",
        "raw_data/MSRVTT_data.json",
        "This copy of MSR-VTT is reported to be 298x224 at 3 frames a second, and may have no "
        "sound. Motion backbones see repeated frames on it, so use the original videos to compare "
        "with a paper's scores.",
    ),
    "msvd": DatasetMirror(
        "friedrichor/MSVD",
        "9aa95a3039c106ee9e0969d82d7ce5a9efab1196",
        "MSVD_Videos.zip",
        "raw_data/AllVideoDescriptions.txt",
    ),
}


def download_dataset(name: str, root: Path) -> None:
    """Writes `root`/videos and `root`/captions, without overwriting existing files."""
    mirror = MIRRORS[name]
    if mirror.caveat:
        log.warning(f"Warning: {mirror.caveat}")
    captions = root / "captions" / PurePosixPath(mirror.captions).name
    fetched = {file: _fetch_file(mirror, file, root) for file in (mirror.captions, mirror.videos)}
    if not any(captions.parent.glob("[!.]*")):
        with write_atomically(captions) as partial:
            shutil.copyfile(fetched[mirror.captions], partial)
    unpack_videos(fetched[mirror.videos], root / "videos")
    log.info(f"Once you no longer need the archive, delete {root / 'download'}.")


def _fetch_file(mirror: DatasetMirror, file: str, root: Path) -> Path:
    from capmill.storage.hub import hf_hub_download

    try:
        fetch = functools.partial(hf_hub_download, repo_type="dataset", local_dir=root / "download")
        return Path(fetch(mirror.repository, file, revision=mirror.revision))
    except Exception as error:  # the hub client, HTTP and the file system raise unrelated types
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CapmillError(
            f"{file} could not be fetched from the Hugging Face dataset {mirror.repository} "
            f"({reason}). Running this again keeps the files that are complete, and fetches this "
            "one from its start. Or put any copy's videos under "
            f"{root / 'videos'} and its annotation files in {root / 'captions'}."
        ) from error


def unpack_videos(archive: Path, directory: Path) -> None:
    """Only each member's base name is used, so no file is written outside `directory`."""
    try:
        with zipfile.ZipFile(archive) as zip_file:
            existing, pending = {path.name for path in directory.rglob("*")}, {}
            for member in zip_file.infolist():
                name = PurePosixPath(member.filename.replace("\\", "/")).name
                if strip_extension(name) != name and name[0] != "." and name not in existing:
                    pending[name] = member
            size = sum(member.file_size for member in pending.values())
            if size > shutil.disk_usage(archive).free:
                raise CapmillError(f"Unpacking {archive} needs {format_size(size)} of free disk.")
            progress = Progress("unpacking", "videos", len(pending))
            for name, member in pending.items():
                with write_atomically(directory / name) as partial, partial.open("wb") as target:
                    shutil.copyfileobj(zip_file.open(member), target)
                progress.advance()
    except zipfile.BadZipFile as error:
        raise CapmillError(f"{archive} is damaged ({error}). Delete it and retry.") from None
