import json
import os
import random
import shutil
import subprocess
import sys
import zipfile

import av
import h5py
import numpy as np
import pytest
from ffmpeg import ffmpeg
from projects import Project, draw, write_table
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from capmill.datasets import demo
from capmill.plan.shipped import project_files
from capmill.runtime.errors import CapmillError

RUN = "results/tiny/rsfd/seed0"
COLOURS = [f"a {colour} square grows" for colour in demo.COLOURS]


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_raw_videos_become_right_captions_and_a_full_result(finished, name):
    result = finished.json(f"results/tiny_{name}.json")
    (run,) = result["runs"]
    assert [row["caption"] for row in finished.json(run["captions"])] == COLOURS
    assert result["metrics"] == pytest.approx(run["metrics"]) and result["metrics"][
        "ROUGE-L"
    ] == pytest.approx(100)
    assert result["validation"] == run["validation"]
    assert result["validation"]["CIDEr"] == pytest.approx(
        max(e["cider"] for e in run["training"]["history"])
    )
    assert result["signature"].startswith("split:test|clips:4|")
    assert (
        run["training"]["versions"]["torch"]
        and result["digests"]["features"]
        and result["settings"]["model"] == name
    )
    assert sorted(os.listdir(finished.directory / run["model"]))[-5:] == [
        "model.json",
        "trained_on.json",
        "trained_on.safetensors",
        "vocabulary.json",
        "weights.safetensors",
    ]
    curve = (
        EventAccumulator(str(finished.directory / f"results/tiny/{name}/seed0/tensorboard"))
        .Reload()
        .Scalars("val/CIDEr")
    )
    assert [point.value for point in curve] == pytest.approx(
        [epoch["cider"] for epoch in run["training"]["history"]]
    )


def test_bare_snakemake_lists_the_targets(finished, tmp_path):
    output = finished.copy(tmp_path / "p").python("-m", "snakemake")
    assert "results/DATASET_EXPERIMENT.json" in output and "tiny" in output


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("datasets.tiny.video", "x", "Did you mean 'videos'"),
        ("datasets.tiny.videos", "clip", "no directory of videos at clip"),
        ("datasets.tiny.features", "quik", "Did you mean 'quick'"),
        ("feature_sets.quick.streams.image", "c3d", "manual download"),
    ],
)
def test_bad_input_is_one_clear_message_before_any_heavy_work(project, key, value, message):
    project.set(key, value)
    output = project.run("results/tiny_rsfd.json", fails=True)
    assert message in output and "Traceback" not in output and "rule features" not in output


def test_absent_videos(project):
    (project.directory / "clips/000.mp4").unlink()
    (project.directory / "clips/001.mp4").write_text("<html>")
    (project.directory / "clips/016.mp4").unlink()
    with pytest.raises(CapmillError, match=r"Missing test videos \(1\): 016"):
        project.result("rsfd")
    project.set("datasets.tiny.allow_missing", True)
    result = project.result("rsfd")
    assert [item["video"] for item in result["data"]["left_out"]] == ["000", "001", "016"]
    assert result["clips"] == 3 and "clips:3of4" in result["signature"]


def test_a_leak_is_refused_and_a_timeout_is_never_a_verdict(project):
    target = "results/tiny/rsfd/features.json"
    shutil.copy(project.directory / "clips/000.mp4", project.directory / "clips/016.mp4")
    assert "000 (train) = 016 (test)" in project.run(target, fails=True)
    draw(project.directory / "clips/016.mp4", "red", 99)
    project.set("machine.video_seconds", 0.001)
    assert "machine.video_seconds" in project.run(target, fails=True)
    project.set("machine.video_seconds", 60)
    project.run(target)
    assert project.json(target)["left_out"] == []


@pytest.mark.parametrize("options", [["-c", "copy"], ["-vf", "scale=96:96", "-crf", "28"]])
def test_a_remuxed_or_reencoded_copy_in_the_test_split_is_refused(project, options):
    (project.directory / "clips/016.mp4").unlink()
    ffmpeg("-i", project.directory / "clips/000.mp4", *options, project.directory / "clips/016.mkv")
    with pytest.raises(CapmillError, match=r"\(1\): 000 \(train\) = 016 \(test\)"):
        project.build("gather", experiment="rsfd")
    project.set("datasets.tiny.allow_copies", True)
    assert "000 (train)" in project.json(project.build("gather", experiment="rsfd"))["notes"][0]


def test_damage_found_while_decoding_is_remembered_with_the_features(project):
    path = project.directory / "clips/000.mp4"
    ffmpeg("-i", path.rename(project.directory / "whole.mp4"), "-g", "1", path)
    whole = bytearray(path.read_bytes())
    with av.open(path) as container:
        packet = [packet for packet in container.demux(video=0) if packet.size][3]
        whole[packet.pos + 5 : packet.pos + packet.size] = b"\xff" * (packet.size - 5)
    path.write_bytes(whole)
    first = project.json(project.build("gather", experiment="rsfd"))["damaged"]
    shutil.rmtree(project.directory / "results")
    assert list(first) == ["000"]
    assert project.json(project.build("gather", experiment="rsfd"))["damaged"] == first


