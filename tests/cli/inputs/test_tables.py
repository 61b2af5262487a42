"""Rows from CSV, TSV and workbooks, as people save them."""

import csv
import io
import random
import re
from collections import Counter

import pytest

from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import InvalidRequest
from tests.support.documents import workbook

TABLES = 1500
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
    rng = random.Random(4)
    titles = [[], [["Reviews"]], [["Reviews, 2024"], []], [["Source:", "shop"], []], [[], []]]
    for _ in range(150):
        grid = [*rng.choice(titles), HEADER]
        for record in RECORDS:
            grid += [*rng.choice([[], [], [[]], [["", "", ""]]]), record]
        if rng.random() < 0.3:
            grid = [row + [""] * (4 - len(row)) for row in grid]
        if rng.random() < 0.15:
            assert read(workbook(Data=grid), "t.xlsx") == CLEAN, grid
            continue
        csv.writer(
            text := io.StringIO(),
            delimiter=rng.choice(",;\t|"),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        ).writerows(grid)
        data = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]))
        assert read(data, rng.choice(["t.csv", "T.CSV"])) == CLEAN, data


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("name;price\nTea;1,5\nCake;2,5\n", {"name": "Tea", "price": "1,5"}),
        ("sep=;\na;b\nx,y;z\n", {"a": "x,y", "b": "z"}),
        ('a, b\nx, "y, z"\n', {"a": "x", "b": "y, z"}),
        (",a,b\n0,x,y\n1,z,w\n", {"A_2": "0", "a": "x", "b": "y"}),
        (",text\n0,x\n1,z\n", {"A": "0", "text": "x"}),
        ("a,A,id\nx,y,z\n", {"a": "x", "A": "y", "id": "z"}),
        ("a,b,c\nx\nx,y,z\n", {"a": "x", "b": "", "c": ""}),
        ("land,2023,2024\nx,1,2\n", {"land": "x", "2023": "1", "2024": "2"}),
        ("Name,City\nAda,London\n", {"Name": "Ada", "City": "London"}),
        ('a\tb\n"Big" one\tx, y\n', {"a": '"Big" one', "b": "x, y"}),
        ("review\nGood\nBad\n", {"review": "Good"}),
        ("Name:,Mood:\nAda,good\nBob,bad\n", {"Name:": "Ada", "Mood:": "good"}),
        ("a,a,b\nx,y,z\n", {"a": "x", "a_2": "y", "b": "z"}),
        ("Reviews\nname,mood\nAda,good\n", {"name": "Ada", "mood": "good"}),
        ("Report\nMade by:,Ada\n\nname,age\nBob,3\n", {"name": "Bob", "age": "3"}),
        ("Reviews, 2024\nname,mood\nAda,good\n", {"name": "Ada", "mood": "good"}),
        ("First name,Home town\nAda,London\n", {"First name": "Ada", "Home town": "London"}),
        ("# by Ada, today\na,b,c\nx,y,z\n", {"a": "x", "b": "y", "c": "z"}),
        ("Prices, 2024\n\nname;price\nTea;1,5\nCake;2,5\n", {"name": "Tea", "price": "1,5"}),
        ("name;price, EUR\nTea;1,5\n", {"name": "Tea", "price, EUR": "1,5"}),
        (
            "Order no.,Reason for return\n7,It was too small\n",
            {"Order no.": "7", "Reason for return": "It was too small"},
        ),
        ("review\nGood, fast\nBad\nFine\nSlow\n", {"review": "Good, fast"}),
        ("```csv\nreview\nGood\n```\n", {"review": "Good"}),
        (
            'n,code\n1,"def f(a,b):\n  return g(a,b)"\n',
            {"n": "1", "code": "def f(a,b):\n  return g(a,b)"},
        ),
        (' a ,b,c\n  x ,"    return x",\t\n', {"a": "  x ", "b": "    return x", "c": "\t"}),
        ('a\tb\n"Never again"\tx\nA 27" screen\ty\n', {"a": '"Never again"', "b": "x"}),
        (
            "Why did you buy it?,Age\nIt was cheap,3\n",
            {"Why did you buy it?": "It was cheap", "Age": "3"},
        ),
    ],
)
def test_the_first_record_of_an_unusual_table_is_found(read, text, first):
    assert read(text)[0] == first


