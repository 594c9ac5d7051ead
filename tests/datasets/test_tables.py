import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from capmill.datasets.listing import list_corpus
from capmill.runtime.errors import CapmillError
from capmill.settings.dataset import Annotations

ROWS = [
    ("007", "A café, at night", "train"),
    ("1e3", "a dog", "val"),
    ("NA", 'a "big" cat', "test"),
    ("007", "a bar", "train"),
]
EXPECTED = [
    ("007", "train", ["A café, at night", "a bar"]),
    ("1e3", "val", ["a dog"]),
    ("NA", "test", ['a "big" cat']),
]
CSV = 'video,caption,split\n007,"A café, at night",train\n1e3,a dog,val\nNA,"a ""big"" cat",test\n007,a bar,train\n'


def read_clips(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = list_corpus(Annotations(captions=(str(path),), **settings), [])
    return [(clip.id, clip.split, clip.captions) for clip in corpus.clips]


def join_rows(separator, header=("video", "caption", "split")):
    return "\n".join(separator.join(row) for row in [header, *ROWS])


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        join_rows("\t").encode("utf-16"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        join_rows(";"),
        join_rows(" | "),
        "sep=;\n" + join_rows(";"),
        "My clips, 2026\n\n" + CSV.replace("\n", "\n\n,,\n"),
        "Captions\n" + join_rows(";", ("Video ID", "SENTENCE", "Subset")),
        CSV.replace("train", "Training").replace("val", "DEV").replace(",test", ", Test set "),
        CSV.replace("a bar,train", "a bar,") + "video,caption,split\n",
        CSV.replace("\n", ",,\n"),
        CSV.replace("\n", ",sport\n").replace("caption,split,sport", "text,split,label"),
        CSV.replace("at night", "at\nnight"),
        CSV.replace("a dog", "\x1b[1;32ma dog\x1b[0m"),
        'id,file_name,caption 1,caption 2,set\n1,007,"A café, at night",a bar,train\n2,1e3,a dog,,val\n3,NA,a "big" cat,,test',
    ],
)
@pytest.mark.parametrize("extension", ["csv", "TXT"])
def test_every_table_format_gives_the_same_clips(tmp_path, content, extension):
    assert read_clips(tmp_path / f"table.{extension}", content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.encode("cp1252"), "not UTF-8 .see line 2"),
        (CSV.replace('"A café, at night"', "A café, at night"), "row 2: more cells"),
        (CSV.replace("a dog", '"a dog'), "quote"),
        ('video,caption\na,"a dog\nb,a cat\nc,a cow\n', "quote"),
        (CSV.replace("val", "holdout"), "row 3: 'holdout' is not a split"),
        (CSV.replace("1e3", ""), "row 3: the caption has no video"),
        (
            CSV.replace("video,caption", "Datei,Beschreibung"),
            "columns: {video: Datei, caption: Beschreibung}",
        ),
        ("video,path,caption\na,b.mp4,a dog", "more than one column"),
        ("", "empty"),
        ("video,caption\n", "no captions"),
    ],
)
def test_invalid_tables_raise(tmp_path, content, message):
    with pytest.raises(CapmillError, match=message):
        read_clips(tmp_path / "table.csv", content)


def test_the_columns_setting_maps_unknown_names(tmp_path):
    content = CSV.replace("video,caption,split", "Datei,Beschreibung,Teil")
    assert (
        read_clips(
            tmp_path / "a.csv",
            content,
            columns={"video": "datei", "caption": "Beschreibung", "split": "Teil"},
        )
        == EXPECTED
    )


def test_json_rows_and_lines(tmp_path):
    rows = [dict(zip(("Video", "caption", "split"), row, strict=True)) for row in ROWS]
    assert read_clips(tmp_path / "a.json", json.dumps(rows)) == EXPECTED
    assert (
        read_clips(
            tmp_path / "a.jsonl", "\r\n\r\n".join(map(json.dumps, rows)).replace('"1e3"', "1e3")
        )
        == EXPECTED
    )
    assert read_clips(tmp_path / "b.json", '{"a": ["x y", "z"], "b": "w"}') == [
        ("a", None, ["x y", "z"]),
        ("b", None, ["w"]),
    ]