def test_a_damaged_store_is_rebuilt(project, finished):
    entries = project.json("results/tiny/rsfd/features.json")["entries"]
    first, second = (
        next(project.directory.glob(f"cache/*/*/*/{entries[clip]['image'].split('/')[1]}.*"))
        for clip in ("016", "017")
    )
    first.write_bytes(first.read_bytes()[:300])
    second.unlink()
    assert "Building it again" in project.run(f"{RUN}/captions.json", "--forcerun", "search")
    assert project.json(f"{RUN}/captions.json") == finished.json(f"{RUN}/captions.json")
    assert second.exists()


def test_a_lost_cache_is_filled_again_in_one_go(project, finished):
    for path in project.directory.glob("cache/features/*"):
        shutil.rmtree(path)
    assert (
        project.run(f"{RUN}/captions.json", "--forcerun", "search").count("Building it again") == 1
    )
    assert project.json(f"{RUN}/captions.json") == finished.json(f"{RUN}/captions.json")


def test_training_from_nothing_repeats_to_the_bit(project, finished):
    for directory in ("cache", "results"):
        shutil.rmtree(project.directory / directory)
    project.build("train", experiment="rsfd", seed=0)
    weights = f"{RUN}/trained/weights.safetensors"
    assert (project.directory / weights).read_bytes() == (finished.directory / weights).read_bytes()


def test_seeds_baselines_and_sweeps(project):
    wrong_rows = [f"{n:03},a purple cow sings" for n in (16, 17, 18)]
    (project.directory / "wrong.csv").write_text(
        "\n".join(["video,caption", *wrong_rows, "019 <b>é'$(x),a cow"]), "utf-8"
    )
    project.set("experiments.wrong", {"predictions": "wrong.csv"})
    project.set("experiments.rsfd", {"seeds": [0, 1], "baseline": "wrong"})
    project.set(
        "experiments.beams", {"extend": "rsfd", "sweep": {"key": "search.beam", "values": [5]}}
    )
    project.run("results/tiny_beams.json")
    assert len(list(project.directory.glob("cache/training/*"))) == 3
    result, (row,) = (
        project.json("results/tiny_rsfd.json"),
        project.json("results/tiny_beams.json")["rows"],
    )
    ciders = [run["metrics"]["CIDEr"] for run in result["runs"]]
    assert result["metrics"]["CIDEr"] == pytest.approx(np.mean(ciders))
    assert result["spread"]["CIDEr"] == pytest.approx(np.std(ciders, ddof=1))
    test = result["baseline"]["test"]  # no word of the baseline's counts, so it scores 0
    assert test["gain"]["CIDEr"] == pytest.approx(np.mean(ciders))
    assert test["p"]["CIDEr"] >= 0.125  # the minimum of a two-sided sign-flip test on 4 clips
    assert (row["name"], row["result"]) == ("beams-5", "results/tiny_rsfd.json")


def test_only_sound_tells_these_clips_apart(project):
    rng, rows = random.Random(0), []
    sounds = {"hums": 150, "beeps": 900, "whistles": 4000, "is silent": None}
    for number, (verb, pitch) in enumerate(list(sounds.items()) * 8):
        sound = pitch and demo.generate_tone(pitch * rng.uniform(0.9, 1.1))
        draw(project.directory / f"sounds/{number:02}.mp4", "red", 100 + number, sound)
        rows += [
            (
                f"{number:02}",
                f"a square {verb}",
                "train" if number < 20 else "val" if number < 24 else "test",
            )
        ] * 3
    write_table(project.directory / "captions.csv", rows)
    project.set("datasets.tiny.videos", "sounds")
    project.set("experiments.hearing", {"extend": "vmsg", "streams": ["image", "audio"]})

    def count_correct(name):
        output = project.captions(name)
        return sum(a == f"a square {b}" for a, b in zip(output, list(sounds) * 2, strict=True))

    assert count_correct("hearing") == 8 and count_correct("vmsg") <= 4


def test_imported_features_need_no_videos(project):
    rng = np.random.default_rng(0)
    with h5py.File(project.directory / "mine.hdf5", "w") as file:
        for number, path in enumerate(sorted(project.directory.glob("clips/*"))):
            file[path.stem] = np.eye(4)[number % 4] + rng.normal(0, 0.05, (3 + number, 4)) * (
                number != 2 or np.nan
            )
    shutil.rmtree(project.directory / "clips")
    project.set("datasets.tiny.videos", [])
    project.set("datasets.tiny.allow_copies", True)  # clips of one colour differ only by noise
    project.set("feature_sets.quick.streams.image", {"files": "mine.hdf5"})
    assert "002 (its image features are not finite)" in project.python(
        "-m", "capmill", "check", "tiny"
    )
    project.set("report", ["rsfd"])
    project.run("results/tiny_report.html")
    assert [row["caption"] for row in project.json(f"{RUN}/captions.json")] == COLOURS
    assert project.json("results/tiny_rsfd.json")["data"]["left_out"][0]["video"] == "002"