@pytest.mark.parametrize(
    ("text", "message", "dialect", "first"),
    [
        ("1,x\n2,y\n", "no header", {"header_row": 0}, ["1", "x"]),
        ("Ada,Great product and fast delivery.\nBob,Bad\n", "no header", {"header_row": 0}, None),
        ("Ada,Good\nBob,Bad\nCy,Good\n", "no header", {"header_row": 0}, None),
        ("Ada,Loved it\nBob,Bad\n", "no header", {"header_row": 0}, None),
        ("Ada,good\nBob,bad\n", "no header", {"header_row": 0}, None),
        ("Good,Great.\nBad,Awful.\n", "no header", {"header_row": 0}, None),
        (
            "a,b,c\n1,2,3\n\nw,x,y,z\n" + "1,2,3,4\n" * 2,
            "row 1 .* row 4",
            {"header_row": 4},
            [*"1234"],
        ),
        ("Ada,unknown,Fine product.\nBob,3,Bad\n", "no header", {"header_row": 0}, None),
        ("Ada,London\nBob,Paris\n", "no header", {"header_row": 0}, None),
        ("Ada,NA\nBob,34\nCy,7\n", "no header", {"header_row": 0}, None),
        ("Wrong zip code\nLate\n", "no header", {"header_row": 0}, None),
        (
            "Said,\nSlow,\nLate,Total\nWet,6\nGood,\nFine,\n",
            "row 1 .* row 3",
            {"header_row": 1},
            ["Slow", ""],
        ),
        (
            "Feedback,\nSlow,\nLate,Total\nWet,6\n",
            "row 1 .* row 3",
            {"header_row": 1},
            ["Slow", ""],
        ),
        (
            "Customer,Acme,\nMade by,Ada,\nid,name,n\n1,x,2\n",
            "row 1 .* row 3",
            {"header_row": 3},
            [*"1x2"],
        ),
        ("hund,dog\nkatze,cat\n", "no header", {"header_row": 0}, None),
        (
            "Question:,Answer\nWhy?,So\nWho?,Ada\n",
            "row 1 .* row 2",
            {"header_row": 1},
            ["Why?", "So"],
        ),
        ("Who,,Score,\nid,name,a,b\n1,x,2,3\n", "row 1 .* row 2", {"header_row": 2}, [*"1x23"]),
        ("Ada,a@b.org\nBob,b@b.org\n", "no header", {"header_row": 0}, None),
        ("Tea,2024-02-01\nJam,2024-03-01\n", "no header", {"header_row": 0}, None),
        ("Tea,2023\nJam,2024\n", "no header", {"header_row": 0}, None),
        ("Name a long river\nName a hill\n", "no header", {"header_row": 0}, None),
        ("Who is it?\nWhy?\n", "no header", {"header_row": 0}, None),
        ("Reviews\n\n1,x\n2,y\n", "row 1 .* row 3", {"header_row": 1, "separator": "|"}, ["1,x"]),
        ("name,\nAda,good\nBob,bad\n", "row 1 .* or in row 2", {"header_row": 1}, ["Ada", "good"]),
        (
            "name,\n\nAda,good\n\nBob,bad\n",
            "row 1 .* or in row 3",
            {"header_row": 1},
            ["Ada", "good"],
        ),
        (
            "name,,\nAda,x,y\nBob,z,w\n",
            "row 1 .* or in row 2",
            {"header_row": 1},
            ["Ada", "x", "y"],
        ),
        ("p,,c,d\ns,t,u,v\nw,x,y,z\n", "no header", {"header_row": 1}, [*"stuv"]),
        ("Shop,North\n\nname,age\nx,3\n", "row 1 .* or in row 3", {"header_row": 3}, ["x", "3"]),
        ("Reviews\n\nreview\nx\ny\n", "row 1 .* or in row 3", {"header_row": 3}, ["x"]),
        (
            "review\nGood, fast\nBad, slow\n",
            "row 1 .* or in row 2",
            {"header_row": 1},
            ["Good, fast"],
        ),
        ("name|b;id\nx|y;z\n", "';' or '[|]'", {"separator": ";"}, ["x|y", "z"]),
        ('a,b\nx,"y\nz,w\n', "line 2 .* opens a quote", {"quotes": False}, ["x", '"y']),
        ('a,b\nx,"y\nz,w"\n', "lines 2 to 3", {"quotes": True}, ["x", "y\nz,w"]),
        ("a,b\n", "a header and no rows", {"header_row": 0}, ["a", "b"]),
    ],
)
def test_an_ambiguous_table_is_refused_and_the_suggested_option_reads_it(
    read, text, message, dialect, first
):
    with pytest.raises(InvalidRequest, match=message) as caught:
        read(text)
    assert next(iter(dialect)).replace("_", "-") in caught.value.hint
    assert list(read(text, **dialect)[0].values()) == (first or text.split("\n")[0].split(","))


