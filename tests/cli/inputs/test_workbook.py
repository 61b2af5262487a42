"""Rows from workbooks, as their sheets show them."""

import io
import random

import openpyxl
import pytest
import xlsxwriter

from fireside.cli.inputs import workbook as workbook_module
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.spreadsheet import workbook as documents_module
from tests.support.documents import archive, workbook
from tests.support.workbooks import (
    Formatted,
    edited,
    ods,
    ods_cell,
    ods_row,
    ods_table,
    saved,
    xls,
    xlsx,
)

both_excels = pytest.mark.parametrize("family", [xlsx, xls])
TABLE = [["name", "age"], ["Ada", 36]]
RECORD = {"name": "Ada", "age": "36"}


@pytest.fixture
def rows(tmp_path):
    def read(data, names=(), name="t", **dialect):
        (tmp_path / name).write_bytes(data)
        return list(Rows(tmp_path / name, Dialect(**dialect), "prompt", names))

    return read


@pytest.fixture
def read(rows):
    def fields(*args, **options):
        found = rows(*args, **options)
        assert not any(row.problem for row in found)
        return [row.fields for row in found]

    return fields


@pytest.fixture
def grid(read):
    return lambda data: [list(fields.values()) for fields in read(data, header_row=0)]


@both_excels
def test_cells_are_read_as_they_are_shown(grid, family):
    cells = {
        "12.50%": Formatted(0.125, "0.00%"),
        "02134": Formatted(2134, "00000"),
        "1,234.50 €": Formatted(1234.5, "#,##0.00\\ [$€-407]"),
        "15 Mar 2023": Formatted(45000, "d mmm yyyy"),
        "36:00:00": Formatted(1.5, "[h]:mm:ss"),
        "4006381333931123": 4006381333931123,
        "0.3": 0.1 + 0.2,
        "TRUE": True,
        "#N/A": "#N/A",
        "007": "007",
        "  Zoë\nand Bo": "  Zoë\nand Bo",
    }
    assert grid(family([cells.values()])) == [list(cells)]


@pytest.mark.parametrize(("family", "short_date"), [(xlsx, "mm-dd-yy"), (xls, "M/D/YY")])
def test_a_date_that_each_country_shows_its_own_way_is_iso(grid, family, short_date):
    cells = [[Formatted(45323, short_date)]]
    assert grid(family(cells)) == [["2024-02-01"]]
    assert grid(family(cells, is_1904=True)) == [["2028-02-02"]]


@both_excels
def test_a_merged_cell_belongs_to_each_record_and_column_that_it_spans(grid, family):
    cells = [
        ["Scores"],
        ["team", "spring", "autumn"],
        ["Red", "absent", "stale"],
        ["stale", 1, 2],
        ["Second league"],
        ["Blue", 3, 4],
    ]
    merged = ["A1:C1", "A3:A4", "B3:C3", "A5:C5", "A6:A7"]
    assert grid(family(cells, merged)) == [
        ["Scores", "", ""],
        ["team", "spring", "autumn"],
        ["Red", "absent", "absent"],
        ["Red", "1", "2"],
        ["Second league", "", ""],
        ["Blue", "3", "4"],
    ]


def test_merged_titles_of_groups_of_columns_are_not_the_header(read):
    cells = [["Person", None, "Score"], ["first", "last", "math", "art"], ["Ada", "King", 1, 2]]
    record = {"first": "Ada", "last": "King", "math": "1", "art": "2"}
    data = xlsx(cells, ["A1:B1", "C1:D1"])
    assert read(data, names=["first"]) == [record]
    with pytest.raises(InvalidRequest, match=r"row 1 .* or in row 2"):
        read(data)


def test_no_record_is_lost_or_made_by_merges(read):
    rng = random.Random(3)
    for _ in range(20):
        cells, merged, records = [["Staff"], ["team", "name"]], ["A1:B1"], []
        for team in range(rng.randrange(1, 6)):
            names = [f"{team}-{member}" for member in range(rng.randrange(1, 5))]
            merged.append(f"A{len(cells) + 1}:A{len(cells) + len(names) + (gap := team % 2)}")
            cells += [[f"T{team}", names[0]], *([None, name] for name in names[1:]), *[[]] * gap]
            records += [{"team": f"T{team}", "name": name} for name in names]
        rng.shuffle(merged)
        assert read(rng.choice([xlsx, xls])(cells, merged), ["team", "name"]) == records


@both_excels
def test_a_formula_with_no_stored_value_fails_only_its_rows(rows, family):
    cells = [["name", "sum"], ["Ada", "=1+1"], ["Bo"], ["Cy", 3]]
    first, merged, last = rows(family(cells, ["B2:B3"]))
    for row in first, merged:
        assert "cell B2 is a formula with no stored value" in row.problem
    assert (first.fields["name"], last.fields["sum"], last.problem) == ("Ada", "3", "")