def test_vatex(tmp_path):
    for name, video in (
        ("vatex_training_v1.0.json", "a_000001_000011"),
        ("vatex_validation_v1.0.json", "b_000001_000011"),
    ):
        (tmp_path / name).write_text(
            json.dumps([{"videoID": video, "enCap": ["a dog", "a cat"], "chCap": ["一只狗"]}])
        )
    assert [row[1:] for row in read_clips(tmp_path)] == [
        ("train", ["a dog", "a cat"]),
        ("val", ["a dog", "a cat"]),
    ]
    assert read_clips(tmp_path, columns={"caption": "chCap"})[0][2] == ["一只狗"]


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [
        ["video", "caption", "split"],
        ["a", "a cat", "train"],
        [None, "a kitten"],
        ["b", "a dog"],
        [],
        ["c", "a cow", "test"],
    ]:
        workbook.active.append(row)
    for cells in ["A2:A3", "C2:C5", "A4:A5", "B4:B5", "E1:E9"]:
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "a.xlsx")
    assert read_clips(tmp_path / "a.xlsx") == [
        ("a", "train", ["a cat", "a kitten"]),
        ("b", "train", ["a dog"]),
        ("c", "test", ["a cow"]),
    ]


def test_spreadsheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Clips")
    for row in [
        ["Our clips"],
        [],
        [None, "Video", "Caption", "Split"],
        *([None, *row] for row in ROWS),
        [None, 12, "a cow", "test"],
    ]:
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_clips(tmp_path / "a.xlsx") == sorted([*EXPECTED, ("12", "test", ["a cow"])])
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(CapmillError, match="sheet: Clips"):
        read_clips(tmp_path / "a.xlsx")
    assert len(read_clips(tmp_path / "a.xlsx", sheet="clips")) == 4


def load_corpus(path, content, **settings):
    path.write_text(content)
    return list_corpus(Annotations(captions=(str(path),), **settings), [])


def test_only_one_family_of_columns_holds_the_captions(tmp_path):
    path = tmp_path / "a.csv"
    corpus = load_corpus(path, "video,caption,description,reference\na,a dog,my pet,http://x.org/1")
    assert corpus.clips[0].captions == ["a dog"]
    assert corpus.readings[0].ignored == ["description", "reference"]
    assert "not from description" in corpus.problems[0].message
    with pytest.raises(CapmillError, match="could hold the captions: text, description"):
        read_clips(path, "video,text,description\na,a dog,my pet")
    assert read_clips(path, columns={"caption": ["text", "description"]})[0][2] == [
        "a dog",
        "my pet",
    ]
    assert read_clips(path, "video,prediction,reference\na,a cat,a dog")[0][2] == ["a dog"]


def test_the_hint_names_no_column_of_numbers(tmp_path):
    path = tmp_path / "a.csv"
    with pytest.raises(CapmillError, match="video: video, caption: blurb"):
        read_clips(path, "id,video,fps,blurb\n0,a,25,a dog runs")
    with pytest.raises(CapmillError, match="'id' holds numbers"):
        read_clips(path, columns={"caption": "id"})


def test_mixed_languages_need_the_language_setting(tmp_path):
    path = tmp_path / "a.csv"
    with pytest.raises(CapmillError, match="several languages: de, en"):
        read_clips(path, "video,language,caption\na,en,a dog\na,de,ein Hund")
    assert read_clips(path, language="DE")[0][2] == ["ein Hund"]
    assert read_clips(path, language=["de", "en"])[0][2] == ["a dog", "ein Hund"]
    with pytest.raises(CapmillError, match="no captions in the language fr"):
        read_clips(path, language="fr")


def test_a_seeded_split_reads_no_split_column(tmp_path):
    assert read_clips(tmp_path / "a.csv", "video,caption,phase\na,a dog,val_1", split="seeded") == [
        ("a", None, ["a dog"])
    ]


def format_single_cell(cell):
    return 'video,caption\na,"' + cell.replace('"', '""') + '"'