@pytest.mark.parametrize(
    ("name", "row"), [("t.tsv", "{}\t{}"), ("t.csv", "{},{}"), ("t.csv", "{1}")]
)
def test_two_stray_quotes_never_join_the_rows_between_them(read, name, row):
    texts = ['"Never again', *["Fine"] * 97, 'A screen of 27"', "Good"]
    text = "\n".join([row.format("id", "text"), *(row.format(*each) for each in enumerate(texts))])
    with pytest.raises(InvalidRequest, match=r"quote on line 2 .* lines 2 to 100"):
        read(text, name)
    assert [each["text"] for each in read(text, name, quotes=False)] == texts


def is_as_a_program_quotes(text, separator):
    cell = rf'(?:"(?:[^"]|"")*"|[^"{separator}\n]*)'
    return re.fullmatch(rf"(?:{cell}(?:[{separator}]{cell})*\n)*", text)


def test_random_tables_lose_no_record_and_clean_ones_are_not_refused(rows):
    rng = random.Random(7)
    pieces = ["good", "a day", ", ", "; ", "|", '"', '27"', "  ", "é", "\n", "\t", "#", ":"]
    columns = {
        "name": lambda: rng.choice(["Ada", "Bob", "Cy Young", "Dee", "Eve"]),
        "text": lambda: (
            "".join([*rng.choices(pieces, k=rng.randint(0, 5)), "it"]) + rng.choice(["", '"'])
        ),
        "note": lambda: rng.choice(["", "", "late", "Call me back"]),
        "n": lambda: str(rng.randint(1, 999)),
    }
    outcomes = Counter()
    for _ in range(TABLES):
        header = [*rng.sample(["name", "note", "n"], rng.randint(1, 3)), "text"]
        rng.shuffle(header)
        records = [[columns[name]() for name in header] for _ in range(rng.randint(2, 8))]
        separator, is_quoted = rng.choice(",;\t|"), rng.random() < 0.6
        if not is_quoted:
            # A program that does not quote takes out what would break its rows.
            breaks = f"[{separator}\n]"
            records = [[re.sub(breaks, "", cell) for cell in record] for record in records]
        titles = list(header)
        flaw = rng.choice(["", "", "", "no header", "unnamed column"])
        if flaw == "unnamed column":
            titles[rng.randrange(len(titles))] = ""
        title = rng.choice([[], [], [["Reviews"]], [["Reviews"], ["By:", "Ada"], []]])
        grid = [*title, *([] if flaw == "no header" else [titles]), *records]
        if is_quoted:
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerows(grid)
            text = file.getvalue()
        else:
            text = "".join(separator.join(row) + "\n" for row in grid)
        opens_quote = not is_quoted and any(cell[:1] == '"' for row in records for cell in row)
        names = rng.choice([[], ["text"]]) if "text" in titles and flaw != "no header" else []
        try:
            found = rows(text, names=names)
        except InvalidRequest:
            hides_row = any("\n" in cell and separator in cell for row in records for cell in row)
            assert flaw or opens_quote or hides_row, (names, text)
            outcomes["refused"] += 1
            continue
        outcomes["read"] += 1
        # These very bytes are also a sound table, in which a cell holds lines of prose.
        is_prose = separator != "\t" and f"{separator} " in text
        if opens_quote and is_prose and is_as_a_program_quotes(text, separator):
            continue
        assert len(found) == len(records), text
        if any(row.problem for row in found):
            assert flaw or opens_quote, text
        elif not opens_quote:
            cells = [list(filter(None, row.fields.values())) for row in found]
            assert cells == [list(filter(None, record)) for record in records], text
    assert min(outcomes["read"], outcomes["refused"]) > TABLES / 10