def test_the_zero_that_a_library_stores_for_a_formula_is_no_value(rows):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["id", "=1+1", 0])
        sheet.write_formula("A4", "=1+2", value=3)
        sheet.write_array_formula("A5:A6", "{=A3:A4}")
    assert [bool(row.problem) for row in rows(file.getvalue())] == [True, False, False, True, True]
    calculated = edited(file.getvalue(), (' fullCalcOnLoad="1"', ""))
    assert not any(row.problem for row in rows(calculated))


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('t="str"><f>""</f><v></v>', ""),
        ('t="e"><f>1/0</f><v>#DIV/0!</v>', "#DIV/0!"),
        ("><v>12345678901234567891</v>", "12345678901234567891"),
        ('t="d"><v>2024-02-01</v>', "2024-02-01"),
        ('t="d" s="1"><v>2024-02-01T09:30:00Z</v>', "1 Feb 09:30"),
        ('t="inlineStr"><is><t>a_x000D_b_xD83D__xDE00__x005F_x0041_</t></is>', "a\rb😀_x0041_"),
        ('t="inlineStr"><is><r><t>東</t></r><r><t>京</t></r><rPh><t>トウ</t></rPh></is>', "東京"),
    ],
)
def test_each_way_to_store_a_cell_is_read(read, cell, text):
    data = xlsx([["name", "value"], ["Ada", Formatted(7, "d mmm hh:mm")]])
    [record] = read(edited(data, ('<c r="B2".*?</c>', f'<c r="B2" {cell}</c>')))
    assert record["value"] == text


def test_an_image_in_a_cell_fails_its_row(rows):
    image = '<c r="B2" t="e" vm="1"><v>#VALUE!</v></c>'
    [row] = rows(edited(xlsx(TABLE), ('<c r="B2".*?</c>', image)))
    assert "cell B2 holds an image" in row.problem


@pytest.mark.parametrize(
    "edits",
    [
        [('<dimension ref="A1:B2"', '<dimension ref="A1"')],
        [('<dimension ref="A1:B2"', '<dimension ref="A1:XFD1048576"')],
        [(r' r="[A-Z]?\d"', "")],
        [('<row r="2"', '<row r="2" hidden="1"')],
        [("<sheetData>", '<cols><col min="2" max="2" hidden="1"/></cols><sheetData>')],
        [
            ("schemas.openxmlformats.org/spreadsheetml/2006", "purl.oclc.org/ooxml/spreadsheetml"),
            (
                "schemas.openxmlformats.org/officeDocument/2006",
                "purl.oclc.org/ooxml/officeDocument",
            ),
        ],
    ],
    ids=["small dimension", "huge dimension", "no references", "row", "column", "strict"],
)
def test_a_sheet_is_the_same_however_it_is_saved(read, edits):
    assert read(edited(xlsx(TABLE), *edits)) == [RECORD]


def test_an_ods_cell_is_read_as_it_is_shown(grid):
    styles = (
        '<number:date-style style:name="N1" number:automatic-order="true"/>'
        '<style:style style:name="local" style:data-style-name="N1"/>'
    )
    day = 'office:date-value="2024-02-01"'
    cells = {
        "2024-02-01": ods_cell("02/01/24", day),
        "1. Feb 2024": ods_cell("1. Feb 2024", f'{day} table:style-name="own"'),
        "12,50%": ods_cell("12,50%", 'office:value="0.125"'),
        "4006381333931123": ods_cell("4.00638E+15", 'office:value="4006381333931123"'),
        "-5.00": ods_cell("5.00", 'office:value="-5"'),
        "(5.00)": ods_cell("(5.00)", 'office:value="-5"'),
        "7": ods_cell(None, 'office:value="7"'),
        "#N/A": ods_cell("#N/A", 'table:formula="of:=NA()"'),
        "a  b\nc": ods_cell('a<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c'),
    }
    column = '<table:table-column table:default-cell-style-name="local"/>'
    assert grid(ods(ods_table(column, list(cells.values())), styles)) == [list(cells)]


def test_ods_repeats_merges_and_formulas(rows):
    table = ods_table(
        ["team", "a", "b"],
        [ods_cell("Red", 'table:number-rows-spanned="3"'), "1", "2"],
        ods_row(
            ["<table:covered-table-cell/>", ods_cell("x", 'table:number-columns-repeated="2"')], 2
        ),
        ["Blue", ods_cell(None, 'table:formula="of:=1+1"')],
    )
    *good, bad = rows(ods(table), ["team"])
    assert ["".join(row.fields.values()) for row in good] == ["Red12", "Redxx", "Redxx"]
    assert "cell B5 is a formula" in bad.problem and not any(row.problem for row in good)


