"""`python -m benchmarks.retrieval DATA DIRECTORY` measures search on msvd-part.

It builds a collection of each of the validation and test splits in DIRECTORY, with the pretrained
model. Each clip's first reference is a query, which should rank that clip first.
"""

import csv
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import yaml

from benchmarks.shot_clips import list_split_videos
from capmill.cli.main import main as run_command
from capmill.collections import search
from capmill.inference.collection_search import load_query_embedder

SPLITS = "val", "test"


def build_collections(data: Path, directory: Path) -> None:
    if not directory.exists():
        run_command(["init", str(directory)])
        for split in SPLITS:
            (directory / split).mkdir()
            for index, path in enumerate(list_split_videos(data, split)):
                (directory / split / f"{index:03}.mp4").symlink_to(path.resolve())
        collections = {split: {"videos": split, "index": True} for split in SPLITS}
        (directory / "config.yaml").write_text(yaml.safe_dump({"collections": collections}))
    os.chdir(directory)
    targets = [f"results/{split}_captions.csv" for split in SPLITS]
    subprocess.run([sys.executable, "-m", "snakemake", "--cores", "all", *targets], check=True)


def read_references(data: Path, split: str) -> list[list[str]]:
    references: dict[str, list[str]] = {path.stem: [] for path in list_split_videos(data, split)}
    with (data / "captions.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            references.get(row["video"], []).append(row["caption"])
    return list(references.values())


def main(data: Path, directory: Path) -> None:
    build_collections(data, directory)
    embed_query = cache(load_query_embedder())
    queries = [captions[0] for captions in read_references(data, "test")]
    both, captions = (
        search.ClipSearcher("test", lambda: embed_query),
        search.ClipSearcher("test", None),
    )
    rankers = {
        "captions": lambda query: captions.rank_clips(query)[0],
        "frames": lambda query: np.argsort(-(both._vectors @ embed_query(query))),
        "both": lambda query: both.rank_clips(query)[0],
    }
    for name, rank in rankers.items():
        hits = [rank(query)[:1].tolist() == [index] for index, query in enumerate(queries)]
        print(f"{name:9} recall at 1: {np.mean(hits):.0%} of {len(hits)}")


if __name__ == "__main__":
    main(Path(sys.argv[1], "msvd-part").resolve(), Path(sys.argv[2]))
