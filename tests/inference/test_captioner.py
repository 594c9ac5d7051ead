import io
import json
import math
import os
import shutil
import subprocess
import sys
from itertools import islice

import pytest
import torch
from ffmpeg import ffmpeg
from footage import CLIPS, MODEL, join
from PIL import Image

from capmill import Captioner
from capmill.cli.main import main
from capmill.collections.writers import DETAIL_COLUMNS
from capmill.inference.captioner import Caption
from capmill.inference.model_source import ModelSource
from capmill.runtime.device import use_thread_count


@pytest.mark.parametrize("name", ["rsfd", "vmsg"])
def test_a_copied_model_gives_the_pipelines_captions(finished, here, name):
    run = finished.json(f"results/tiny_{name}.json")["runs"][0]
    expected = finished.json(run["captions"])
    shutil.copytree(finished.directory / run["model"], "model")
    files = [finished.directory / f"clips/{row['image_id']}.mp4" for row in expected]
    assert [row.caption for row in Captioner.load("model").caption(files)] == [
        row["caption"] for row in expected
    ]


@pytest.fixture(scope="module")
def captioner():
    return Captioner.load(MODEL)


def test_one_bad_file_is_reported_and_the_rest_are_captioned(here, capsys):
    shutil.copytree(CLIPS[0].parent, "new/deep")
    (here / "new/bad.mp4").write_text("<html>")
    assert main(["caption", str(MODEL), "new", "--json", "--alternatives", "2", "absent.mp4"]) == 1
    output = capsys.readouterr()
    first, *others = json.loads(output.out)
    assert len(others) == 11 and "new/bad.mp4" in output.err and "absent.mp4" in output.err
    assert first.keys() == {
        "video",
        "caption",
        "log_probability",
        "alternatives",
        "confidence",
        *DETAIL_COLUMNS,
    }
    assert first["video"] == "new/deep/00.mp4" and len(first["alternatives"]) == 2
    assert first["log_probability"] < 0 < first["confidence"] <= 1


def test_a_video_is_segmented_by_windows_and_by_shots(captioner, here):
    red, green = (row.caption for row in captioner.caption(CLIPS[:2]))
    join("long.mp4", [CLIPS[0], CLIPS[4], CLIPS[1]])
    windows = [(0, 2, red), (2, 4, red), (4, 6, green)]

    def caption_spans(**options):
        return [(c.start, c.end, c.caption) for c in captioner.caption("long.mp4", **options)]

    assert red != green and caption_spans(every=2) == windows
    assert caption_spans(shots=True, out="long.srt") == [(0, 4, red), (4, 6, green)]
    assert f"2\n00:00:04,000 --> 00:00:06,000\n{green}\n" in (here / "long.srt").read_text()


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_a_resumed_run_forms_the_batches_of_an_uninterrupted_run(
    captioner, here, monkeypatch, is_concurrent
):
    monkeypatch.setattr(captioner.decoder.model, "is_thread_safe", is_concurrent)
    batches, search = [], captioner.decoder.model.search

    def record_batch(clips, beam):
        batches.append(tuple(float(clip.streams["image"].sum()) for clip in clips))
        return search(clips, beam)

    monkeypatch.setattr(captioner.decoder.model, "search", record_batch)
    monkeypatch.setattr(captioner.decoder.model, "batch_size", 4)
    (here / "bad.mp4").write_text("<html>")
    videos = [join("long.ts", CLIPS[:3]), "bad.mp4", *CLIPS[3:5]]
    captioner.caption(videos, every=0.7, out="unbroken.csv")
    expected, batches[:] = batches[:], []
    assert sorted(len(batch) for batch in expected) == [1, 1, 2, 3, 4, 4]
    # One clip fails to decode, so one batch has 3 clips.
    assert is_concurrent or [len(batch) for batch in expected] == [1, 1, 2, 4, 3, 4]
    for row_count in (3, 10, 99):
        stream = captioner.stream(videos, every=0.7, out="broken.csv")
        list(islice(stream, row_count))
        stream.close()
    assert set(batches) == set(expected)  # a prefetched batch is searched again
    assert is_concurrent or batches == expected
    assert (here / "broken.csv").read_text() == (here / "unbroken.csv").read_text()


@pytest.mark.parametrize("name", ["rsfd", "consensus"])
def test_the_rows_do_not_depend_on_the_number_of_threads(name):
    directory = CLIPS[0].parents[1] / f"results/tiny/{name}/seed0/model"

    def caption_clips(threads):
        captioner = Captioner(ModelSource(origin=directory), torch.device("cpu"), threads)
        return captioner.caption(CLIPS[0].parent, alternatives=2)

    assert caption_clips(4) == caption_clips(1)


def test_a_stream_that_is_closed_early_restores_the_thread_count(captioner):
    with use_thread_count(3):
        stream = captioner.stream(CLIPS)
        next(stream)
        stream.close()
        assert torch.get_num_threads() == 3


