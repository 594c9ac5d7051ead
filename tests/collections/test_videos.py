"""Which files and directories a recursive search treats as videos."""

import os
from pathlib import Path

import pytest
from footage import CLIPS, MODEL, deny_listing
from PIL import ExifTags, Image

from capmill.cli.main import main
from capmill.collections.videos import list_videos

pytestmark = pytest.mark.usefixtures("here")


def test_system_directories_are_skipped_at_any_depth():
    expected = ["share/#1 hits/a.mp4", "share/$ales/a.mp4", "share/@home/a.mp4"]
    system = ["@eaDir", "#snapshot", "#recycle", "$RECYCLE.BIN", "$Recycle.Bin", "@Recycle"]
    for path in [*expected, *(f"share/{p}{name}/x/a.mp4" for name in system for p in ("", "b/"))]:
        os.makedirs(os.path.dirname(path))
        Path(path).touch()
    assert [video.name for video in list_videos(["share"])] == expected


@pytest.mark.parametrize(
    ("stems", "variant", "is_video"),
    [
        (["0001", "0002", "0003"], None, True),
        (["img_00001", "img_00002", "img_00007"], None, True),
        (["f1030", "f1060", "f1090"], None, True),
        (["receipt-2019"], None, False),
        (["scan412", "scan413", "scan468", "scan951"], None, False),
        (["IMG_0412", "IMG_0413", "IMG_0414"], None, False),
        (["cat1", "dog2"], None, False),
        (["1", "2", "3"], "mixed sizes", False),
        (["1", "2", "3"], "camera", False),
    ],
)
def test_a_search_distinguishes_frames_from_photos(stems, variant, is_video):
    os.makedirs("archive/images")
    exif = Image.Exif()
    if variant == "camera":
        exif[ExifTags.Base.Model] = "a camera"
    for index, stem in enumerate(stems):
        width = 8 + index * (variant == "mixed sizes")
        Image.new("RGB", (width, 8)).save(f"archive/images/{stem}.jpg", exif=exif)
    names = [video.name for video in list_videos(["archive"]) if video.version]
    assert names == ["archive/images"] * is_video
    assert list_videos(["archive/images"])[0].version  # named directly


def test_an_unlistable_directory_is_an_error_row_until_it_is_readable(monkeypatch, capsys):
    for directory in ("videos/locked", "videos/open"):
        os.makedirs(directory)
        os.symlink(CLIPS[0], f"{directory}/a.mp4")
    command = ["caption", str(MODEL), "videos", "--out", "c.jsonl"]
    with monkeypatch.context() as patched:
        deny_listing(patched, "locked")
        assert main(command) == 1
        assert (
            list_videos(["videos/locked"])[0].error_message
            == "cannot be opened (Permission denied)"
        )
    error = capsys.readouterr().err
    assert "videos/locked cannot be opened (Permission denied)" in error and "1 captioned" in error
    assert main(command) == 0
    rows = Path("c.jsonl").read_text()
    assert rows.count("\n") == 2 and "error" not in rows
