"""Rows from CSV, TSV and workbooks, as people save them."""

import csv
import datetime
import io
import random

import pytest

from fireside.cli.inputs import workbook as workbook_module
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import InvalidRequest
from tests.support.documents import workbook

HEADER = ["id", "name", "review"]
RECORDS = [
    ["1", "Zoë", "Loved it, truly"],
    ["2", "Bob", 'Broke\nin a "day"'],
    ["3", "José", "a; b"],
]
CLEAN = [dict(zip(HEADER, record, strict=True)) for record in RECORDS]


@pytest.fixture
def rows(tmp_path):
    def read(data, name="t.csv", names=(), **dialect):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(Rows(tmp_path / name, Dialect(**dialect), "prompt", names))

    return read


@pytest.fixture
def read(rows):
    return lambda *args, **options: [row.fields for row in rows(*args, **options)]


def test_a_table_is_the_same_however_it_is_saved(read):
    chance = random.Random(4)
    titles = [[], [["Reviews"]], [["Reviews, 2024"], []], [["Source:", "shop"], []], [[], []]]
    for _ in range(150):
        grid = [*chance.choice(titles), HEADER]
        for record in RECORDS:
            grid += [*chance.choice([[], [], [[]], [["", "", ""]]]), record]
        if chance.random() < 0.3:
            grid = [row + [""] * (4 - len(row)) for row in grid]
        if chance.random() < 0.15:
            assert read(workbook(Data=grid), "t.xlsx") == CLEAN, grid
            continue
        csv.writer(
            text := io.StringIO(),
            delimiter=chance.choice(",;\t|"),
            lineterminator=chance.choice(["\n", "\r\n"]),
            quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        ).writerows(grid)
        data = text.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        assert read(data, chance.choice(["t.csv", "T.CSV"])) == CLEAN, data


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("name;price\nTea;1,5\nCake;2,5\n", {"name": "Tea", "price": "1,5"}),
        ("sep=;\na;b\nx,y;z\n", {"a": "x,y", "b": "z"}),
        ('a, b\nx, "y, z"\n', {"a": "x", "b": "y, z"}),
        (",a,b\n0,x,y\n1,z,w\n", {"A_2": "0", "a": "x", "b": "y"}),
        (",text\n0,x\n1,z\n", {"A": "0", "text": "x"}),
        ("a,A,b\nx,y,z\n", {"a": "x", "A_2": "y", "b": "z"}),
        ("a,b,c\nx\nx,y,z\n", {"a": "x", "b": "", "c": ""}),
        ("land,2023,2024\nx,1,2\n", {"land": "x", "2023": "1", "2024": "2"}),
        ("Who,,Score,\nid,name,a,b\n1,x,2,3\n", {"id": "1", "name": "x", "a": "2", "b": "3"}),
        ('a\tb\n"Big" one\tx, y\n', {"a": '"Big" one', "b": "x, y"}),
        ("review\nGood\nBad\n", {"review": "Good"}),
        ("Name:,Mood:\nAda,good\nBob,bad\n", {"Name:": "Ada", "Mood:": "good"}),
        ("Name a long river\nName a hill\n", {"A": "Name a long river"}),
        (
            "Why did you buy it?,Age\nIt was cheap,3\n",
            {"Why did you buy it?": "It was cheap", "Age": "3"},
        ),
    ],
)
def test_the_first_record_of_an_odd_table(read, text, first):
    assert read(text)[0] == first


@pytest.mark.parametrize(
    ("text", "message", "dialect", "first"),
    [
        ("1,x\n2,y\n", "no header.*holds a number", {"header_row": 0}, {"A": "1", "B": "x"}),
        ("Shop,North\n\nname,age\nx,3\n", "row 1 .* or in row 3", {"header_row": 3}, None),
        ("Reviews\n\nreview\nx\ny\n", "row 1 .* or in row 3", {"header_row": 3}, {"review": "x"}),
        ("a,,c,d\nw,x,y,z\nw,x,y,z\n", "row 1 .* or in row 2", {"header_row": 1}, None),
        (
            "review\nGood, I love it\nBad, it broke\n",
            "row 1 .* or in row 2",
            {"separator": "|"},
            None,
        ),
        ('a,b\nx,"y\nz,w\n', "line 2 .* opens a quote", {"format": "lines"}, {"prompt": "a,b"}),
        ("a,b\n", "a header and no rows", {"header_row": 0}, {"A": "a", "B": "b"}),
    ],
)
def test_a_doubt_is_named_and_an_option_settles_it(read, text, message, dialect, first):
    with pytest.raises(InvalidRequest, match=message):
        read(text)
    settled = read(text, **dialect)
    assert (
        settled[0] == first
        if first
        else len(settled) == text.count("\n") - 1 - 2 * ("\n\n" in text)
    )


def test_the_names_in_the_prompt_settle_a_doubt_too(read):
    assert read("Shop,North\n\nname,age\nx,3\n", names=["Age"]) == [{"name": "x", "age": "3"}]
    assert read("Did you like it?\nYes\n", names=["Did you like it?"]) == [
        {"Did you like it?": "Yes"}
    ]
    assert read("a,b\n1,x\n\n2,prompt\n")[0] == {"a": "1", "b": "x"}
    assert read("a;b\nx;y\n", "t.txt", names=["b"]) == [{"a": "x", "b": "y"}]


def test_a_bad_record_spoils_no_other(rows):
    found = rows('a,b\nx,y\nx,y,z\n"x"y,z\nx,\0\nx,y\n')
    assert found[0].fields == found[4].fields == {"a": "x", "b": "y"}
    for row, words in zip(
        found[1:4], ["3 cells", "row 4 has a stray quote", "binary"], strict=True
    ):
        assert words in row.problem


def test_a_workbooks_cells_read_as_they_are_shown(read):
    day, moment = datetime.datetime(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30)
    cells = [12, 0.1 + 0.2, 4006381333931, True, day, moment, None, "007"]
    [row] = read(workbook(Data=[[], [None, *"abcdefgh"], [None, *cells]]), "t.xlsx", header_row=2)
    shown = ["12", "0.3", "4006381333931", "TRUE", "2024-02-01", "2024-02-01 09:30:00", "", "007"]
    assert list(row.values()) == shown


def test_the_sheet_is_chosen_and_named(read, capsys):
    data = workbook(Notes=[["Read me"]], One=[["a", "b"], [1, 2]], Two=[["c"], [3]])
    assert read(data, "t.xlsx") == [{"a": "1", "b": "2"}]
    assert "the sheet One is read; --sheet picks another (Notes, Two)" in capsys.readouterr().err
    assert read(data, "t.xlsx", names=["c"]) == read(data, "t", sheet="two") == [{"c": "3"}]
    with pytest.raises(InvalidRequest, match="its sheets are Notes, One, Two"):
        read(data, "t.xlsx", sheet="Three")


def test_a_workbook_that_is_damaged_or_too_large_is_refused(read, monkeypatch):
    data = workbook(Data=[HEADER, *RECORDS])
    for damaged in data[:-100], b"a,b\n1,2\n":
        with pytest.raises(InvalidRequest, match="cannot be read as a workbook"):
            read(damaged, "t.xlsx")
    monkeypatch.setattr(workbook_module, "MAX_UNPACKED_BYTES", len(data))
    with pytest.raises(InvalidRequest, match="unpacks to"):
        read(data, "t.xlsx")


def test_one_column_is_not_split_at_marks_in_its_text(read):
    assert read("Text\na; b\nc; d\n", names=["text"]) == [{"Text": "a; b"}, {"Text": "c; d"}]