def test_imported_audio_is_sound(project):
    (project.directory / "mfcc").mkdir()
    for number, path in enumerate(sorted(project.directory.glob("clips/*"))):
        np.save(project.directory / f"mfcc/{path.stem}.npy", np.array([[100 + number, -5], [0, 0]]))
    project.set("feature_sets.quick.streams.audio", {"files": "mfcc"})
    project.set("experiments.vmsg", {"streams": ["image", "audio"], "training": {"epochs": 1}})
    directory = project.build("train", experiment="vmsg", seed=0)
    assert project.json(directory / "model.json")["streams"]["audio"]["kind"] == "sound"
    (mean,) = [
        v for k, v in load_file(directory / "weights.safetensors").items() if k.endswith(".mean")
    ]
    assert mean.tolist() == [105.5, -5]  # over the training clips' rows that are not silent


def test_fine_tuning_learns_new_words_and_keeps_the_old(project):
    shutil.copytree(project.directory / RUN / "model", project.directory / "start")
    project.edit_captions(
        lambda rows: [
            (v, c.replace("red", "crimson"), s)
            for v, c, s in rows
            if "green" not in c or s == "test"
        ]
    )
    project.set("datasets.tiny.recipes.rsfd.network", {})
    project.set("experiments.tuned.training", {"start_from": "start", "learning_rate": 0.003})
    assert project.captions("tuned")[0] == "a crimson square grows"
    before, after = (
        project.json(f"{directory}/vocabulary.json")["words"]
        for directory in ("start", "results/tiny/tuned/seed0/model")
    )
    assert after == [*before, "crimson"]


def test_segments_of_long_recordings_go_from_their_times_to_captions(project):
    rows = []
    for split, numbers in {"train": range(12), "val": range(12, 16), "test": range(16, 19)}.items():
        clips = [part for n in numbers for part in ("-i", project.directory / f"clips/{n:03}.mp4")]
        (project.directory / "long").mkdir(exist_ok=True)
        ffmpeg(
            *clips,
            "-filter_complex",
            f"concat=n={len(numbers)}",
            project.directory / f"long/{split}.mp4",
        )
        for location, number in enumerate(numbers):
            rows += [(split, 2 * location, 2 * location + 2, COLOURS[number % 4], split)] * 3
    write_table(
        project.directory / "captions.csv", rows, ("video", "start", "end", "caption", "split")
    )
    project.set("datasets.tiny.videos", "long")
    assert project.captions("rsfd") == COLOURS[:3]


def test_the_real_msvd_clips_go_from_avi_to_a_result(project, data):
    project.set("datasets.tiny.videos", str(data / "msvd/videos"))
    project.set("datasets.tiny.captions", str(data / "msvd"))
    project.set("datasets.tiny.allow_missing", True)
    project.set("experiments.rsfd.training.epochs", 2)
    result = project.result("rsfd")
    assert "clips:4of670" in result["signature"] and len(result["data"]["left_out"]) == 1970 - 14


def test_every_shipped_experiment_plans_on_both_benchmarks(data, tmp_path):
    project = Project(tmp_path / "p").create()
    names = {
        "msrvtt": [f"video{n}.mp4" for n in range(10_000)],
        "msvd": [f"vid{n}.avi" for n in range(1, 1971)],
    }
    for dataset, files in names.items():
        (directory := project.directory / "data" / dataset / "videos").mkdir(parents=True)
        (directory.parent / "captions").symlink_to(data / dataset)
        for file in files:
            (directory / file).touch()
    targets = [
        f"results/{dataset}_{name}.json"
        for dataset in names
        for name in ("rsfd-paper", "vmsg-paper", "quick", "best", "pretrained")
    ]
    output = project.run("-n", *targets)
    assert output.count("\nrule train:") == 2 * (19 + 9 + 3 + 1) and "h on this machine" in output
    assert "130,260 captions" in project.run("results/msrvtt/rsfd/vocabulary.zarr")


def test_the_wheel_alone_runs_the_workflow(finished, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=project_files(),
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    project = Project(tmp_path)
    project.environment["PYTHONPATH"] = str(tmp_path / "site")
    project.python("-m", "capmill", "init", "new")
    project.directory = tmp_path / "new"
    assert "site/capmill/_project" in project.python(
        "-c", "from capmill.plan.shipped import *; print(project_files())"
    )
    project.run("results/demo/rsfd/frames.json")
    assert (
        len(json.loads((tmp_path / "new/results/demo/rsfd/frames.json").read_text())["videos"])
        == 160
    )