def test_column_names_in_the_prompt_identify_the_header(read):
    assert read("Shop,North\n\nname,age\nx,3\n", names=["Age"]) == [{"name": "x", "age": "3"}]
    assert read("Did you like it?\nYes\n", names=["Did you like it?"]) == [
        {"Did you like it?": "Yes"}
    ]
    assert read("a,b\n1,x\n\n2,prompt\n")[0] == {"a": "1", "b": "x"}
    assert read("name,\nAda,good\n", names=["name"]) == [{"name": "Ada", "B": "good"}]
    assert read("Review\n\nid,review\n1,x\n", names=["review"]) == [{"id": "1", "review": "x"}]
    assert read("kind,body\nprompt,Hi\nreply,Ho\n")[0] == {"kind": "prompt", "body": "Hi"}


def test_a_name_in_two_header_rows_is_still_ambiguous(read):
    with pytest.raises(InvalidRequest, match=r"row 1 .* or in row 2"):
        read("Name,Score,\nName,Math,Art\nAda,1,2\n", names=["Name"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Export\nNote,All tickets\nOwner,Ada\n\nid,owner,note\n1,Bo,Fire\n", "row 2 .* row 5"),
        ("Food,Note,Service,Note\n1,a,2,b\n", "2 columns called Note"),
        ("city,note\nRome,a\nBonn,b\nNote,City\nc,Oslo\n", "second header in row 4"),
        ("id\tnote\tn\n1\tSlow\nand dear\t1\n2\tNice\t5\n", "one record with a line break"),
    ],
)
def test_a_named_column_is_never_read_from_other_cells(read, text, message):
    with pytest.raises(InvalidRequest, match=message):
        read(text, names=["note"])


def test_a_comma_in_a_number_does_not_shift_cells_into_an_empty_last_column(rows):
    found = rows("id,text,n,note\n1,Slow,1,\n2,Costs 1,200,5,\n3,Fine,2,\n")
    assert [bool(row.problem) for row in found] == [False, True, False]
    assert not any(row.problem for row in rows("id,text\n1,Slow,\n2,Fine,\n"))


def test_a_cell_that_says_prompt_does_not_choose_the_sheet(read):
    data = workbook(Settings=[["Prompt", "Hi"], ["Model", "m"]], Data=[["review", "n"], ["Ok", 1]])
    with pytest.raises(InvalidRequest, match="more than one sheet"):
        read(data, "t.xlsx")


def test_text_with_no_suffix_is_a_table_if_it_names_its_columns(read):
    assert read("Shop\n\na;b\nx;y\n", "t.txt", names=["b"]) == [{"a": "x", "b": "y"}]
    assert read("id\tprompt\n1\tHi\n", "t.txt") == [{"id": "1", "prompt": "Hi"}]
    assert len(read("Be brief, prompt, kind\nHi, you, there\n", "t.txt")) == 2
    for text in "name,mood\nAda,good\n", "prompt\nHi\n":
        with pytest.raises(InvalidRequest, match="may be a header or a row"):
            read(text, "t.txt")
        assert [len(read(text, "t.txt", format=kind)) for kind in ("csv", "lines")] == [1, 2]


def test_a_sheet_has_no_short_rows_and_no_long_ones(read):
    with pytest.raises(InvalidRequest, match=r"row 1 .* or in row 2"):
        read(workbook(Data=[["name"], ["Ada", "good"], ["Bob", "bad"]]), "t.xlsx")
    grid = [["a", "b"], [1, 2], [3, 4], [5, 6, "late"]]
    assert read(workbook(Data=grid), "t.xlsx")[2] == {"a": "5", "b": "6", "C": "late"}


def test_a_bad_record_fails_alone(rows):
    found = rows('a,b\nx,y\nx,y,z\n"x"y,z\nx,\0\nWell, yes,\nx,y\n')
    assert found[0].fields == found[-1].fields == {"a": "x", "b": "y"}
    problems = ["3 cells", "row 4 has a stray quote", "binary", "3 cells"]
    for row, words in zip(found[1:-1], problems, strict=True):
        assert words in row.problem
    assert found[2].fields == {"a": '"x"y', "b": "z"}


def test_a_single_column_is_not_split_at_punctuation(read):
    assert read("Text\na; b\nc,d\n", names=["text"]) == [{"Text": "a; b"}, {"Text": "c,d"}]
