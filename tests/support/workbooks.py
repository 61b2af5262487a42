"""Workbooks of each family, made for a test."""

import io
import re
import zipfile
from typing import NamedTuple

import openpyxl
import xlwt

from tests.support.documents import archive

ODS_NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for prefix, name in {
        **{name: name for name in ("office", "table", "text", "style")},
        "number": "datastyle",
        "draw": "drawing",
    }.items()
)


class Formatted(NamedTuple):
    value: object
    code: str


def saved(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


def _cells(rows):
    for row, values in enumerate(rows):
        for column, value in enumerate(values):
            if value is not None:
                cell = value if isinstance(value, Formatted) else Formatted(value, "General")
                yield row, column, *cell


def xlsx(rows, merged=(), is_1904=False):
    """`merged` holds ranges such as `A2:A3`. A value under one stays in the file."""
    book = openpyxl.Workbook()
    if is_1904:
        book.epoch = openpyxl.utils.datetime.MAC_EPOCH
    for row, column, value, code in _cells(rows):
        book.active.cell(row + 1, column + 1, value).number_format = code
    ranges = "".join(f'<mergeCell ref="{area}"/>' for area in merged)
    return edited(saved(book), ("</sheetData>", f"</sheetData><mergeCells>{ranges}</mergeCells>"))


def xls(rows, merged=(), is_1904=False):
    book = xlwt.Workbook()
    book.dates_1904 = is_1904
    sheet = book.add_sheet("Sheet", cell_overwrite_ok=True)
    for row, column, value, code in _cells(rows):
        if value == "#N/A":
            sheet.row(row).set_cell_error(column, "#N/A!")
        else:
            value = xlwt.Formula(value[1:]) if str(value).startswith("=") else value
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=code))
    for area in merged:
        left, top, right, bottom = openpyxl.utils.range_boundaries(area)
        sheet.merged_ranges.append((top - 1, bottom - 1, left - 1, right - 1))
    return saved(book)


def ods(tables, styles="", manifest=""):
    """`tables` and `styles` are XML."""
    content = (
        f"<office:document-content {ODS_NAMESPACES}>"
        f"<office:automatic-styles>{styles}</office:automatic-styles>"
        f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
        "</office:document-content>"
    )
    return archive(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": f"<manifest>{manifest}</manifest>",
            "content.xml": content,
        }
    )


def ods_table(*rows, name="Sheet", attributes=""):
    """Each row is XML, or a list of cells, each of which is XML or text."""
    body = "".join(row if isinstance(row, str) else ods_row(row) for row in rows)
    return f'<table:table table:name="{name}" {attributes}>{body}</table:table>'


def ods_row(cells, repeated=1):
    body = "".join(cell if cell.startswith("<table:") else ods_cell(cell) for cell in cells)
    return f'<table:table-row table:number-rows-repeated="{repeated}">{body}</table:table-row>'


def ods_cell(text, attributes=""):
    paragraph = "" if text is None else f"<text:p>{text}</text:p>"
    return f"<table:table-cell {attributes}>{paragraph}</table:table-cell>"


def edited(data, *replacements):
    """An archive of XML with each pattern replaced. Each must occur."""
    with zipfile.ZipFile(io.BytesIO(data)) as original:
        members = {name: original.read(name).decode() for name in original.namelist()}
    for pattern, new in replacements:
        assert any(re.search(pattern, text) for text in members.values()), pattern
        members = {name: re.sub(pattern, new, text) for name, text in members.items()}
    return archive(members)
