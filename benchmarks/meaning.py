"""Whether the scores of meaning prefer a clip's own caption to a wrong one, on MSR-VTT mini.

    python -m benchmarks.meaning NEW_FOLDER [CACHE]      (with CAPMILL_TEST_DATA set)

Each clip's first reference is held out, and the real workflow scores it against the others. So it
does the next clip's first reference, and the clip's own with its main noun swapped.
"""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

from capmill.cli.main import main as capmill
from capmill.datasets.annotations import read_annotations
from capmill.evaluation.metrics.meaning import MEANING
from capmill.evaluation.results import RunMeaning
from capmill.settings.dataset import Annotations

# The first 60 validation clips, each with its main noun and a wrong one. They are model-labelled,
# from the captions alone and before any was scored.
SWAPS = """
7027 universe forest, 7134 class reporter, 7138 car motorcycle, 7144 woman men, 7160 boy dog,
7170 elephant giraffe, 7174 man woman, 7211 boxer chef, 7212 couple child, 7215 guy girl,
7227 boy woman, 7235 character dog, 7236 boy woman, 7333 success cooking, 7360 woman man,
7368 game piano, 7378 soccer tennis, 7412 man woman, 7415 woman boy, 7468 movie game,
7500 movie concert, 7545 guitar piano, 7554 man woman, 7573 woman man, 7586 music cooking,
7599 kids dogs, 7610 forces cells, 7680 child dog, 7684 guru mechanic, 7724 woman man,
7767 singer politician, 7783 woman man, 7833 male female, 7916 girl boy, 7917 woman man,
7973 dish fruit, 7976 boy girl, 7979 boxer golfer, 8014 people birds, 8027 girl robot,
8048 show match, 8076 character horse, 8110 cinderella batman, 8123 lady man, 8128 character car,
8245 superheros cats, 8248 ship train, 8263 car boat, 8305 music sports, 8308 player fan,
8319 man woman, 8342 models soldiers, 8346 paintings sculptures, 8456 boy woman, 8464 debate concert,
8493 dog cat, 8496 girl boy, 8578 man woman, 8653 couple dog, 8670 man girl
"""


def write_rows(path: Path, rows: list[tuple[str, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("video", "caption"), *rows])


def main(directory: str, cache: str = "cache") -> None:
    project, mini = Path(directory), Path(os.environ["CAPMILL_TEST_DATA"], "msrvtt-mini").absolute()
    swaps = {f"video{n}": pair for n, *pair in map(str.split, SWAPS.split(","))}
    listed = read_annotations(Annotations(captions=(str(mini / "captions.json"),))).videos
    references = {clip: listed[clip].captions for clip in swaps}
    own = [references[clip][0] for clip in swaps]
    captions = {
        "own": own,
        "other": own[1:] + own[:1],
        "swapped": [
            re.sub(rf"\b{noun}\b", wrong, text, count=1)
            for text, (noun, wrong) in zip(own, swaps.values(), strict=True)
        ],
    }
    assert not set(own) & set(captions["swapped"])

    capmill(["init", directory])
    # Two people sometimes wrote the same sentence, so its copies are held out with it.
    kept = [
        (clip, text) for clip, texts in references.items() for text in texts if text != texts[0]
    ]
    write_rows(project / "references.csv", kept)
    for name, texts in captions.items():
        write_rows(project / f"{name}.csv", list(zip(swaps, texts, strict=True)))
    dataset = {"videos": str(mini / "videos"), "captions": "references.csv", "split": "test"}
    config = {
        "datasets": {"held": dataset | {"meaning": True}},
        "experiments": {name: {"predictions": f"{name}.csv"} for name in captions},
        "machine": {"cache": cache},
    }
    (project / "config.yaml").write_text(yaml.safe_dump(config))
    targets = {name: f"results/held/{name}/seed0/meaning.json" for name in captions}
    snakemake = [sys.executable, "-m", "snakemake", "--cores", "all", *targets.values()]
    subprocess.run(snakemake, cwd=project, check=True)

    scores = {
        name: MEANING.compute_scores(np.array(RunMeaning.read(project / path).statistics))
        for name, path in targets.items()
    }
    for column, metric in enumerate(MEANING.names):
        print(f"{metric}: its own reference scores {scores['own'][:, column].mean():.1f}")
        for name in ("other", "swapped"):
            wins = (scores["own"] > scores[name])[:, column].sum()
            print(f"  {name}: {scores[name][:, column].mean():.1f}, beaten on {wins} of {len(own)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
