"""A scratch project for the scripts beside this one."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

TARGET = "results/demo_rsfd.json"
SNAKEMAKE = [sys.executable, "-m", "snakemake"]


def make_project(directory: Path, config: dict[str, Any]) -> Path:
    subprocess.run([sys.executable, "-m", "capmill", "init", directory], check=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory


def read_outcome(directory: Path) -> tuple[Any, ...]:
    """The scores, the captions and the checksums of the model's files."""
    result = json.loads((directory / TARGET).read_text())
    run = result["runs"][0]
    model = json.loads((directory / run["model"] / "model.json").read_text())
    return result["metrics"], (directory / run["captions"]).read_text(), model["files"]
