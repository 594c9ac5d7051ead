import json
import shutil
import unicodedata

import pytest
from PIL import Image
from projects import draw, write_table

from capmill.cli.main import main
from capmill.datasets.corpus import Clip, Corpus
from capmill.datasets.listing import list_corpus
from capmill.datasets.matching import Matcher
from capmill.datasets.splits import draw_split
from capmill.datasets.validation import MISSING, check_absent_clips, check_listing
from capmill.settings.dataset import Annotations


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a/001", ["a/001.mp4"]),
        ("b\\001.mp4", ["b/001.mp4"]),
        ("001", ["a/001.mp4", "b/001.mp4"]),
        ("c/001.mp4", []),
        ("v1.2", ["v1.2.MOV"]),
        ("v1", []),
        ("/old/disk/-x y.avi", ["-x y.mp4"]),
        ("café", ["café.mp4"]),
        ("two", ["two.mp4", "two.avi"]),
        ("two.avi", ["two.avi"]),
    ],
)
def test_matcher_resolves_ids_to_files(name, expected):
    files = ["a/001.mp4", "b/001.mp4", "v1.2.MOV", "-x y.mp4", "café.mp4", "two.mp4", "two.avi"]
    assert (
        Matcher((unicodedata.normalize("NFD", file), file) for file in files).find(name) == expected
    )


def draw_splits(names, groups=None):
    clips = [Clip(name, None, ["a"], group=groups and groups[name]) for name in names]
    draw_split(clips, 0)
    return {clip.id: clip.split for clip in clips}


def test_the_seeded_split_is_stable_and_keeps_groups_together():
    names = [f"clip{n}" for n in range(1000)]
    assert draw_splits(names[:300]).items() <= draw_splits(names[::-1]).items()
    assert list(draw_splits(names).values()).count("train") == pytest.approx(800, abs=40)
    grouped = draw_splits(names, {name: f"g{n % 50}" for n, name in enumerate(names)})
    assert all(len({grouped[name] for name in names[n::50]}) == 1 for n in range(50))
    assert all(
        set(draw_splits(names[n : n + 3]).values()) == {"train", "val", "test"} for n in range(50)
    )


def draw_table_splits(path, rows, header, **settings):
    write_table(path, rows, header)
    clips = list_corpus(Annotations(captions=(str(path),), **settings), []).clips
    draw_split(clips, 0, settings.get("group_by_source", True))
    return clips


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (("video",), lambda source, cut: [f"abc-def_{source:03}_{cut}_{cut + 9}.avi"]),
        (("video",), lambda source, cut: [f"talk{source}_{cut:06}_{cut + 9:06}"]),
        (
            ("video", "url"),
            lambda source, cut: [
                f"{source}-{cut}",
                f"https://youtu.be/abcdefgh{source:03}?t={cut}",
            ],
        ),
        (("video", "start", "end"), lambda source, cut: [source, cut, cut + 1]),
    ],
)
def test_cuts_of_one_source_stay_in_one_seeded_split(tmp_path, header, row):
    rows = [[*row(source, cut), f"s{source}"] for source in range(60) for cut in range(5)]
    clips = draw_table_splits(tmp_path / "a.csv", rows, (*header, "caption"))
    assert len(clips) == 300 and len({(clip.captions[0], clip.split) for clip in clips}) == 60
    assert len({clip.split for clip in clips}) == 3


def test_ids_without_a_source_do_not_affect_the_seeded_split(tmp_path):
    names = [f"IMG_2024_{n}" for n in range(3000, 3050)]
    rows = [(name, "a", "https://example.org/our-data") for name in names]
    clips = draw_table_splits(tmp_path / "a.csv", rows, ("video", "caption", "url"))
    assert {clip.id: clip.split for clip in clips} == draw_splits(names)
    names = [f"abcdefghijk_{n}_99" for n in range(50)]
    clips = draw_table_splits(
        tmp_path / "a.csv", [(n, "a") for n in names], ("video", "caption"), group_by_source=False
    )
    assert {clip.id: clip.split for clip in clips} == draw_splits(names)


def test_no_source_of_msrvtt_crosses_its_seeded_split(data):
    path = data / "msrvtt/test_videodatainfo.json"
    urls = {video["video_id"]: video["url"] for video in json.loads(path.read_text())["videos"]}
    clips = list_corpus(Annotations(captions=(str(path),), split="seeded"), []).clips
    draw_split(clips, 0)
    assert len({(urls[clip.id], clip.split) for clip in clips}) == len(set(urls.values()))


@pytest.fixture
def check(here, capsys):
    for number in range(6):
        draw(here / f"clips/{number}.mp4", "red", number)

    def run_with_rows(rows, extra="", header=("video", "caption", "split")):
        write_table(here / "captions.csv", rows, header)
        (here / "config.yaml").write_text(
            f"datasets: {{d: {{videos: clips, captions: captions.csv, {extra}}}}}"
        )
        exit_code = main(["check", "d", "--json"])
        report = json.loads(capsys.readouterr().out)
        return (
            exit_code,
            {(p["kind"], p["severity"]): p["message"] for p in report["problems"]},
            report["splits"],
        )

    return run_with_rows


