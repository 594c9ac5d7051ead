import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from studies import Study, make_clips

from capmill.evaluation.report import comparison
from capmill.evaluation.report.tables import to_latex, to_markdown
from capmill.evaluation.report.verdicts import format_headline, format_verdict
from capmill.evaluation.results import Result, Table

SPECIAL_CHARACTERS = r"=1+1 \input{x} 5% a_b|c & #$^~<>"


def read_csv(path):
    with open(path.with_suffix(".csv"), newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def parse_markdown(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split(" | ")] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path, make_clips(6))


def test_each_form_has_deviations_the_best_in_bold_marks_and_titles(study):
    study.add("old", 29, 30, 31, validation=[20, 22, 24], title="AR-B")
    study.add("new", 49, 50, 51, validation=[10, 10, 10], title="Ours").add("one", 40)
    path = study.write_table()
    old, new, one = parse_markdown(path.with_suffix(".md").read_text())
    assert (old["Experiment"], old["Val. CIDEr"]) == ("AR-B", "**22.0** ± 2.0")
    assert [row["CIDEr"] for row in (old, new, one)] == ["30.0 ± 1.0", r"**50.0** ± 1.0\*", "40.0†"]
    assert (new["Baseline"], new["CIDEr gain"], one["Val. CIDEr"]) == ("AR-B", "+20.0", "")
    assert r"\textbf{50.0} $\pm$ 1.0$^{*}$" in path.with_suffix(".tex").read_text()
    row = read_csv(path)[1]
    expected = {"title": "Ours", "CIDEr": "50.0", "CIDEr deviation": "1.0", "CIDEr gain": "20.0"}
    assert (expected | {"validation CIDEr": "10.0"}).items() <= row.items()
    assert Table.read(path).rows[1].test.gain["CIDEr"] == pytest.approx(20)


def test_a_crossed_sweep_is_ranked_by_validation_and_never_by_test(study):
    study.add("base", 30)
    for beam, width, validation, test in [
        (1, 8, 5, 90),
        (1, 9, 7, 20),
        (2, 8, 7, 50),
        (2, 9, 6, 9),
    ]:
        swept = {"search.beam": beam, "network.width": width}
        study.add(f"s-{beam}-{width}", test, validation=[validation], sweep="s", swept=swept)
    path = study.write_table()
    rows = json.loads(path.read_text())["rows"]
    assert [row["rank"] for row in rows] == [None, 4, 1, 2, 3]
    assert [row["swept"] for row in rows if row["chosen"]] == [
        {"search.beam": 1, "network.width": 9}
    ]
    names = [row["Experiment"] for row in parse_markdown(path.with_suffix(".md").read_text())]
    ciders = [row["CIDEr"] for row in parse_markdown(path.with_suffix(".md").read_text())]
    assert ciders == ["**30.0**", "20.0†", "50.0†", "9.0†", "90.0†"]
    assert names == ["base", "s-1-9 (chosen)", "s-2-8", "s-2-9", "s-1-8"]
    assert [(r["chosen"], r["network.width"]) for r in read_csv(path)[:2]] == [
        ("", ""),
        ("yes", "9"),
    ]
    assert format_headline(study.build_comparison()).startswith(
        "base is best, with a test CIDEr of 30.0, which is 10.0 above s-1-9;"
    )


def test_a_sweep_without_validation_chooses_nothing(study):
    for value in (1, 2):
        study.add(f"s-{value}", value, sweep="s", swept={"search.beam": value})
    assert not any(row.chosen for row in Table.read(study.write_table()).rows)
    assert "has no chosen variant" in to_markdown(study.build_comparison())


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([30, 31], [50, 51], "20.0 above a; that lead is unlikely to be chance, over clips and"),
        ([30], [50, 51, 52], "but a has only one seed"),
        ([30], [50], "but each has only one seed"),
        ([10, 50], [12, 52], "2.0 above a; that lead could be chance (p\xa0=\xa00.9"),
        ([30], [30.01], "b and a are level at the top, with a test CIDEr of 30.0."),
        ([30], [[50] * 5], "30.0). b is scored on fewer clips, and not ranked."),
    ],
)
def test_the_headline(study, first, second, expected):
    assert expected in format_headline(study.add("a", *first).add("b", *second).build_comparison())


def test_a_verdict_names_the_row_that_has_one_seed(study):
    result = study.add("a", 30, title="AR-B").add("b", 50, 51, 52).build_comparison()
    assert format_verdict(result.rows[0], result) is None
    assert "but AR-B has only one seed" in format_verdict(result.rows[1], result)


