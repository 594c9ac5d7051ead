"""A rehearsal of full MSR-VTT, which compares what each job used with what it asks a cluster for.

    python scripts/rehearse.py DIRECTORY ANNOTATIONS
    python scripts/rehearse.py DIRECTORY --capped

The first runs the shipped `msrvtt` recipes of RSFD and VMSG to their report, on MSR-VTT's real
annotations and for one epoch. The 10,000 videos are generated, and a cheap backbone of the papers'
width stands in for theirs, so the scores mean nothing. VMSG gets no category stream, which only a
real backbone can give. The second trains from a store that is larger than the memory it may take.
"""

import argparse
import os
import resource
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np
from demo_project import SNAKEMAKE, make_project

from capmill.evaluation.report.timings import read_job_timing
from capmill.plan.costs import count_local_gpus
from capmill.plan.graph import Job, Plan
from capmill.plan.resources import Resources
from capmill.settings.config import load_config
from capmill.settings.machine import count_usable_cores

CAP = 3_000_000_000  # bytes
BACKBONES = """
import numpy as np

from capmill.features.backbone import Backbone
from capmill.video.views import View


class Image(Backbone):
    view = View(resize=(4, 4), crop=None)
    mixing = np.random.default_rng(0).standard_normal((48, 2048), np.float32)

    def __call__(self, view, classify):
        return {"features": (view.reshape(len(view), -1) / np.float32(255)) @ self.mixing}


class Motion(Image):
    mixing = np.random.default_rng(1).standard_normal((48, 2048), np.float32)


class Wide(Image):
    mixing = np.random.default_rng(2).standard_normal((48, 20_000), np.float32)
"""


def draw_video(path: Path, frames: int) -> None:
    rng = np.random.default_rng(int(path.stem.removeprefix("video")))
    cells = rng.integers(0, 200, (4, 4, 3)) + rng.integers(0, 56, (frames, 4, 4, 3))
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 3, width=32, height=32)
        stream.codec_context.thread_count = 1
        for image in cells.astype(np.uint8).repeat(8, 1).repeat(8, 2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


def prepare_project(directory: Path, config: dict[str, object], videos: int, frames: int) -> None:
    os.chdir(make_project(directory, config))
    Path("cheap.py").write_text(BACKBONES)
    Path("videos").mkdir()
    paths = [Path(f"videos/video{number}.mp4") for number in range(videos)]
    with ProcessPoolExecutor(count_usable_cores()) as pool:
        list(pool.map(partial(draw_video, frames=frames), paths, chunksize=50))


def extract_features(*targets: str) -> None:
    """Many shards at once, as on a cluster. The cheap backbone has no use for a GPU."""
    cores = count_usable_cores()
    sharing = ["--cores", str(cores), "--resources", f"share={1000 * cores}", "--set-threads"]
    command = [*SNAKEMAKE, *targets, *sharing, "frames=1", "features=1"]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def rehearse(directory: Path, annotations: Path) -> bool:
    once = {"training": {"epochs": 1}}
    recipes = {"rsfd": once, "vmsg": once | {"streams": ["image", "motion", "audio"]}}
    dataset = {"videos": "videos", "captions": str(annotations), "features": "cheap"}
    streams = {"image": "cheap:Image", "motion": "cheap:Motion"}
    config: dict[str, object] = {
        "feature_sets": {"cheap": {"points": 30, "streams": streams}},
        "datasets": {"msrvtt": dataset | {"recipes": recipes}},
        "report": ["rsfd", "vmsg"],
        "machine": {"device": "auto" if count_local_gpus() else "cpu"},  # which the requests follow
    }
    prepare_project(directory, config, videos=10_000, frames=30)
    extract_features("results/msrvtt/rsfd/features.json", "results/msrvtt/vmsg/features.json")
    subprocess.run([*SNAKEMAKE, "--cores", "8", "results/msrvtt_report.html"], check=True)
    plan = Plan(load_config({}))
    plan.require("report", dataset="msrvtt")
    return compare_resources(
        list(plan.jobs.values()), Resources(plan.config.machine, 8, is_local=False)
    )


def compare_resources(jobs: list[Job], requested: Resources) -> bool:
    """Prints the slowest and the largest of each kind of job, and says whether all of them fit."""
    kinds, fits = defaultdict(list), True
    for job in jobs:
        kinds[f"{job.stage.name} {job.wildcards.get('experiment', '')}"].append(job)
    print(f"{'':18}{'jobs':>5}{'seconds':>9}{'asked':>7}{'MB':>7}{'asked':>7}")
    for kind, kind_jobs in kinds.items():
        used = [
            read_job_timing(Path(job.stage.get_log_pattern("tsv").format(**job.wildcards)))
            for job in kind_jobs
        ]
        seconds, megabytes = max(t.seconds for t in used), max(t.megabytes or 0 for t in used)
        max_seconds = 60 * min(requested.compute_minutes(job.cost, 1) for job in kind_jobs)
        max_megabytes = min(requested.compute_memory_mb(job.cost, 1) for job in kind_jobs)
        is_over = seconds > max_seconds or megabytes > max_megabytes
        fits &= not is_over
        print(
            f"{kind:18}{len(kind_jobs):5}{seconds:9.0f}{max_seconds:7}{megabytes:7.0f}"
            f"{max_megabytes:7}{'  OVER' * is_over}"
        )
    return fits


def train_capped(directory: Path) -> bool:
    """The cap is on each process's private memory, which leaves out files that it maps."""
    recipe = {"streams": ["image"], "training": {"epochs": 1}}
    dataset = {"videos": "videos", "captions": "captions.csv", "features": "wide"}
    config: dict[str, object] = {
        "feature_sets": {"wide": {"points": 128, "streams": {"image": "cheap:Wide"}}},
        "datasets": {"large": dataset | {"recipes": {"rsfd": recipe}}},
        "machine": {"device": "cpu"},
    }
    prepare_project(directory, config, videos=1000, frames=128)
    rows = "".join(f"video{n},squares of kind {n % 7} flicker\n" for n in range(1000))
    Path("captions.csv").write_text(f"video,caption\n{rows}")
    extract_features("results/large/rsfd/features.json")
    stored = sum(path.stat().st_size for path in Path("cache/features").rglob("*.zip"))
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    subprocess.run([*SNAKEMAKE, "--cores", "8", "results/large/rsfd/seed0/trained"], check=True)
    print(f"Trained from a store of {stored / 1e9:.1f} GB, under a cap of {CAP / 1e9:.1f} GB.")
    return stored > CAP


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, help="a new directory, with room for 5 GB")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("annotations", nargs="?", type=Path, help="MSR-VTT's captions")
    which.add_argument("--capped", action="store_true")
    given = parser.parse_args()
    if given.capped:
        sys.exit(not train_capped(given.directory))
    sys.exit(not rehearse(given.directory, given.annotations.resolve()))
