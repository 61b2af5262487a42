"""Read the sheets of an xlsx or xlsm file, Transitional or Strict.

The XML is read here because no library streams a cell's format, formula and merge together.
"""

import datetime
import re
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.extract import SCRIPTS, STRUCK, add_marks
from fireside.runtime.documents.office_package import Package, drawing_lines, local_name
from fireside.runtime.documents.spreadsheet.date_format import EPOCH_1900, EPOCH_1904
from fireside.runtime.documents.spreadsheet.format_code import BUILT_IN
from fireside.runtime.documents.spreadsheet.grid import (
    GRAPHIC,
    UNCALCULATED,
    Area,
    Grid,
    Worksheet,
)
from fireside.runtime.documents.spreadsheet.number_format import NumberFormat

# Escapes for the UTF-16 code units that XML cannot hold.
ESCAPES = re.compile(r"(?:_x[0-9A-Fa-f]{4}_)+")
DIGITS = "0123456789"
TRUE = ("1", "true")
NOT_TEXT = ("holds an image or linked data", "replace it with text, or delete its column")


def xlsx_sheets(archive: ZipFile, name: str) -> list[Worksheet]:
    package = Package(archive)
    path = next(package.related("", "officeDocument"), "xl/workbook.xml")
    if "xl/workbook.bin" in package:
        raise InvalidRequest(f"{name} is a binary workbook (.xlsb)", "save it as .xlsx")
    book = package.xml(path)
    reader = SheetReader(package, path, book, name)
    targets = package.relationships(path)
    sheets = []
    for sheet in book.iterfind("sheets/sheet"):
        # A sheet of macros has no part.
        if link := sheet.get("r:id"):
            read = partial(reader.read, targets[link].target)
            is_hidden = sheet.get("state", "visible") != "visible"
            sheets.append(Worksheet(_unescape(sheet.attrib["name"]), is_hidden, read))
    return sheets


