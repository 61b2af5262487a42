"""Which sheet of a workbook holds the rows, and its cells."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice

from msgspec import Struct, json

from fireside.cli.inputs.files import reading
from fireside.cli.inputs.header import MAX_ABOVE, Cells, count_named
from fireside.cli.inputs.row import folded
from fireside.cli.inputs.source import Source
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import size
from fireside.runtime.documents.formats import Readable, Unreadable, format_of
from fireside.runtime.documents.limits import read_with_limits
from fireside.runtime.documents.spreadsheet.grid import MAX_ROWS, SheetRow, Worksheet
from fireside.runtime.documents.spreadsheet.workbook import worksheets

# A million rows of twenty columns make a file of about half this.
MAX_FILE_BYTES = 250 * 10**6
NOTES_NAME = re.compile(
    r"read[ _-]?me|notes?|cover( page| sheet)?|title( page)?|about|info|instructions|help|contents"
)


class ChosenSheet(Struct):
    name: str
    # The other visible sheets that hold something.
    others: list[str]
    # A SheetRow on each line, which takes a fraction of the memory of the rows themselves.
    json_lines: bytes


def sheet_reader(
    source: Source, wanted: str | None, names: Collection[str]
) -> Callable[[], Iterator[Cells]]:
    """What reads the `wanted` sheet, or else the one that has the columns in `names`."""
    with reading(source.name):
        file = source.rewound()
        if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
            raise InvalidRequest(
                f"{source.name} is over {size(MAX_FILE_BYTES)}, the limit for a workbook",
                "save the sheet as CSV, which may have any size",
            )
        data = source.rewound().read()
    sheet = read_with_limits(_read_sheet, data, source.name, wanted, list(names))
    if sheet.others:
        others = ", ".join(sheet.others)
        note(f"{source.name}: the sheet {sheet.name} is read; --sheet picks another ({others})")
    return partial(_cells, sheet.json_lines)


def _cells(json_lines: bytes) -> Iterator[Cells]:
    for row in map(json.Decoder(SheetRow).decode, io.BytesIO(json_lines)):
        yield Cells(row.number, row.values, row.problem)


def _read_sheet(data: bytes, file: str, wanted: str | None, names: list[str]) -> ChosenSheet:
    """Runs in the capped child process."""
    _require_workbook(data, file)
    sheets = worksheets(data, file)
    if wanted is None:
        sheet, others = _plain_choice(sheets, names, file)
    else:
        sheet, others = _named(sheets, wanted, file), []
    return ChosenSheet(sheet.name, others, json.Encoder().encode_lines(sheet.read(MAX_ROWS).rows()))


def _require_workbook(data: bytes, file: str) -> None:
    found = format_of(io.BytesIO(data), file)
    if found is Readable.WORKBOOK:
        return
    hint = "save its table as .xlsx or .csv, with no password; if it is text, pass --format"
    if isinstance(found, Unreadable):
        raise InvalidRequest(f"{file} is {found.description}", hint)
    if found:
        hint = "copy its table into a workbook, or ask about it with `fireside chat -f`"
        raise InvalidRequest(f"{file} is {found.value}, which has no rows", hint)
    raise InvalidRequest(f"{file} is not an xlsx, xls or ods workbook", hint)


def _named(sheets: list[Worksheet], wanted: str, file: str) -> Worksheet:
    found = [sheet for sheet in sheets if sheet.name == wanted]
    found += [sheet for sheet in sheets if folded(sheet.name) == folded(wanted)]
    if not found:
        listed = ", ".join(sheet.name for sheet in sheets)
        raise InvalidRequest(f"{file} has no sheet {wanted!r}", f"its sheets are {listed}")
    return found[0]


def _plain_choice(
    sheets: list[Worksheet], names: list[str], file: str
) -> tuple[Worksheet, list[str]]:
    """The one visible sheet that can be meant, and the names of the others with content."""
    tops = {sheet: top for sheet in sheets if not sheet.is_hidden and (top := _top(sheet))}
    if not tops:
        hidden = ", ".join(sheet.name for sheet in sheets if sheet.is_hidden)
        hint = f"name a hidden sheet with --sheet: {hidden}" if hidden else ""
        raise InvalidRequest(f"{file} is empty", hint or "give a header, and rows below it")
    ranks = {
        sheet: (max(count_named(row, names) for row in top), not _is_notes(sheet, top))
        for sheet, top in tops.items()
    }
    best = max(ranks.values())
    chosen, *rivals = [sheet for sheet, rank in ranks.items() if rank == best]
    if rivals:
        listed = ", ".join(sheet.name for sheet in (chosen, *rivals))
        raise InvalidRequest(
            f"{file} has rows on more than one sheet: {listed}", "say which with --sheet NAME"
        )
    return chosen, [sheet.name for sheet in tops if sheet is not chosen]


def _top(sheet: Worksheet) -> list[Cells]:
    """The rows among which a header may be."""
    rows = islice(sheet.read(MAX_ABOVE + 1).rows(), MAX_ABOVE + 1)
    return [Cells(row.number, row.values) for row in rows]


def _is_notes(sheet: Worksheet, top: list[Cells]) -> bool:
    """Whether it is one cell, or a few lines of text under a name that says so."""
    is_text = len(top) <= MAX_ABOVE and all(sum(map(bool, row.values)) == 1 for row in top)
    return is_text and (len(top) == 1 or bool(NOTES_NAME.fullmatch(folded(sheet.name))))
