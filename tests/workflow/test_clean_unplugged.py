"""`capmill clean` while some of a dataset's videos are on an unplugged disk."""

import os
import shutil
from pathlib import Path

import yaml
from footage import STORED

from capmill.cli.main import main


def test_features_stay_while_the_annotations_name_absent_videos(here):
    shutil.copytree(STORED, here, dirs_exist_ok=True, ignore=shutil.ignore_patterns("results"))
    config = yaml.safe_load(Path("config.yaml").read_text())
    config["datasets"]["tiny"]["allow_missing"] = "train"
    Path("config.yaml").write_text(yaml.safe_dump(config))
    os.remove("clips/01.mp4")
    before = sorted(Path("cache/features").rglob("*.zip"))
    assert main(["clean", "--delete"]) == 0
    assert sorted(Path("cache/features").rglob("*.zip")) == before

    rows = Path("captions.csv").read_text().splitlines(True)
    Path("captions.csv").write_text("".join(row for row in rows if not row.startswith("01")))
    assert main(["clean", "--delete"]) == 0
    assert len(list(Path("cache/features").rglob("*.zip"))) == len(before) - 2  # one per stream
