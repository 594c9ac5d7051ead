"""`python -m benchmarks.breadth DIRECTORY [WORD...]` times each interface, on small and large inputs.

Every row is a fresh process, as a user starts it. DIRECTORY keeps the inputs from run to run. With
words, only the rows whose names hold one of them run. The *tiny* model costs next to nothing, so
its rows show what capmill adds around a model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.data import get_input_paths, with_predictions
from benchmarks.footage import join_videos, make_copies, repeat_video
from benchmarks.speech import write_recording
from capmill.datasets.matching import list_video_files
from capmill.runtime.errors import CapmillError
from capmill.runtime.program import run_program
from capmill.storage.files import write_json

TINY = str(Path(__file__).parents[1] / "tests/released/format2/results/tiny/vmsg/seed0/model")
CAPMILL, SNAKEMAKE = [sys.executable, "-m", "capmill"], [sys.executable, "-m", "snakemake"]
_SIZES = {"240p": (320, 240), "4K": (3840, 2160)}


def _caption(*arguments: str) -> list[str]:
    return [*CAPMILL, "caption", *arguments]


def _build_api_command(videos: str, model: str | None = None, detailed: bool = False) -> list[str]:
    captioner = f"Captioner.load({model!r}, detailed={detailed})"
    code = f"from capmill import Captioner; {captioner}.caption({videos!r})"
    return [sys.executable, "-c", code]


def _build_collection_command(name: str, target: str = "captions.csv") -> list[str]:
    return [*SNAKEMAKE, "--cores", "all", "--", f"results/{name}_{target}"]


def _score(name: str, *arguments: str) -> list[str]:
    return [*CAPMILL, "score", f"{name}.json", f"{name}-references.json", *arguments]


ROWS = {
    "caption, pretrained, one 240p clip": _caption("240p/00000.mp4"),
    "Captioner, pretrained, one 240p clip": _build_api_command("240p/00000.mp4"),
    "caption, pretrained, one 4K clip": _caption("4K/00000.mp4"),
    "caption, pretrained, twelve 240p clips": _caption("240p"),
    "Captioner, pretrained, twelve 240p clips": _build_api_command("240p"),
    "collection, pretrained, twelve 240p clips": _build_collection_command("twelve"),
    "caption, pretrained, twelve 4K clips": _caption("4K"),
    "caption, tiny, one 240p clip": _caption(TINY, "240p/00000.mp4"),
    "caption, tiny, twelve 4K clips": _caption(TINY, "4K"),
    "caption, tiny, 2,000 clips": _caption(TINY, "many", "--out", "results/many.csv"),
    "Captioner, tiny, 2,000 clips": _build_api_command("many", TINY),
    "collection, tiny, 2,000 clips": _build_collection_command("many"),
    "caption by shots, tiny, a 240p recording": _caption(TINY, "long.mp4", "--shots"),
    "caption by shots, tiny, one 4K clip": _caption(TINY, "4K/00000.mp4", "--shots"),
    "caption every second, tiny, a 240p recording": _caption(TINY, "long.mp4", "--every", "1"),
    "caption, tiny, one minute": _caption(TINY, "minute.mp4"),
    "caption, tiny, three hours": _caption(TINY, "hours.mp4"),
    "caption every 10 s, tiny, three hours": _caption(TINY, "hours.mp4", "--every", "10"),
    "shots, one minute": [*CAPMILL, "shots", "minute.mp4"],
    "shots, three hours": [*CAPMILL, "shots", "hours.mp4"],
    "detailed, pretrained, one 240p clip": _caption("240p/00000.mp4", "--detailed"),
    "detailed, tiny, one 4K clip": _caption(TINY, "4K/00000.mp4", "--detailed"),
    "detailed, tiny, one minute": _caption(TINY, "minute.mp4", "--detailed"),
    "detailed, tiny, three hours": _caption(TINY, "hours.mp4", "--detailed"),
    "detailed, tiny, 200 clips": _caption(TINY, "some", "--detailed"),
    "detailed Captioner, tiny, 200 clips": _build_api_command("some", TINY, detailed=True),
    "detailed collection, tiny, 200 clips": _build_collection_command("detailed"),
    "transcribe, tiny, 106 s": _caption(TINY, "speech.mp4", "--transcribe"),
    "index, tiny, twelve 240p clips": _build_collection_command("indexed"),
    "export, tiny, 200 clips": _build_collection_command("some", "export"),
    "score, one clip": _score("one"),
    "score, 2,990 clips": _score("all"),
    "score against others, 2,990 clips": _score("all", "--against", "others.json"),
    "report of two files of predictions, 2,990 clips": [
        *SNAKEMAKE,
        *("--cores", "all", "--", "results/published_report.html"),
    ],
}


def prepare(directory: Path) -> None:
    """The last clips of the benchmarks' directory, which no other benchmark reaches."""
    annotations, videos = get_input_paths()
    clips = [path for _, path in list_video_files([str(videos)])][::-1]
    directory.mkdir(parents=True)  # in an existing project, `measure` would delete the results
    subprocess.run([*CAPMILL, "init", directory], check=True, capture_output=True)
    for name, size in _SIZES.items():
        join_videos(clips[:8], directory / f"{name}.mp4", size, most_frames=30)
        make_copies([str(directory / f"{name}.mp4")], directory / name, 12)
    make_copies(clips, directory / "many", 2000)
    join_videos(clips[:400], directory / "long.mp4", _SIZES["240p"], most_frames=90)
    make_copies(clips, directory / "some", 200)
    for name, seconds in {"minute": 60, "hours": 3 * 3600}.items():
        repeat_video(directory / "long.mp4", directory / f"{name}.mp4", seconds)
    write_recording(directory / "speech.mp4")
    captions, references, _ = with_predictions("test")
    for name, ids in {"one": list(captions)[:1], "all": list(captions)}.items():
        write_json(directory / f"{name}.json", {clip: captions[clip] for clip in ids})
        write_json(directory / f"{name}-references.json", {clip: references[clip] for clip in ids})
    write_json(
        directory / "others.json", dict(zip(captions, sorted(captions.values()), strict=True))
    )
    config = {
        "collections": {
            "twelve": {"videos": "240p"},
            "many": {"videos": "many", "model": TINY},
            "some": {"videos": "some", "model": TINY},
            "detailed": {"videos": "some", "model": TINY, "detailed": True},
            "indexed": {"videos": "240p", "model": TINY, "index": True},
        },
        "datasets": {"published": {"captions": str(annotations.resolve()), "report": ["a", "b"]}},
        "experiments": {"a": {"predictions": "all.json"}, "b": {"predictions": "others.json"}},
    }
    (directory / "config.yaml").write_text(json.dumps(config))


def measure(command: list[str], directory: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the largest process's megabytes."""
    for stale in ("results", "cache", ".snakemake"):
        shutil.rmtree(directory / stale, ignore_errors=True)
    with (directory / "last.log").open("wb") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise CapmillError(f"{' '.join(command)} failed. See {log.name}.")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breadth", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    if not (arguments.directory / "others.json").exists():
        with ProcessPoolExecutor(1) as pool:  # each row's peak memory starts from this process's
            pool.submit(prepare, arguments.directory).result()
    for name, command in ROWS.items():
        if not arguments.words or any(word in name for word in arguments.words):
            seconds, cpu, megabytes = measure(command, arguments.directory)
            print(f"{name:50}{seconds:7.1f} s{cpu:7.1f} s of CPU{megabytes:7,.0f} MB", flush=True)


if __name__ == "__main__":
    sys.exit(run_program(main))
