"""How often features jobs load their backbone."""

import re
import shutil

from projects import Project

from capmill.features.pending_shards import PENDING_VARIABLE, PendingShards
from capmill.plan import costs, dataset_summary
from capmill.plan.costs import Cost
from capmill.plan.resources import Resources
from capmill.settings.machine import Machine


def test_a_job_whose_clips_are_all_stored_does_not_import_torch(project):
    _, jobs = project.plan("gather", experiment="rsfd")
    job = next(job for job in jobs if job.stage.name == "features")
    manifest = project.json(job.output)
    job.spec.write(project.directory / "spec.json")

    def run_job():
        return project.python(
            "-X", "importtime", "-m", "capmill.stages", "features", "spec.json", "1"
        )

    assert " torch\n" not in run_job()
    assert project.json(job.output) == manifest | {"computed": []}
    entry = next(project.directory.glob("cache/features/*/*/*.zip"))
    content = bytearray(entry.read_bytes())
    content[content.index(b"c/0/0") + 12] ^= 1
    entry.write_bytes(content)
    assert " torch\n" in run_job() and len(project.json(job.output)["computed"]) == 1


def test_a_local_run_extracts_all_shards_in_one_job(project, monkeypatch):
    monkeypatch.setattr(dataset_summary, "CLIPS_PER_SHARD", 5)
    for name in ("results", "cache", ".snakemake"):
        shutil.rmtree(project.directory / name)
    project.built.clear()
    jobs = [j for j in project.plan("gather", experiment="rsfd")[1] if j.stage.name == "features"]
    assert len(jobs) > 1
    project.build("frame_index", experiment="rsfd")
    monkeypatch.chdir(project.directory)
    spec_files = {job.output: job.spec_file for job in jobs}
    PendingShards(start_time=0, spec_files=spec_files).write("pending.json")
    monkeypatch.setenv(PENDING_VARIABLE, "pending.json")
    project.build("check")
    for dependency in jobs[0].dependencies:
        dependency.stage.run(dependency.spec)
    jobs[0].stage.run(jobs[0].spec)
    assert len(project.store()) == 20
    monkeypatch.setattr("capmill.features.extractor.load_backbone", None)
    project.build("gather", experiment="rsfd")
    assert sum(len(project.json(job.output)["computed"]) for job in jobs) == 20


def test_small_training_jobs_share_only_a_local_gpu(monkeypatch):
    def count_jobs(gpu_count, is_local=True, shares_gpu=True):
        monkeypatch.setattr(costs, "count_local_gpus", lambda: gpu_count)
        return Resources(Machine(), 8, is_local).count_sharing_jobs(Cost(shares_gpu=shares_gpu))

    assert count_jobs(1) == 4
    assert count_jobs(0) == count_jobs(1, is_local=False) == count_jobs(1, shares_gpu=False) == 1


def test_on_a_gpu_only_word_level_training_gets_part_of_the_cores(tmp_path):
    project = Project(tmp_path / "project").create()
    project.environment["CUDA_VISIBLE_DEVICES"] = "0"
    targets = "results/tiny_rsfd.json", "results/tiny_pretrained.json"
    output = project.run("-n", "--cores", "8", "--", *targets)
    jobs = re.findall(r"^rule (train|search):.*?threads: (\d+)", output, re.M | re.S)
    assert set(jobs) == {("train", "2"), ("search", "8")}, output
