import csv
import json
import unicodedata
from pathlib import Path

import pytest

from capmill.cli.main import main
from capmill.datasets.corpus import Clip
from capmill.datasets.predictions import match_predictions

TRUTH = {
    "-c1": "a brown dog runs across the lawn",
    "c2": "a woman slices a red onion",
    "c3": "two boys ride bicycles down a hill",
}
NONSENSE = "=purple elephants sing"


def write_csv(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])


@pytest.fixture
def run_score(here, capsys, aligner):
    rows = [(clip, text) for clip, truth in TRUTH.items() for text in (truth, f"{truth} today")]
    write_csv("references.csv", "video,caption", rows)
    write_csv("right.csv", "video,caption", TRUTH.items())
    write_csv(
        "both.csv", "video,prediction,reference", [(c, NONSENSE, t) for c, t in TRUTH.items()]
    )

    def run_score(command):
        return main(["score", *command.split()]), *capsys.readouterr()

    return run_score


def test_two_systems_on_the_references_subset(run_score):
    write_csv("right.csv", "video,caption", [*TRUTH.items(), ("\x1b[2Jc4", "a cat")])
    code, out, err = run_score(
        "right.csv references.csv --against both.csv --per-clip each.csv --json"
    )
    record = json.loads(out)
    assert (code, record["clips"], record["ignored"]) == (0, 3, 1)
    assert "1 predictions in right.csv have no references" in err and "\x1b" not in err
    assert record["interval"]["ROUGE-L"] == pytest.approx([100, 100])
    assert list(record["against"]["metrics"].values()) == pytest.approx([0] * 4, abs=1e-3)
    assert record["against"]["gain"]["ROUGE-L"] == pytest.approx(100)
    with open("each.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["clip"] for row in rows] == ["'-c1", "c2", "c3"]
    assert [rows[1][name] for name in ("caption", "ROUGE-L", "against caption", "against CIDEr")] == [
        TRUTH["c2"], "100.000", f"'{NONSENSE}", "0.000"
    ]  # fmt: skip
    mean = sum(float(row["CIDEr"]) for row in rows) / 3
    assert mean == pytest.approx(record["metrics"]["CIDEr"], abs=1e-3)


def test_the_text_with_a_chosen_column_and_a_missing_clip(run_score):
    write_csv("part.csv", "video,caption", list(TRUTH.items())[:2])
    code, out, _ = run_score(
        "both.csv references.csv --column reference --against part.csv --allow-missing"
    )
    assert code == 0 and "ROUGE-L 100.000   95% interval 100.0 to 100.0" in out
    assert "clips:2of3" in out and "gain +0.000" in out and "p = 1.000" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("both.csv right.csv references.csv", "right.csv has one caption for each clip"),
        ("both.csv references.csv right.csv", "--against"),
        ("both.csv right.csv few.csv", "right.csv has one caption for each clip"),
        ("right.csv theirs.csv", "theirs.csv holds predictions"),
        ("right.csv .", "lie among the references"),
        ("references.csv right.csv", "more than one caption"),
        ("theirs.csv references.csv", "no caption for 2 of the 3"),
        ("right.csv references.csv --against theirs.csv", "theirs.csv has no caption for 2"),
        ("right.csv references.csv --per-clip references.csv", "did not write it"),
        ("right.csv references.csv --column output", "no header with the column 'output'"),
    ],
)
def test_invalid_arguments_are_refused(run_score, command, message):
    write_csv("theirs.csv", "video,prediction", [("c2", "a dog"), ("c3", "")])
    write_csv("few.csv", "video,caption", [("c2", "a dog"), ("c2", "a puppy")])
    code, out, err = run_score(command)
    assert (code, out) == (1, "") and message in err


@pytest.mark.parametrize("column", ["prediction", "blip2"])
def test_against_does_not_inherit_a_column_of_references(run_score, column):
    write_csv("theirs.csv", f"video,caption,{column}", [(c, t, NONSENSE) for c, t in TRUTH.items()])
    code, out, err = run_score("right.csv references.csv --column caption --against theirs.csv")
    assert (code, out) == (1, "") and "--against-column" in err


def test_an_error_names_the_files_own_option_and_keeps_the_files_name(run_score):
    write_csv("a--column.csv", "video,caption,blip2", [(c, t, NONSENSE) for c, t in TRUTH.items()])
    _, _, err = run_score("right.csv references.csv --against a--column.csv")
    assert "a--column.csv" in err and "with --against-column NAME" in err
    assert "with --column NAME" in run_score("a--column.csv references.csv")[2]


def test_against_inherits_the_columns_of_ids_and_predictions(run_score):
    write_csv("ours.csv", "uid,blip2,title", [(c, t, "a b") for c, t in TRUTH.items()])
    write_csv("theirs.csv", "uid,blip2,title", [(c, NONSENSE, t) for c, t in TRUTH.items()])
    assert "--id-column NAME" in run_score("ours.csv references.csv --column blip2")[2]
    _, out, _ = run_score(
        "ours.csv references.csv --id-column uid --column blip2 --against theirs.csv --json"
    )
    assert json.loads(out)["against"]["gain"]["ROUGE-L"] == pytest.approx(100)


def test_per_clip_replaces_only_its_own_unedited_file(run_score):
    path = Path("each.csv")
    assert run_score("right.csv references.csv --per-clip each.csv")[0] == 0
    assert run_score("both.csv references.csv --per-clip each.csv")[0] == 0
    content = path.read_bytes()
    assert content.startswith(b"\xef\xbb\xbfclip,") and b"elephants" in content
    assert match_predictions(path, [Clip(c, "test", []) for c in TRUTH]).captions == dict.fromkeys(
        TRUTH, NONSENSE
    )
    for edited in (content.replace(b"\r\n", b",review\r\n"), content.replace(b"sing", b"hum")):
        path.write_bytes(edited)
        code, _, err = run_score("both.csv references.csv --per-clip each.csv")
        assert code == 1 and "edited" in err and path.read_bytes() == edited


def test_unicode_normalisation_changes_no_score(run_score):
    texts = {"a": "un élève mange une crème brûlée", "b": "le bébé préfère la purée tiède"}
    for form in ("NFC", "NFD"):
        write_csv(
            f"{form}.csv",
            "video,caption",
            [(c, unicodedata.normalize(form, t)) for c, t in texts.items()],
        )
    first, second = (
        json.loads(run_score(f"{files} --json")[1])
        for files in ("NFD.csv NFC.csv", "NFC.csv NFD.csv")
    )
    assert first == second and first["metrics"]["BLEU-4"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("splits", "expected"), [("train val test", "test"), ("train val val", "val")]
)
def test_predictions_for_several_splits_are_scored_on_one(run_score, splits, expected):
    rows = [(*pair, split) for pair, split in zip(TRUTH.items(), splits.split(), strict=True)]
    write_csv("splits.csv", "video,caption,split", rows)
    _, out, err = run_score("right.csv splits.csv --json")
    record, clip_count = json.loads(out), splits.count(expected)
    assert (record["split"], record["clips"], record["ignored"]) == (
        expected,
        clip_count,
        3 - clip_count,
    )
    assert f"outside the {expected} split" in err