def test_empty_ranges_take_no_memory(read):
    """Filling any of these rectangles would pass the memory limit."""
    book = openpyxl.load_workbook(io.BytesIO(xlsx(TABLE)))
    book.active["Z1048576"] = book.active["XFD1048576"] = " "
    assert read(saved(book)) == [RECORD]
    book.active["XFD1048576"] = "far"
    assert [record["XFD"] for record in read(saved(book), ["name"])] == ["", "far"]
    assert read(xlsx(TABLE, ["B2:XFD1048576"])) == [RECORD]
    blank = ods_row([ods_cell(" ", 'table:number-columns-repeated="16384"')], 1_048_574)
    assert read(ods(ods_table(["name", "age"], ["Ada", "36"], blank))) == [RECORD]


def test_a_value_that_fills_the_whole_sheet_is_refused_before_it_is_copied(read):
    full = ods_row([ods_cell("x", 'table:number-columns-repeated="16384"')], 1_048_576)
    with pytest.raises(InvalidRequest, match="repeats or merges values into more than"):
        read(ods(ods_table(full)))


def test_the_one_table_among_notes_is_read(read, capsys):
    notes = [["Exported from the shop"], ["Ask Ada"]]
    data = workbook(Start=[["Staff"]], Data=TABLE, Empty=[], Notes=notes)
    assert read(data) == [RECORD]
    assert "the sheet Data is read; --sheet picks another (Start, Notes)" in capsys.readouterr().err


@pytest.mark.parametrize("other", [[["name", "city"], ["Bo", "Rome"]], [["city"], ["Rome"]]])
def test_two_sheets_with_tables_are_ambiguous(read, other):
    data = workbook(People=TABLE, Places=other)
    for names in [], ["nothing"], ["age", "city"]:
        with pytest.raises(InvalidRequest, match=r"sheet: People, Places.*--sheet"):
            read(data, names)
    assert read(data, ["Name", "age"]) == [RECORD]
    assert read(data, ["city"])[0]["city"] == read(data, sheet="places")[0]["city"] == "Rome"
    with pytest.raises(InvalidRequest, match="its sheets are People, Places"):
        read(data, sheet="Things")


def test_a_hidden_sheet_is_read_only_by_name(read):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Data=TABLE, Old=[["name"], ["Bo"]])))
    book["Old"].sheet_state = "hidden"
    style = (
        '<style:style style:name="h"><style:table-properties table:display="false"/></style:style>'
    )
    old = ods_table(["name"], ["Bo"], name="Old", attributes='table:style-name="h"')
    for data in saved(book), ods(old + ods_table(["name", "age"], ["Ada", "36"]), style):
        assert read(data, ["name"]) == [RECORD]
        assert read(data, sheet="Old") == [{"name": "Bo"}]
    with pytest.raises(InvalidRequest, match="hidden sheet with --sheet: Old"):
        read(ods(old, style))


REFUSED = {
    "cut.xlsx": (xlsx(TABLE)[:-100], "damaged"),
    "torn.xlsx": (edited(xlsx(TABLE), ("</sheetData>", "")), "damaged"),
    "text.xlsx": (b"a,b\n1,2\n", "not a workbook.*--format"),
    "page.xls": (b"<html><table><tr><td>a</td></tr></table></html>", "web page"),
    "letter.docx": (archive({"word/document.xml": "<document/>"}), "Word file, which has no rows"),
    "binary.xlsb": (archive({"xl/workbook.bin": ""}), r"\.xlsb.*save it as \.xlsx"),
    "archive.zip": (archive({"t.csv": "a,b"}), "not an xlsx, xls or ods workbook"),
    "locked.ods": (ods("", manifest="<encryption-data/>"), "locked with a password"),
    # The record that marks a password takes the place of one of the same length.
    "locked.xls": (xls(TABLE).replace(b"\x5c\0\x70\0", b"\x2f\0\x70\0"), "locked with a password"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_with_its_cause(read, name):
    data, words = REFUSED[name]
    with pytest.raises(InvalidRequest, match=words):
        read(data, name=name)


def test_a_workbook_past_a_limit_is_refused_unread(read, monkeypatch):
    data = workbook(Data=TABLE)
    monkeypatch.setattr(workbook_module, "MAX_FILE_BYTES", len(data) - 1)
    with pytest.raises(InvalidRequest, match="the limit for a workbook"):
        read(data)
    monkeypatch.setattr(documents_module, "MAX_UNPACKED_BYTES", len(data))
    with pytest.raises(InvalidRequest, match="unpacks to"):
        documents_module.open_sheets(data, "t")