ROWS = [(str(n), "a square", split) for n, split in enumerate(["train"] * 4 + ["val", "test"])]


def test_a_valid_dataset_has_no_problems(check):
    exit_code, problems, counts = check([*ROWS, ("0.mp4", "a box", "train")])
    assert (exit_code, problems, counts["train"]) == (
        0,
        {},
        {"videos": 4, "clips": 4, "captions": 5},
    )


def test_absent_videos_stop_the_check_unless_allowed(check, here):
    (here / "clips/1.mp4").write_text("<html>")
    rows = [*ROWS[1:], ("gone", "a", "train")]
    exit_code, problems, _ = check(rows)
    assert exit_code == 1 and "50.0%" in problems["missing", "error"]
    exit_code, problems, counts = check(rows, "allow_missing: train")
    assert exit_code == 0 and counts["train"]["videos"] == 4
    assert set(problems) == {
        ("missing", "warning"),
        ("unreadable", "warning"),
        ("no-captions", "warning"),
    }
    exit_code, problems, _ = check([*ROWS, ("lost", "a", "test")], "allow_missing: train")
    assert exit_code == 1 and "lost" in problems["missing", "error"]
    assert check([*ROWS, ("lost", "a", "test")], "allow_missing: true")[0] == 0


@pytest.mark.parametrize(("absent", "severity"), [(5, "warning"), (6, "error")])
@pytest.mark.parametrize("split", ["train", None])
def test_five_percent_of_clips_may_be_absent(split, absent, severity):
    clips = [Clip(str(n), split, ["a"], path="x") for n in range(100)]
    clips += [Clip(name, name, ["a"], path="x") for name in ("val", "test") if split]
    problems = check_absent_clips(
        Corpus(clips), dict.fromkeys(map(str, range(absent)), MISSING), False
    )
    assert [problem.severity for problem in problems] == [severity]


def test_a_seeded_split_does_not_hide_absent_videos(check):
    header, rows = ("video", "caption"), [(n, "a") for n in range(12)]
    assert "50.0%" in check(rows, header=header)[1]["missing", "error"]
    exit_code, problems, _ = check(rows, "allow_missing: true", header)
    assert exit_code == 0 and "(6)" in problems["left-out", "warning"]
    exit_code, problems, _ = check(
        [(f"v_{n}", "a") for n in range(6)], "allow_missing: true", header
    )
    assert exit_code == 1 and "None of the videos" in problems["missing", "error"]


def test_an_unsearched_extension_is_reported(check, here):
    shutil.copy(here / "clips/0.mp4", here / "clips/odd.bin")
    assert "odd.bin" in check([*ROWS, ("odd.bin", "a", "train")])[1]["ending", "warning"]


def test_a_dataset_may_be_all_test(check):
    assert check([(n, "a", "test") for n in range(6)])[:2] == (0, {})
    exit_code, _, counts = check(ROWS, "split: test")
    assert (exit_code, counts["test"]["videos"]) == (0, 6)
    assert ("empty-split", "error") in check([(n, "a", "val") for n in range(6)])[1]


def test_a_dataset_without_videos_can_score_predictions(here, capsys):
    write_table(here / "captions.csv", ROWS, ("video", "caption", "split"))
    (here / "config.yaml").write_text("datasets: {d: {videos: [], captions: captions.csv}}")
    assert main(["check", "d"]) == 0 and "only to score" in capsys.readouterr().out


def test_groups_across_splits_are_errors_and_sources_are_warnings(check):
    rows = [(*row, "kitchen" if row[0] in "05" else row[0]) for row in ROWS]
    exit_code, problems, _ = check(rows, header=("video", "caption", "split", "group"))
    assert exit_code == 1 and "kitchen (test, train)" in problems["leak", "error"]
    exit_code, problems, _ = check(rows, header=("video", "caption", "split", "url"))
    assert exit_code == 0 and "kitchen" in problems["shared-source", "warning"]


TIMED = ("video", "caption", "split", "start", "end")
SEGMENTS = [(*row, 0, 0.2) for row in ROWS]


def test_unusable_segments_are_errors_and_an_overrun_is_a_warning(check):
    rows = [
        *SEGMENTS,
        *(("5", "a", "test", *span) for span in [(0.1, 99), (1, 1), (2, 1), (90, 99)]),
    ]
    exit_code, problems, counts = check(rows, header=TIMED)
    assert exit_code == 1 and counts["test"] == {"videos": 1, "clips": 5, "captions": 5}
    assert list(problems) == [("segment", "error"), ("time-unit", "warning")]
    for part in ("(3)", "5@1-1 (is an empty", "5@2-1 (is reversed", "5@90-99 (starts past the end"):
        assert part in problems["segment", "error"]