def test_flat_clips_are_blank_and_noise_ranks_last_unlike_a_dark_scene(captioner, here):
    sources = ["color=black", "color=red", "color=gray,noise=alls=100:allf=t+u"]
    for index, source in enumerate(sources):
        ffmpeg("-f", "lavfi", "-i", source, "-t", 0.2, "-preset", "ultrafast", f"{index}.mp4")
    ffmpeg("-i", CLIPS[0], "-vf", "lutrgb=val/10:val/10:val/10,fade=in:d=0.5", "dark.mp4")
    *empty, dark = captioner.caption(["0.mp4", "1.mp4", "2.mp4", "dark.mp4"])
    assert [(row.confidence, "blank" in row.flags) for row in empty] == [
        (None, True),
        (None, True),
        (0, False),
    ]
    words = len(dark.caption.split()) + 1
    assert dark.confidence == pytest.approx(math.exp(dark.log_probability / words), abs=1e-3)


def test_paths_are_read_from_stdin_and_control_characters_are_escaped(here, monkeypatch, capsys):
    shutil.copy(CLIPS[0], "a \x1b[2J\t.mp4")
    stdin_bytes = f"\ufeffa \x1b[2J\t.mp4\r\n\r\n{CLIPS[1]}\n".encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin_bytes)))
    assert main(["caption", str(MODEL), "-"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [name for name, _ in lines] == ["a \\x1b[2J .mp4", str(CLIPS[1])]


def test_a_nul_separated_list_keeps_newlines_and_a_non_utf8_name_is_explained(here, monkeypatch):
    names = [b"two\nlines.mp4", b"caf\xe9.mp4"]
    for name in names:
        shutil.copy(CLIPS[0], os.fsdecode(name))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\0".join(names) + b"\0")))
    assert main(["caption", str(MODEL), "-", "--out", "c.jsonl"]) == 1
    first, second = map(json.loads, (here / "c.jsonl").read_text().splitlines())
    assert first["video"] == "two\nlines.mp4" and first["caption"]
    assert "not valid UTF-8" in second["error"]


def test_segments_that_failed_while_the_video_was_absent_are_retried(captioner, here):
    join("long.mp4", CLIPS[:3])
    stream = Captioner(ModelSource(origin=MODEL), torch.device("cpu"), 1).stream(
        "long.mp4", every=0.2, out="c.csv"
    )
    next(stream)
    os.rename("long.mp4", "away.mp4")
    assert sum(row.error is not None for row in stream) > 1
    assert len(captioner.caption("long.mp4", every=0.2, out="c.csv")) == 30
    os.rename("away.mp4", "long.mp4")
    rows = captioner.caption("long.mp4", every=0.2, out="c.csv")
    assert [(row.start, row.error) for row in rows] == [(n / 5, None) for n in range(30)]


def test_json_is_valid_after_ctrl_c(monkeypatch, capsys):
    def yield_then_interrupt(*arguments):
        yield Caption("a.mp4", "a dog")
        raise KeyboardInterrupt

    monkeypatch.setattr(Captioner, "caption_files", yield_then_interrupt)
    assert main(["caption", str(MODEL), "a.mp4", "--json"]) == 130
    assert json.loads(capsys.readouterr().out) == [{"video": "a.mp4", "caption": "a dog"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["results/absent.json", CLIPS[0]], "no model folder or result file"),
        (["results/demo/rsfd/seed0/model", CLIPS[0]], "is not a file. It is not a model either"),
        (["empty", CLIPS[0]], "empty holds no video files"),
        ([CLIPS[0], "absent.mp4"], "absent.mp4 is not a file"),
        (["hf/some/model"], "Name at least one video"),
        ([MODEL, CLIPS[0], "--out", "mine.csv"], "--overwrite"),
        ([CLIPS[0], "--shots", "--every", "2"], "Choose one"),
        ([CLIPS[0], "--every", "nan"], "must last 0.1 seconds"),
        ([MODEL, CLIPS[0], "--prompt", "Why?"], "takes no prompt"),
        ([MODEL, CLIPS[0], "--frames", "8"], "takes no frames"),
        ([CLIPS[0], "--frames", "0"], "Invalid frames"),
        ([CLIPS[0], "--max-tokens", "5000"], "Invalid max-tokens"),
    ],
)
def test_invalid_arguments_fail_before_a_model_loads(arguments, message, here, monkeypatch, capsys):
    monkeypatch.setattr(Captioner, "__init__", None)
    (here / "empty").mkdir()
    (here / "mine.csv").write_text("mine")
    assert main(["caption", *map(str, arguments)]) == 1
    assert message in capsys.readouterr().err


def test_frames_saves_numbered_upright_images(data, here):
    assert main(["frames", str(data / "awkward/rotate90.mp4"), "--count", "3", "--out", "out"]) == 0
    assert {path.name: Image.open(path).size for path in here.glob("out/*")} == {
        f"000{n}.png": (160, 120) for n in range(3)
    }
    short_video = str(data / "awkward/five_frames.mp4")
    assert main(["frames", short_video, "--count", "9", "--out", "more"]) == 0
    assert len(list(here.glob("more/*"))) == 9
    assert main(["frames", str(data / "awkward/html_page.mp4"), "--out", "none"]) == 1


def test_help_does_not_import_torch_numpy_or_pydantic():
    script = (
        "import sys, capmill.cli.main as cli; cli.build_parser().format_help(); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    ).stdout.split()
    assert "argparse" in loaded and not {"torch", "numpy", "pydantic"} & set(loaded)