def test_scores_of_meaning_are_tested_and_a_biased_row_is_marked(study):
    def mark_reranked(result):
        return result | {"meaning": result["meaning"] | {"chose_captions": True}}

    study.add("a", 30, 30, meaning=[39, 41]).add(
        "b", 30, 30, meaning=[60, 60], transform=mark_reranked
    )
    path = study.write_table()
    a, b = parse_markdown(text := path.with_suffix(".md").read_text())
    assert (a["SigLIP-S"], a["RefSigLIP-S"]) == ("40.0 ± 1.4", "20.0 ± 0.7")
    assert b["SigLIP-S"] == r"**60.0** ± 0.0\*‡" and "‡" not in b["CIDEr"] and "flattered" in text
    assert r"$^{*\ddagger}$" in path.with_suffix(".tex").read_text()
    assert [row["search used SigLIP"] for row in read_csv(path)] == ["", "yes"]
    assert Table.read(path).rows[1].meaning.test.gain["RefSigLIP-S"] == pytest.approx(10)


def test_titles_stay_text(study):
    path = study.add("a", 1, title=SPECIAL_CHARACTERS + "\n[x](y)").write_table()
    assert read_csv(path)[0]["title"].startswith("'=1+1")
    assert r"\textbackslash{}input\{x\} 5\% a\_b\textbar{}c" in to_latex(study.build_comparison())
    assert r"a\_b\|c \& #\$^\~\<> \[x](y) |" in to_markdown(study.build_comparison())


def test_the_latex_compiles(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    study = Study(tmp_path, make_clips(6), benchmark="msvd")
    study.add("rsfd", 30, 31, title=SPECIAL_CHARACTERS, is_shipped=True).add(
        "b", 20, 21, title="[é] λ×Δ"
    )
    code_points = [*range(0x600), *range(0x1E00, 0x2C00), 0x3008, 0x732B, 0xFB01, 0xFEFF, 0x1F600]
    for start in range(0, len(code_points), 500):
        study.add(f"u{start}", 1, title="".join(map(chr, code_points[start : start + 500])))
    study.add("c", 50, title="*", validation=[3], sweep="s", swept={"search.beam": 1}).write_table()
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{d_table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stdout.decode(errors="replace")[-2000:]


@pytest.mark.parametrize(
    ("scored", "is_shipped", "own", "others"),
    [(6, True, True, True), (6, False, False, True), (5, True, False, False)],
)
def test_published_figures_need_a_shipped_row_on_a_whole_standard_split(
    tmp_path, scored, is_shipped, own, others
):
    study = Study(tmp_path, make_clips(6), benchmark="msrvtt")
    text = to_markdown(study.add("rsfd", [30] * scored, is_shipped=is_shipped).build_comparison())
    assert ("53.1" in text, "SGN" in text) == (own, others)


def test_each_row_is_tested_once(study, monkeypatch):
    for number in range(12):
        study.add(f"r{number}", number)
    calls, compare = [], comparison.compare_runs
    monkeypatch.setattr(comparison, "compare_runs", lambda *runs: calls.append(1) or compare(*runs))
    study.write_table()
    assert len(calls) == 11


def test_results_of_the_first_release_open():
    paths = sorted((Path(__file__).parents[2] / "released/format1/results").glob("*.json"))
    assert paths
    for path in paths:
        result, stored = Result.read(path), json.loads(path.read_text())
        assert result.metrics == stored["metrics"] and result.validation is None
        assert result.data.splits["test"].clips == stored["data"]["splits"]["test"]["videos"]
        assert result.data.vocabulary.model_dump() == stored["data"]["vocabulary"]


def test_the_csv_starts_with_a_byte_order_mark(study):
    path = study.add("a", 1, title="é").write_table()
    assert path.with_suffix(".csv").read_bytes().startswith(b"\xef\xbb\xbfexperiment,title,")


def test_latex_has_commands_for_common_symbols(study):
    latex = to_latex(study.add("a", 1, title="n ≥ 3 ✓ e\u0301 猫").build_comparison())
    assert r"n $\geq$ 3 $\surd$ é \capmillchar{猫}{732B} &" in latex


def test_a_row_with_missing_clips_is_never_the_best(tmp_path):
    study = Study(tmp_path, make_clips(4)).add("a", 30).add("b", 40).add("part", [90, 90])
    rows = parse_markdown(to_markdown(study.build_comparison()))
    assert [row["CIDEr"] for row in rows] == ["30.0", "**40.0**", "90.0"]
    assert rows[2]["Experiment"] == "part (2 of 4 clips)"
    assert format_headline(study.build_comparison()).startswith("b is best")
    assert [row.name for row in study.build_comparison().featured] == ["a", "b", "part"]


def test_rows_with_equally_many_but_different_clips_have_no_best(study):
    study.add("a", [30, 30], validation=[10]).add("b", [40, 40], validation=[20])
    for path in (study.directory / "b/seed0").glob("*.json"):
        path.write_text(path.read_text().replace('"c01"', '"c02"').replace('"v1"', '"v2"'))
    assert "**" not in to_markdown(study.build_comparison())
    assert "none is named the best" in format_headline(study.build_comparison())
    assert "none is named the best" in study.write_report().read_text()
