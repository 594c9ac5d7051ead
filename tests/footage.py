"""The released tiny model, which names colours, and videos for it."""

import os
from pathlib import Path

from ffmpeg import ffmpeg

STORED = Path(__file__).parent / "released/format1"
MODEL = STORED / "results/tiny/rsfd/seed0/model"
OTHER_MODEL = STORED / "results/tiny/vmsg/seed0/model"
CLIPS = sorted(STORED.glob("clips/*.mp4"))


def join(path, clips):
    inputs = [part for clip in clips for part in ("-i", clip)]
    ffmpeg(*inputs, "-filter_complex", f"concat=n={len(clips)}", "-preset", "ultrafast", path)
    return str(path)


def deny_listing(monkeypatch, name):
    """Simulates mode 000 on the directories called `name`, because root ignores modes."""
    scandir = os.scandir

    def guarded_scandir(path):
        if os.path.basename(str(path)) == name:
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded_scandir)
