"""A workbook as text for a model."""

import io

import pytest
import xlsxwriter

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.spreadsheet.workbook import read_workbook
from tests.support.workbooks import Formatted, ods, ods_cell, ods_table, xls, xlsx


@pytest.mark.parametrize("family", [xlsx, xls])
def test_a_sheet_is_csv_without_its_empty_space(family):
    rows = [["Sales"], [], [], ["item", None, "share"], ['a, "b"', None, Formatted(0.5, "0%")]]
    assert read_workbook(family(rows), "t").text == '## Sheet\nSales,\n\nitem,share\n"a, ""b""",50%'


def test_comments_text_boxes_charts_and_hidden_sheets_are_read_or_marked():
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet("Data")
        sheet.write_column("A1", ["n", 1])
        sheet.write_comment("A2", "Checked")
        sheet.insert_textbox("C3", "Draft\nDo not send")
        book.add_worksheet("Empty")
        (hidden := book.add_worksheet("Pay")).write("A1", "secret")
        hidden.hide()
        (chart := book.add_chart({"type": "bar"})).add_series({"values": "=Data!$A$2:$A$2"})
        book.add_chartsheet("Plot").set_chart(chart)
    extract = read_workbook(file.getvalue(), "t.xlsx")
    assert extract.text.split("\n\n") == [
        "## Data\nn\n1 [comment: Checked]\n[Text box: Draft\nDo not send]",
        "[The sheet Pay is hidden, and not shown]",
        "## Plot\n[An image or a chart, which is not shown]",
    ]
    assert [omission.message for omission in extract.omissions] == [
        "the sheet Pay of t.xlsx is hidden",
        "the sheet Plot of t.xlsx has an image or a chart",
    ]


@pytest.mark.parametrize("family", [xlsx, xls])
def test_a_merged_amount_counts_once(family):
    rows = [["order", "item", "total"], ["A-1", "Desk", 300], [None, "Lamp"]]
    text = read_workbook(family(rows, merged=["A2:A3", "C2:C3"]), "t").text
    assert text.endswith("A-1,Desk,300\nA-1,Lamp,[already counted]")


def test_struck_and_raised_text_in_a_cell_is_marked():
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_rich_string("A1", book.add_format({"font_strikeout": True}), "100", "80")
        sheet.write_rich_string("B1", "10", book.add_format({"font_script": 1}), "6")
    assert read_workbook(file.getvalue(), "t").text.endswith("[struck out: 100]80,10^(6)")


def test_a_number_that_only_its_colour_makes_negative_keeps_its_sign():
    rows = [[Formatted(-5, "$0.00;[Red]0.00"), Formatted(-5, "0;(0)")]]
    assert read_workbook(xlsx(rows), "t").text.endswith("-5.00,(5)")


def test_an_ods_comment_is_set_apart_in_its_cell():
    comment = "<office:annotation><text:p>Checked</text:p></office:annotation>"
    cell = ods_cell("1").replace("<text:p>", f"{comment}<text:p>")
    text = read_workbook(ods(ods_table(["n"], [cell])), "t").text
    assert text == "## Sheet\nn\n1 [comment: Checked]"


@pytest.mark.parametrize(
    ("rows", "words"),
    [([[1, "=A1*2"]], "sheet Sheet of t, cell B1 is a formula"), ([[" "]], "no text")],
)
def test_a_workbook_whose_content_would_be_lost_is_refused(rows, words):
    with pytest.raises(InvalidRequest, match=words):
        read_workbook(xlsx(rows), "t")
