"""Read the sheets of an ods file, whose cells store the text that they show."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from fireside.runtime.documents.cells import MAX_COLUMNS
from fireside.runtime.documents.spreadsheet.grid import (
    GRAPHIC,
    UNCALCULATED,
    Area,
    Grid,
    Worksheet,
    password_error,
)
from fireside.runtime.documents.spreadsheet.number_format import general

OFFICE, TABLE, TEXT, STYLE, NUMBER, DRAW = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "table", "text", "style", "datastyle", "drawing")
)
CELLS = (f"{TABLE}table-cell", f"{TABLE}covered-table-cell")
PARAGRAPHS = (f"{TEXT}p", f"{TEXT}h")
SPACES = {f"{TEXT}s": " ", f"{TEXT}tab": "\t", f"{TEXT}line-break": "\n"}
VALUES = [f"{OFFICE}{kind}value" for kind in ("", "string-", "date-", "time-", "boolean-")]
SIGNS = re.compile(r"[-−–(<▲△▼]")


def ods_sheets(archive: ZipFile, name: str) -> list[Worksheet]:
    if b"encryption-data" in archive.read("META-INF/manifest.xml"):
        raise password_error(name)
    reader = ContentReader(name)
    for part in "styles.xml", "content.xml":
        if part in archive.namelist():
            with archive.open(part) as file:
                for _, element in iterparse(file):
                    reader.handle(element)
    return reader.sheets


class ContentReader:
    """Builds sheets from elements as they end. Styles come before the tables that use them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.sheets: list[Worksheet] = []
        # The names of styles: of hidden sheets, and of dates whose order the reader's country sets.
        self._hidden: set[str | None] = set()
        self._local_dates: set[str | None] = set()
        self._begin_sheet()

    def _begin_sheet(self) -> None:
        self._grid, self._row = Grid(self._name), 1
        self._column_styles: list[str | None] = []

    def handle(self, element: Element) -> None:
        if element.tag == f"{TABLE}table-row":
            self._handle_row(element)
            element.clear()
        elif element.tag == f"{TABLE}table-column":
            count = min(_count(element, "columns-repeated"), MAX_COLUMNS)
            self._column_styles += [element.get(f"{TABLE}default-cell-style-name")] * count
        elif element.tag == f"{TABLE}shapes":
            self._grid.extras += _drawings(element)
        elif element.tag == f"{TABLE}table":
            # A table with no name, or from a source, is the cache of a link to another file.
            source = element.find(f"{TABLE}table-source")
            name = element.get(f"{TABLE}name", "")
            if name and (source is None or not name.startswith("'")):
                is_hidden = element.get(f"{TABLE}style-name") in self._hidden
                grid = self._grid
                self.sheets.append(Worksheet(name, is_hidden, lambda _: grid))
            self._begin_sheet()
        elif element.tag in (f"{NUMBER}date-style", f"{STYLE}style"):
            self._handle_style(element)

    def _handle_style(self, style: Element) -> None:
        name = style.get(f"{STYLE}name")
        base = style.get(f"{STYLE}data-style-name") or style.get(f"{STYLE}parent-style-name")
        if style.get(f"{NUMBER}automatic-order") == "true":
            # A month's name leaves no doubt about the order.
            if style.find(f"{NUMBER}month[@{NUMBER}textual='true']") is None:
                self._local_dates.add(name)
        elif base in self._local_dates:
            self._local_dates.add(name)
        if style.find(f"{STYLE}table-properties[@{TABLE}display='false']") is not None:
            self._hidden.add(name)

    def _handle_row(self, cells: Element) -> None:
        rows = range(self._row, self._row + _count(cells, "rows-repeated"))
        self._row, column = rows.stop, 0
        for cell in cells:
            if cell.tag in CELLS:
                columns = range(column, column + _count(cell, "columns-repeated"))
                column = columns.stop
                self._handle_cell(cell, rows, columns)

    def _handle_cell(self, cell: Element, rows: range, columns: range) -> None:
        grid, top, left = self._grid, rows[0], columns[0]
        height, width = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
        if height > 1 or width > 1:
            grid.merged.append(Area(top, left, top + height - 1, left + width - 1))
        lines = []
        for child in cell:
            if child.tag in PARAGRAPHS:
                lines.append(_text(child))
            elif child.tag == f"{OFFICE}annotation":
                grid.comments[top, left] = _paragraphs(child)
            else:
                grid.extras += _drawings(child)
        formula = cell.get(f"{TABLE}formula")
        if lines:
            text = self._display_text(cell, "\n".join(lines), left)
        else:
            text = next(filter(None, map(cell.get, VALUES)), "")
        if formula and not lines and not text and f"{OFFICE}string-value" not in cell.attrib:
            grid.put_unreadable(rows, left, formula.removeprefix("of:"), UNCALCULATED)
        else:
            grid.fill(rows, columns, text)

    def _display_text(self, cell: Element, text: str, column: int) -> str:
        """Return the cell's text, corrected where it is ambiguous or has lost digits or a sign."""
        if date := cell.get(f"{OFFICE}date-value"):
            default = self._column_styles[column : column + 1] or [None]
            if cell.get(f"{TABLE}style-name", default[0]) in self._local_dates:
                return date.replace("T", " ") if ":" in text else date.partition("T")[0]
        elif value := cell.get(f"{OFFICE}value"):
            number = float(value)
            if "E+" in text and abs(number) < 1e21:
                return general(int(value) if value.isdigit() else number)
            if number < 0 and re.search("[1-9]", text) and not SIGNS.search(text):
                return f"-{text.strip()}"
            return text.strip()
        return text


def _count(element: Element, what: str) -> int:
    return int(element.get(f"{TABLE}number-{what}", 1))


def _text(element: Element) -> str:
    parts = [element.text or ""]
    for child in element:
        if child.tag in SPACES:
            parts.append(SPACES[child.tag] * int(child.get(f"{TEXT}c", 1)))
        elif child.tag != f"{TEXT}ruby-text":
            parts.append(_text(child))
        parts.append(child.tail or "")
    return "".join(parts)


def _paragraphs(element: Element) -> str:
    return "\n".join(map(_text, element.iter(f"{TEXT}p"))).strip()


def _drawings(element: Element) -> Iterator[str]:
    if text := _paragraphs(element):
        yield f"[Text box: {text}]"
    for frame in element.iter(f"{DRAW}frame"):
        if frame.find(f"{DRAW}text-box") is None:
            yield GRAPHIC
