"""Real clips without a cut of their own, from which recordings with known transitions are joined."""

import csv
from pathlib import Path

import av
from scenedetect import AdaptiveDetector, detect


def list_split_videos(directory: Path, split: str) -> list[Path]:
    with (directory / "captions.csv").open(encoding="utf-8", newline="") as file:
        names = sorted({row["video"] for row in csv.DictReader(file) if row["split"] == split})
    return [directory / "videos" / f"{name}.mp4" for name in names]


def find_first_shot_seconds(path: Path) -> float:
    """The length of the first shot, by PySceneDetect, so that capmill does not select its own test."""
    if scenes := detect(str(path), AdaptiveDetector(min_scene_len=1)):
        return scenes[0][1].seconds
    with av.open(path) as container:
        return container.duration / av.time_base
