"""Read the sheets of an xls file, the format of Excel up to 2003."""

import io
from functools import cache, partial

import xlrd
from xlrd.formatting import std_format_strings

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.spreadsheet.format_code import BUILT_IN
from fireside.runtime.documents.spreadsheet.grid import (
    UNCALCULATED,
    Area,
    Grid,
    Worksheet,
    password_error,
)
from fireside.runtime.documents.spreadsheet.number_format import NumberFormat

# The author record that xlwt writes. xlwt cannot calculate, so in its files a cell of empty text
# is a formula.
XLWT_AUTHOR = b"\x5c\x00\x70\x00None    "


def xls_sheets(data: bytes, name: str) -> list[Worksheet]:
    try:
        book = xlrd.open_workbook(
            file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    # xlrd has no one error for a record that it does not know, in a file that Excel may open.
    except Exception as error:
        if "encrypted" in str(error):
            raise password_error(name) from None
        raise InvalidRequest(
            f"{name} is damaged, or an unusual xls file", "open it, and save it as .xlsx"
        ) from None
    compiled = cache(partial(NumberFormat, is_1904=bool(book.datemode)))
    formats = {
        style.xf_index: compiled(_format_code(book, style.format_key)) for style in book.xf_list
    }
    general, is_from_xlwt = compiled("General"), XLWT_AUTHOR in data

    def read(sheet: xlrd.sheet.Sheet, max_rows: int) -> Grid:
        grid = Grid(name)
        for row in range(sheet.nrows):
            for column, kind in enumerate(sheet.row_types(row)):
                if kind == xlrd.XL_CELL_TEXT and is_from_xlwt and not sheet.cell_value(row, column):
                    grid.put_unreadable(range(row + 1, row + 2), column, "=", UNCALCULATED)
                elif kind not in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK):
                    cell = sheet.cell(row, column)
                    style = formats.get(cell.xf_index, general)
                    grid.put(row + 1, column, _display_text(cell, style))
            if grid.height >= max_rows:
                return grid
        for top, bottom, left, right in sheet.merged_cells:
            grid.merged.append(Area(top + 1, left, bottom, right - 1))
        for (row, column), note in sorted(sheet.cell_note_map.items()):
            grid.comments[row + 1, column] = note.text
        return grid

    return [
        Worksheet(sheet.name, bool(sheet.visibility), partial(read, sheet))
        for sheet in book.sheets()
    ]


def _format_code(book: xlrd.Book, key: int) -> str:
    code = book.format_map[key].format_str if key in book.format_map else None
    # xlrd fills in the built-in formats as they are in the United States.
    return code if code and code != std_format_strings.get(key) else BUILT_IN.get(key, "")


def _display_text(cell: xlrd.sheet.Cell, style: NumberFormat) -> str:
    match cell.ctype:
        case xlrd.XL_CELL_TEXT:
            return style.text(cell.value)
        case xlrd.XL_CELL_BOOLEAN:
            return "TRUE" if cell.value else "FALSE"
        case xlrd.XL_CELL_ERROR:
            return str(xlrd.error_text_from_code[cell.value])
    return style.number(cell.value)
