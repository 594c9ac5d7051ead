import errno
import random
import shutil
from pathlib import Path

import pytest
from archives import read_table
from footage import CLIPS, OTHER_MODEL, join

from capmill.collections.corrections import Correction, Corrections
from capmill.collections.corrections_file import CorrectionsFile
from capmill.collections.reviewed_dataset import write_reviewed_dataset
from capmill.collections.rows import Caption
from capmill.datasets.spans import Span
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Dataset

PATH = Path("corrections/archive.csv")
CLEAN = 'video,start,end,status,caption\ndeep/é.mp4,1.5,12.345,corrected,"A cat, asleep"\nb.mp4,,,rejected,\n'


def write_corrections(content, encoding="utf-8"):
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_text(content, encoding)
    return CorrectionsFile("archive")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (
            "My review\n\nVideo;Start;End;Status;Caption\ndeep\\e\u0301.mp4;1,5;12,345;;A cat, asleep\n./b.mp4;;;Reject;\n;;;;\n",
            "utf-8",
        ),
        (
            "caption\tVIDEO\tstart\tend\tstatus\nA cat, asleep \tdeep/é.mp4\t0:01.5\t12.345\n\tb.mp4\t\t\tREJECTED\n\tc.mp4\n",
            "utf-16",
        ),
    ],
)
def test_spreadsheet_spellings_give_the_same_corrections(here, content, encoding):
    corrections = write_corrections(content, encoding).read_corrections().by_id
    assert {key: (c.status, c.caption) for key, c in corrections.items()} == {
        "deep/é.mp4@1.5-12.345": ("corrected", "A cat, asleep"),
        "b.mp4": ("rejected", ""),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.mp4,a cat\n", "needs a header"),
        (CLEAN + "c.mp4,,,maybe,x\n", "row 4: the status 'maybe'"),
        (CLEAN + "c.mp4,5,2,,x\n", "row 4: '5' to '2' is not a span"),
        (CLEAN + "c.mp4,,,accepted,\n", "row 4: it has no caption"),
        (CLEAN + "c.mp4,,,,a cat, asleep\n", "row 4: it has more cells"),
        (CLEAN + "b.mp4,,,,a dog\n", "row 4: an earlier row differs"),
        (CLEAN + 'c.mp4,,,,"a cat\nd.mp4,,,,a dog\n', "row 4: unexpected end"),
        ("video,caption,format\na.mp4,x,2\n", "newer capmill"),
    ],
)
def test_a_bad_file_names_its_cause_and_is_not_rewritten(here, content, message):
    with pytest.raises(CapmillError, match=message):
        write_corrections(content).replace_correction("z", Correction("z", None, "corrected", "z"))
    assert PATH.read_text() == content


def test_rewriting_keeps_added_columns_and_backs_up_what_it_drops(here):
    original = "A title\nvideo,caption,Reviewer\na.mp4,one,ab\nb.mp4,,cd\n"
    file = write_corrections(original)
    for text in ("two", "=three"):
        file.replace_correction("a.mp4", Correction("a.mp4", None, "corrected", text))
    assert [path.read_text() for path in PATH.parent.glob("*.bak")] == [original]
    assert [(row["caption"], row["Reviewer"]) for row in read_table(PATH)] == [("'=three", "ab")]
    assert CorrectionsFile("archive").read_corrections().by_id["a.mp4"].caption == "=three"


def test_a_full_disk_leaves_the_file_and_the_state_unchanged(here, monkeypatch):
    def raise_error(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = write_corrections(CLEAN)
    monkeypatch.setattr("os.fsync", raise_error)
    with pytest.raises(OSError, match="No space"):
        file.replace_correction("b.mp4", None)
    assert PATH.read_text() == CLEAN and "b.mp4" in file.read_corrections().by_id


def test_random_captions_survive_a_round_trip(here):
    rng, file = random.Random(0), write_corrections("")
    texts = ["".join(rng.choices("ab'\",;=-@é猫<", k=rng.randint(1, 6))) for _ in range(200)]
    for index, text in enumerate(texts):
        file.replace_correction(f"{index}.mp4", Correction(f"{index}.mp4", None, "corrected", text))
    assert [
        c.caption for c in CorrectionsFile("archive").read_corrections().by_id.values()
    ] == texts


def test_a_correction_follows_its_span():
    spans = {"wide": (0, 20), "exact": (4, 8), "inner": (4.1, 7.9), "next": (20, 24)}
    corrections = Corrections(
        Correction("a", Span(*span), "corrected", name) for name, span in spans.items()
    )
    rows = [(4, 8), (0, 4), (20.2, 24.1), (22, 28)]
    found = [corrections.find_correction(Caption("a", start=s, end=e), False) for s, e in rows]
    assert [c and c.caption for c in found] == ["exact", "wide", "next", None]


def test_corrections_outlast_a_new_model_and_a_move_and_orphans_are_reported(build, caplog, capsys):
    join("videos/film.mp4", [CLIPS[0], CLIPS[1], CLIPS[2]])
    build(shots=True)
    row = read_table()[1]
    content = f"video,start,end,caption\nfilm.mp4,{row['start']},{row['end']},a <fixed> one\ngone.mp4,0,1,x\n"
    write_corrections(content)
    assert build(shots=True) == []
    assert "match no clip, and are kept: gone.mp4@0-1" in caplog.text + capsys.readouterr().err
    shutil.move("videos", "moved")
    build(shots=True, videos="moved", model=str(OTHER_MODEL))
    assert [(r["caption"], r["confidence"]) for r in read_table() if r["review"]] == [
        ("a <fixed> one", "")
    ]
    assert "a &lt;fixed&gt; one" in Path("results/archive/subtitles/film.vtt").read_text()
    assert PATH.read_text() == content


def test_two_recordings_are_split_in_time(here):
    rows = [f"{video}.mp4,{n},{n + 1},,{video}{n},m" for n in range(10) for video in "ab"]
    write_corrections(
        "\n".join(["video,start,end,status,caption,model_caption", *rows, "a.mp4,50,51,rejected"])
    )
    dataset = write_reviewed_dataset(
        Dataset(captions=["r.csv"], collection="archive"), Path("p.csv")
    )
    splits = {
        split: [r["caption"] for r in read_table("r.csv") if r["split"] == split]
        for split in ("val", "test")
    }
    assert (
        splits == {"val": ["a7", "a8", "b7"], "test": ["a9", "b8", "b9"]} and dataset.allow_copies
    )
    assert [row["caption"] for row in read_table("p.csv")] == ["m"] * 20


def test_a_leading_hyphen_reaches_the_dataset_unescaped(here):
    write_corrections(
        "video,caption,model_caption\n" + "".join(f"-{n}.mp4,-5 degrees,m\n" for n in range(3))
    )
    write_reviewed_dataset(Dataset(captions=["r.csv"], collection="archive"), Path("p.csv"))
    assert read_table("r.csv")[0] == {"video": "-0.mp4", "caption": "-5 degrees"}