@pytest.mark.parametrize(
    "cell",
    [
        """["a dog's ball", 'a, b']""",
        """["a dog's ball"\n 'a, b']""",
        """("a dog's ball", 'a, b')""",
        """["a dog\\u0027s ball", null, "a, b"]""",
        """{"text": ["a dog's ball", "a, b"]}""",
        """[{'caption': "a dog's ball"}, {'caption': 'a, b'}]""",
    ],
)
def test_a_list_in_a_cell(tmp_path, cell):
    assert read_clips(tmp_path / "a.csv", format_single_cell(cell))[0][2] == [
        "a dog's ball",
        "a, b",
    ]


@pytest.mark.parametrize("cell", ["[music] a dog [barks]", "(slowly) a dog", "a dog; it runs"])
def test_text_that_is_no_list(tmp_path, cell):
    assert read_clips(tmp_path / "a.csv", format_single_cell(cell))[0][2] == [cell]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("['a dog', 'a c", "row 2: the caption starts like a list"),
        ('{"en": "a dog", "de": "ein Hund"}', "must be text"),
        ("[" * 5000 + "'a'" + "]" * 5000, "starts like a list"),
        ("A dog.;A cat.", 'caption_separator: ";"'),
        ("a dog | a cat", "caption_separator"),
    ],
    ids=range(5),
)
def test_ambiguous_cells_raise(tmp_path, cell, message):
    with pytest.raises(CapmillError, match=message):
        read_clips(tmp_path / "a.csv", format_single_cell(cell))


def test_caption_separator_resolves_an_ambiguous_cell(tmp_path):
    path, content = tmp_path / "a.csv", format_single_cell("A dog.;A cat.")
    assert read_clips(path, content, caption_separator=";")[0][2] == ["A dog.", "A cat."]
    assert read_clips(path, caption_separator="")[0][2] == ["A dog.;A cat."]


def test_conversations(tmp_path):
    path = tmp_path / "a.json"
    turns = [{"from": "human", "value": "<video>\nDescribe it."}, {"from": "gpt", "value": "a dog"}]
    messages = [
        {"role": "user", "content": [{"type": "video"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "a dog"}]},
    ]
    for row in ({"video": "a", "conversations": turns}, {"videos": ["a"], "messages": messages}):
        assert read_clips(path, json.dumps([row | {"id": 0}])) == [("a", None, ["a dog"])]
    with pytest.raises(CapmillError, match="has 2 answers"):
        read_clips(path, json.dumps([{"video": "a", "conversations": turns * 2}]))


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    rows = [
        {"video": {"bytes": b"\0\xff", "path": video}, "caption": captions, "split": split}
        for video, split, captions in EXPECTED
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    assert read_clips(path) == EXPECTED
    with pytest.raises(CapmillError, match="as Parquet"):
        read_clips(path, "video,caption")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ('{"a": "a dog", "a": "a cat"}', "'a' twice"),
        (
            '{"a": {"title": "My pet", "url": "http://x.org"}}',
            "no header with the column 'caption'",
        ),
    ],
    ids=range(3),
)
def test_invalid_json_raises(tmp_path, content, message):
    with pytest.raises(CapmillError, match=message):
        read_clips(tmp_path / "a.json", content)


def test_the_cell_limit_is_checked_before_allocation(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active.append(["video", "caption"])
    workbook.active.append(["a", "a dog"])
    workbook.active["XFD1048576"].number_format = "0.0"  # formatted, but empty
    workbook.save(tmp_path / "a.xlsx")
    assert read_clips(tmp_path / "a.xlsx") == [("a", None, ["a dog"])]
    workbook.active["XFD1048576"] = "x"
    workbook.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr(
            "content.xml",
            '<table:table><table:table-row table:number-rows-repeated="9999"/><table:table-row>'
            '<table:table-cell table:number-columns-repeated="999"/>'
            '<table:table-cell office:value-type="string"/></table:table-row></table:table>',
        )
    monkeypatch.delattr("capmill.datasets.layouts.spreadsheet.CalamineWorkbook")
    for name, cells in (("a.xlsx", 16_384 * 1_048_576), ("a.ods", 10_000 * 1000)):
        with pytest.raises(CapmillError, match=f"spans {cells:,} cells"):
            read_clips(tmp_path / name)
