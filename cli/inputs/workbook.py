"""Choose the sheet of a workbook that holds the rows, and read its cells."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from msgspec import json

from fireside.cli.inputs.files import report_read_errors
from fireside.cli.inputs.header import MAX_TITLE_ROWS, count_names
from fireside.cli.inputs.row import normalize_name
from fireside.cli.inputs.source import Source
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import size
from fireside.runtime.documents.cells import MAX_ROWS, Cells
from fireside.runtime.documents.formats import Readable, Unreadable, detect_format
from fireside.runtime.documents.limits import read_with_limits
from fireside.runtime.documents.spreadsheet.grid import Worksheet
from fireside.runtime.documents.spreadsheet.workbook import open_sheets

# A million rows of twenty columns make a file of about half this.
MAX_FILE_BYTES = 250 * 10**6
NOTES_NAME = re.compile(
    r"read[ _-]?me|notes?|cover( page| sheet)?|title( page)?|about|info|instructions|help|contents"
)


def sheet_reader(
    source: Source, sheet_name: str | None, names: Collection[str]
) -> Callable[[], Iterator[Cells]]:
    """Return a reader of the sheet `sheet_name`, or else of the one with the columns `names`."""
    with report_read_errors(source.name):
        file = source.rewind()
        if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
            raise InvalidRequest(
                f"{source.name} is over {size(MAX_FILE_BYTES)}, the limit for a workbook",
                "save the sheet as CSV, which may have any size",
            )
        data = source.rewind().read()
    name, others, lines = read_with_limits(_read_sheet, data, source.name, sheet_name, list(names))
    if others:
        note(f"{source.name}: the sheet {name} is read; --sheet picks another ({others})")
    return lambda: map(json.Decoder(Cells).decode, io.BytesIO(lines))


def _read_sheet(
    data: bytes, file: str, sheet_name: str | None, names: list[str]
) -> tuple[str, str, bytes]:
    """Choose and read a sheet, in a child process. Return its name, the others' and its rows.

    The rows are JSON Lines, which take a fraction of the memory of the objects.
    """
    _require_workbook(data, file)
    sheets = open_sheets(data, file)
    if sheet_name is None:
        sheet, others = _choose_sheet(sheets, names, file)
    else:
        sheet, others = _find_sheet(sheets, sheet_name, file), []
    return sheet.name, ", ".join(others), json.Encoder().encode_lines(sheet.read(MAX_ROWS).rows())


def _require_workbook(data: bytes, file: str) -> None:
    found = detect_format(io.BytesIO(data), file)
    if found is Readable.WORKBOOK:
        return
    hint = "save its table as .xlsx or .csv, with no password; if it is text, pass --format"
    if isinstance(found, Unreadable):
        raise InvalidRequest(f"{file} is {found.description}", hint)
    if found:
        hint = "save its table as .xlsx or .csv, or ask about it with `fireside chat -f`"
        raise InvalidRequest(f"{file} is {found.value}, which has no rows", hint)
    raise InvalidRequest(f"{file} is not an xlsx, xls or ods workbook", hint)


def _find_sheet(sheets: list[Worksheet], sheet_name: str, file: str) -> Worksheet:
    found = [sheet for sheet in sheets if sheet.name == sheet_name]
    found += [sheet for sheet in sheets if normalize_name(sheet.name) == normalize_name(sheet_name)]
    if not found:
        sheet_names = ", ".join(sheet.name for sheet in sheets)
        raise InvalidRequest(f"{file} has no sheet {sheet_name!r}", f"its sheets are {sheet_names}")
    return found[0]


def _choose_sheet(
    sheets: list[Worksheet], names: list[str], file: str
) -> tuple[Worksheet, list[str]]:
    """Pick the one visible sheet that can be meant, and name the others with content."""
    tops = {
        sheet: top for sheet in sheets if not sheet.is_hidden and (top := _read_top_rows(sheet))
    }
    if not tops:
        hidden = ", ".join(sheet.name for sheet in sheets if sheet.is_hidden)
        hint = f"name a hidden sheet with --sheet: {hidden}" if hidden else ""
        raise InvalidRequest(f"{file} is empty", hint or "give a header, and rows below it")
    ranks = {
        sheet: (max(count_names(row, names) for row in top), not _is_notes(sheet, top))
        for sheet, top in tops.items()
    }
    best = max(ranks.values())
    chosen, *ties = [sheet for sheet, rank in ranks.items() if rank == best]
    if ties:
        sheet_names = ", ".join(sheet.name for sheet in (chosen, *ties))
        raise InvalidRequest(
            f"{file} has rows on more than one sheet: {sheet_names}", "say which with --sheet NAME"
        )
    return chosen, [sheet.name for sheet in tops if sheet is not chosen]


def _read_top_rows(sheet: Worksheet) -> list[Cells]:
    """Read the first rows, among which the header must be."""
    return list(islice(sheet.read(MAX_TITLE_ROWS + 1).rows(), MAX_TITLE_ROWS + 1))


def _is_notes(sheet: Worksheet, top: list[Cells]) -> bool:
    """Whether a sheet is one cell, or a few lines of text under a name such as Notes."""
    is_text = len(top) <= MAX_TITLE_ROWS and all(sum(map(bool, row.values)) == 1 for row in top)
    return is_text and (len(top) == 1 or bool(NOTES_NAME.fullmatch(normalize_name(sheet.name))))