class SheetReader:
    """Reads sheets with what they share: strings, formats and the epoch."""

    def __init__(self, package: Package, path: str, book: Element, name: str) -> None:
        self._name = name
        self._package = package
        self._is_1904 = _is_set(book, "workbookPr", "date1904")
        # Libraries that cannot calculate store 0 for each formula, and set this flag.
        self._awaits_calculation = _is_set(book, "calcPr", "fullCalcOnLoad")
        # Dates and categories repeat down a column.
        self._format_cached = lru_cache(maxsize=2**14)(self._format)
        self._strings = []
        for part in package.related(path, "sharedStrings"):
            for element in package.stream(part):
                if local_name(element.tag) == "si":
                    self._strings.append(_rich_text(element))
                    element.clear()
        self._general = NumberFormat("General", self._is_1904)
        self._formats: dict[str, NumberFormat] = {}
        compiled = cache(partial(NumberFormat, is_1904=self._is_1904))
        for styles in map(package.xml, package.related(path, "styles")):
            codes = BUILT_IN | {
                int(each.attrib["numFmtId"]): _unescape(each.get("formatCode", ""))
                for each in styles.iterfind("numFmts/numFmt")
            }
            for index, style in enumerate(styles.iterfind("cellXfs/xf")):
                self._formats[str(index)] = compiled(codes.get(int(style.get("numFmtId", 0)), ""))

    def read(self, path: str, max_rows: int) -> Grid:
        grid, row = Grid(self._name), 0
        for element in self._package.stream(path):
            name = local_name(element.tag)
            if name == "row":
                row = int(element.get("r") or row + 1)
                self._put_cells(grid, row, element)
                element.clear()
                if grid.height >= max_rows:
                    return grid
            elif name == "mergeCell":
                grid.merged.append(_area(element.attrib["ref"]))
        for comments in map(self._package.xml, self._package.related(path, "comments")):
            for comment in comments.iterfind("commentList/comment"):
                text = "".join(map(_rich_text, comment.iterfind("text")))
                grid.comments[_position(comment.attrib["ref"].partition(":")[0])] = text
        grid.extras += self._extras(path)
        return grid

    def _put_cells(self, grid: Grid, row: int, cells: Element) -> None:
        namespace = cells.tag.removesuffix("row")
        value_tag, formula_tag = f"{namespace}v", f"{namespace}f"
        column = -1
        for cell in cells.findall(f"{namespace}c"):
            reference = cell.get("r")
            row, column = _position(reference) if reference else (row, column + 1)
            style, kind, value = cell.get("s"), cell.get("t", "n"), cell.findtext(value_tag)
            formula = cell.find(formula_tag)
            if formula is not None and self._is_uncalculated(kind, value):
                # An array formula's results fill the rows below it too.
                is_array = formula.get("t") == "array"
                bottom = _area(formula.attrib["ref"]).bottom if is_array else row
                text = f"={formula.text or ''}"
                grid.put_unreadable(range(row, bottom + 1), column, text, UNCALCULATED)
            elif kind == "e" and cell.get("vm"):
                grid.put_unreadable(range(row, row + 1), column, value or "#VALUE!", NOT_TEXT)
            elif kind == "inlineStr" and (inline := cell.find(f"{namespace}is")) is not None:
                grid.put(row, column, self._format_cached(style, kind, _rich_text(inline)))
            elif value and not value.isspace():
                grid.put(row, column, self._format_cached(style, kind, _unescape(value)))

    def _is_uncalculated(self, kind: str, value: str | None) -> bool:
        if kind in ("str", "inlineStr"):
            return value is None and kind == "str"
        return not value or (self._awaits_calculation and kind == "n" and value == "0")

    def _format(self, style_index: str | None, kind: str, value: str) -> str:
        style = self._formats.get(style_index or "0", self._general)
        match kind:
            case "n":
                return style.number(int(value) if value.lstrip("-").isdigit() else float(value))
            case "s":
                return style.text(self._strings[int(value)])
            case "b":
                return "TRUE" if value in TRUE else "FALSE"
            case "d":
                return value if style.is_general else self._iso_date(style, value)
            case "e":
                return value
        return style.text(value)

    def _iso_date(self, style: NumberFormat, value: str) -> str:
        epoch = EPOCH_1904 if self._is_1904 else EPOCH_1900
        is_time = value[2:3] == ":"
        try:
            moment = datetime.datetime.fromisoformat(
                f"{epoch.date()}T{value}" if is_time else value
            )
        except ValueError:
            return value
        return style.number((moment.replace(tzinfo=None) - epoch) / datetime.timedelta(days=1))

    def _extras(self, path: str) -> Iterator[str]:
        for drawing in map(self._package.xml, self._package.related(path, "drawing")):
            for element in drawing.iter():
                if element.tag == "txBody" and (text := "\n".join(drawing_lines(element)).strip()):
                    yield f"[Text box: {text}]"
                elif element.tag in ("pic", "chart"):
                    yield GRAPHIC


def _is_set(book: Element, tag: str, attribute: str) -> bool:
    return any(each.get(attribute) in TRUE for each in book.iterfind(tag))


def _area(reference: str) -> Area:
    first, _, last = reference.partition(":")
    return Area(*_position(first), *_position(last or first))


def _position(reference: str) -> tuple[int, int]:
    """Parse a reference such as `B7` into its row and column."""
    letters = reference.rstrip(DIGITS)
    return int(reference[len(letters) :]), _column(letters)


@cache
def _column(letters: str) -> int:
    number = 0
    for letter in letters.replace("$", "").upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1


def _rich_text(string: Element) -> str:
    """Join a string's runs, without the phonetic guides that Japanese text has."""
    texts = []
    for run in string:
        if (name := local_name(run.tag)) == "t":
            texts.append(_unescape(run.text or ""))
        elif name == "r":
            texts.append(add_marks(_unescape(run.findtext("{*}t", "")), _marks(run)))
    return "".join(texts)


def _marks(run: Element) -> tuple[str, str]:
    if any(each.get("val", "1") in TRUE for each in run.iterfind("{*}rPr/{*}strike")):
        return STRUCK
    is_raised = run.find("{*}rPr/{*}vertAlign[@val='superscript']") is not None
    return SCRIPTS["superscript"] if is_raised else ("", "")


def _unescape(text: str) -> str:
    return ESCAPES.sub(_decode_escapes, text) if "_x" in text else text


def _decode_escapes(escapes: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("[_x]", "", escapes[0])).decode("utf-16-be", "replace")
