"""Small projects on the real workflow, with the weightless `grid` backbone."""

import csv
import json
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import yaml

from capmill.cli.main import main
from capmill.datasets import demo
from capmill.features.repair import run_with_repair
from capmill.plan.graph import Plan
from capmill.plan.shipped import PACKAGE
from capmill.settings.config import load_config
from capmill.settings.machine import MACHINE_VARIABLE

MARKUP = '<img src=x onerror="document.title=1"></script> & {{ 7 }}'
CONFIG = {
    "feature_sets": {"quick": {"streams": {"image": "grid"}}},
    "datasets": {
        "tiny": {
            "videos": "clips",
            "captions": "captions.csv",
            "features": "quick",
            "recipes": {
                "rsfd": {
                    "streams": ["image"],
                    "network": {"width": 32, "heads": 2, "feed_forward": 64, "dropout": 0.1},
                    "training": {"epochs": 25, "batch_size": 16, "learning_rate": 0.01},
                },
                "vmsg": {
                    "streams": ["image"],
                    "network": {"width": 32, "embedding": 16, "visual_width": 16, "dropout": 0.1},
                    "training": {"epochs": 24, "batch_size": 16, "learning_rate": 0.02},
                },
            },
        }
    },
    "report": ["rsfd", "vmsg"],
}


def draw(path, colour, seed, sound=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    demo.write_video(path, demo.draw_clip(colour, "square", "grows", random.Random(seed)), sound)


def write_table(path, rows, header=("video", "caption", "split")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


class Project:
    def __init__(self, directory):
        self.directory, self.environment = Path(directory), dict(os.environ)
        self.built = {}  # each output's spec digest, so that `build` skips it

    def create(self):
        main(["init", str(self.directory)])
        rows = []
        for number, colour in enumerate(list(demo.COLOURS) * 5):
            name = f"{number:03}" if number != 19 else "019 <b>é'$(x)"
            split = "train" if number < 12 else "val" if number < 16 else "test"
            draw(self.directory / "clips" / f"{name}.mp4", colour, number)
            captions = [
                f"a {colour} square grows",
                f"A {colour} square grows.",
                f"the {colour} box swells",
            ]
            rows += [(name, caption, split) for caption in captions]
        write_table(self.directory / "captions.csv", [*rows, (name, MARKUP, "test")])
        (self.directory / "config.yaml").write_text(yaml.safe_dump(CONFIG))
        return self

    def copy(self, directory):
        shutil.copytree(self.directory, directory, symlinks=True)
        copied = Project(directory)
        copied.built = dict(self.built)
        return copied

    def set(self, path, value):
        config = section = yaml.safe_load((self.directory / "config.yaml").read_text())
        *parents, key = path.split(".")
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
        (self.directory / "config.yaml").write_text(yaml.safe_dump(config))

    def edit_captions(self, change):
        with open(self.directory / "captions.csv", newline="", encoding="utf-8") as file:
            rows = list(csv.reader(file))[1:]
        write_table(self.directory / "captions.csv", change(rows))

    def own_source(self):
        """A copy of the package that this project runs on, to edit."""
        root = self.directory.parent / "source"
        shutil.copytree(PACKAGE, root / "src/capmill")
        shutil.copy(PACKAGE.parents[1] / "Snakefile", root)
        for name in ("workflow", "envs"):
            shutil.copytree(PACKAGE.parents[1] / name, root / name)
        self.environment["PYTHONPATH"] = str(root / "src")
        return root / "src/capmill"

    def python(self, *arguments, fails=False):
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.directory,
            env=self.environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=900,
        )
        assert (process.returncode != 0) == fails, process.stdout[-3000:]
        return process.stdout

    def run(self, *arguments, fails=False):
        return self.python("-m", "snakemake", "--cores", "1", *arguments, fails=fails)

    def plan(self, stage, **wildcards):
        """The jobs that lead to one stage's output, each after those that it needs."""
        with chdir(self.directory):
            plan, ordered = Plan(load_config({})), {}

            def visit(job):
                gates = [path for paths in job.spec.list_paths("gate").values() for path in paths]
                for dependency in [*job.dependencies, *map(plan.jobs.get, gates)]:
                    if dependency.output not in ordered:
                        visit(dependency)
                ordered[job.output] = job

            defaults = {} if "collection" in wildcards else {"dataset": "tiny"}
            visit(plan.jobs[str(plan.require(stage, **defaults | wildcards))])
        return plan, list(ordered.values())

    def build(self, stage, **wildcards):
        """Run those jobs in this process, which saves each one's start. Gives the last one's output."""
        plan, jobs = self.plan(stage, **wildcards)
        with (
            chdir(self.directory),
            patch.dict(os.environ, {MACHINE_VARIABLE: plan.config.machine.model_dump_json()}),
        ):
            for job in jobs:
                if not (job.spec.out.exists() and self.built.get(job.output) == job.spec.digest):
                    run_with_repair(partial(job.stage.run, job.spec))
                    self.built[job.output] = job.spec.digest
        return self.directory / jobs[-1].output

    def result(self, experiment, dataset="tiny"):
        return self.json(self.build("result", dataset=dataset, experiment=experiment))

    def captions(self, experiment, dataset="tiny"):
        path = self.build("search", dataset=dataset, experiment=experiment, seed=0)
        return [row["caption"] for row in self.json(path)]

    def would_run(self, *arguments):
        return set(re.findall(r"^(?:local)?rule (\w+):", self.run("-n", *arguments), re.M))

    def json(self, path):
        return json.loads((self.directory / path).read_text())

    def store(self):
        return {
            path.name: path.stat().st_mtime_ns
            for path in self.directory.glob("cache/features/*/*/*.zip")
        }
