"""The layouts of an export."""

import io
import json
import tarfile
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from pathlib import Path

from capmill.collections.export.clips import ExportClip
from capmill.collections.writers import encode_text
from capmill.storage.files import link_or_copy

_TAR_BYTES, _TAR_CLIP_COUNT = 1 << 30, 1000  # the limits of one shard


def write_videofolder(directory: Path, clips: Sequence[ExportClip]) -> list[str]:
    """Return the name of the file that holds each clip."""
    with (directory / "metadata.jsonl").open("w", encoding="ascii") as metadata:
        for clip in clips:
            link_or_copy(clip.encoded, directory / f"{clip.key}.mp4")
            (directory / f"{clip.key}.txt").write_bytes(encode_text(clip.metadata["caption"]))
            metadata.write(json.dumps({"file_name": f"{clip.key}.mp4"} | clip.metadata) + "\n")
    return [f"{clip.key}.mp4" for clip in clips]


def write_webdataset(directory: Path, clips: Sequence[ExportClip]) -> list[str]:
    loads = (max(clip.encoded.stat().st_size, _TAR_BYTES // _TAR_CLIP_COUNT) for clip in clips)
    names = [f"{load // _TAR_BYTES:06}.tar" for load in accumulate(loads, initial=0)][:-1]
    for name, group in groupby(zip(names, clips, strict=True), lambda pair: pair[0]):
        with tarfile.open(directory / name, "w") as archive:
            for _, clip in group:
                members = {
                    "json": json.dumps(clip.metadata).encode(),
                    "mp4": clip.encoded.read_bytes(),
                    "txt": encode_text(clip.metadata["caption"]),
                }
                for extension, content in members.items():
                    member = tarfile.TarInfo(f"{clip.key}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return names


FORMATS: dict[str, Callable[[Path, Sequence[ExportClip]], list[str]]] = {
    "videofolder": write_videofolder,
    "webdataset": write_webdataset,
}


def get_table_path(directory: Path) -> Path:
    """Beside the directory, where no loader takes it for a second list of captions."""
    return directory.with_name(f"{directory.name}.parquet")


def write_export(directory: Path, clips: Sequence[ExportClip], format_name: str) -> None:
    import pyarrow
    import pyarrow.parquet

    directory.mkdir()
    names = FORMATS[format_name](directory, clips)
    rows = [
        {"file_name": name, "key": clip.key} | clip.metadata
        for name, clip in zip(names, clips, strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), get_table_path(directory))