def test_times_in_milliseconds_are_refused_unless_confirmed_as_seconds(check):
    rows = [(*row, 0, 400) for row in ROWS]
    exit_code, problems, _ = check(rows, header=TIMED)
    assert exit_code == 1 and "`start_ms` and `end_ms`" in problems["time-unit", "error"]
    assert check(rows, header=(*TIMED[:3], "start_ms", "end_ms"))[:2] == (0, {})
    assert check(rows, "columns: {end: end}", TIMED)[0] == 0


@pytest.mark.parametrize("video", ["0", "copy"])
def test_one_recording_in_training_and_test_is_a_leak(check, here, video):
    shutil.copy(here / "clips/0.mp4", here / "clips/copy.mp4")
    rows = [*SEGMENTS, (video, "a", "test", 0.2, 0.4)]
    exit_code, problems, _ = check(rows, header=TIMED)
    assert exit_code == 1 and "(1): 0" in problems["shared-recording", "error"]
    exit_code, problems, _ = check(rows, "allow_copies: true", TIMED)
    assert exit_code == 0 and ("shared-recording", "warning") in problems
    assert check([*SEGMENTS, (video, "a", "val", 0.2, 0.4)], header=TIMED)[0] == 0
    rows = [*SEGMENTS, (video, "a", "test", 0.1, 0.4)]
    exit_code, problems, _ = check(rows, "allow_copies: true", TIMED)
    assert exit_code == 1 and f"0@0-0.2 (train) = {video}@0.1-0.4" in problems["leak", "error"]


def test_a_directory_of_frames_is_a_video(check, here):
    for directory in ("frames", "copy", "0"):  # beside 0.mp4, its frames are no second video
        (here / "clips" / directory).mkdir()
        for number in range(3):
            Image.new("RGB", (32, 24), "blue").save(here / f"clips/{directory}/{number:03}.jpg")
    rows = [*ROWS, ("frames", "a", "train")]
    assert check(rows)[:2] == (0, {})
    assert "copy (test) = frames" in check([*rows, ("copy", "a", "test")])[1]["leak", "error"]
    assert check([row[:2] for row in rows], header=("video", "caption"))[:2] == (0, {})


def test_check_prints_column_mappings_and_escapes_control_characters(check, here, capsys):
    check(
        [(*row[:1], f"\x1b[2Jsquare {row[0]}", row[2], 1) for row in ROWS],
        header=("Clip", "text", "set", "fps"),
    )
    main(["check", "d", "--json"])
    report = json.loads(capsys.readouterr().out)
    columns = {"video": ["Clip"], "caption": ["text"], "split": ["set"]}
    assert report["read"] == [{"file": "captions.csv", "columns": columns, "ignored": ["fps"]}]
    assert [example["clip"] for example in report["examples"]] == ["0", "3", "5"]
    main(["check", "d"])
    output = capsys.readouterr().out
    assert "video from Clip; caption from text" in output and "Ignored: fps" in output
    assert "3: \\x1b[2Jsquare 3" in output and "\x1b" not in output


@pytest.mark.parametrize(
    "captions", ["msvd-part/captions.csv", "msrvtt-mini/captions.json", "msvd", "msrvtt"]
)
def test_standard_benchmark_splits_pass_validation(data, captions):
    settings = Annotations(captions=(str(data / captions),))
    problems = check_listing(list_corpus(settings, []), settings)
    assert {problem.kind for problem in problems} <= {"wrong-size", "not-captions"}


def test_leaks_by_id_and_by_content(check, here):
    assert "0 (test, train)" in check([*ROWS, ("0.mp4", "a", "test")])[1]["leak", "error"]
    shutil.copy(here / "clips/0.mp4", here / "clips/5.mp4")
    assert "0 (train) = 5 (test)" in check(ROWS)[1]["leak", "error"]


def test_two_files_and_an_empty_split(check, here):
    shutil.copy(here / "clips/0.mp4", here / "clips/0.mov")
    exit_code, problems, _ = check([row for row in ROWS if row[2] != "val"])
    assert exit_code == 1 and {("two-files", "error"), ("empty-split", "error")} <= set(problems)


def test_the_seeded_split_groups_copies_and_reports_unreadable_clips(check, here):
    for number in range(6, 30):
        shutil.copy(here / f"clips/{number % 5}.mp4", here / f"clips/{number}.mp4")
    (here / "clips/5.mp4").write_bytes(b"")
    exit_code, problems, counts = check([(n, "a") for n in range(30)], header=("video", "caption"))
    assert exit_code == 0 and list(problems) == [("left-out", "warning")]
    assert ": 5 (" in problems["left-out", "warning"]
    assert sum(split["videos"] for split in counts.values()) == 29
