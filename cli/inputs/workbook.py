"""The cells of one sheet of a workbook, as text."""

import datetime
import zipfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from fireside.cli.inputs.header import MAX_ABOVE, Cells, named_in
from fireside.cli.inputs.row import folded
from fireside.cli.inputs.source import Source
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import size

# A sheet is read whole. This is a million rows of some twenty columns.
MAX_UNPACKED_BYTES = 10**9


def sheet_reader(
    source: Source, wanted: str | None, names: Collection[str]
) -> Callable[[], Iterator[Cells]]:
    """What reads the `wanted` sheet, or else the one that has the columns in `names`."""
    try:
        _check_size(source)
        book = CalamineWorkbook.from_filelike(source.rewound())
        if wanted is None:
            return partial(_cells, _likeliest(book, names, source.name))
        for name in book.sheet_names:
            if folded(name) == folded(wanted):
                return partial(_cells, book.get_sheet_by_name(name))
    except PasswordError:
        raise InvalidRequest(
            f"{source.name} is locked with a password", "save a copy without one"
        ) from None
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InvalidRequest(
            f"{source.name} cannot be read as a workbook: {error}",
            "save it again as .xlsx or .csv, or say what it is with --format",
        ) from None
    raise InvalidRequest(
        f"{source.name} has no sheet {wanted!r}", f"its sheets are {', '.join(book.sheet_names)}"
    )


def _check_size(source: Source) -> None:
    if source.head.startswith(b"PK"):
        with zipfile.ZipFile(source.rewound()) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InvalidRequest(
                f"{source.name} unpacks to {size(unpacked)}, over {size(MAX_UNPACKED_BYTES)}",
                "save the sheet as CSV, which may have any size",
            )


def _likeliest(book: CalamineWorkbook, names: Collection[str], file: str) -> CalamineSheet:
    """The first sheet with one of `names`, or else the first that is more than a page of notes."""
    ranks = {}
    for about in book.sheets_metadata:
        if about.visible == SheetVisibleEnum.Visible and about.typ == SheetTypeEnum.WorkSheet:
            sheet = book.get_sheet_by_name(about.name)
            if sheet.height:
                has_names = bool(named_in(list(islice(_cells(sheet), MAX_ABOVE)), names))
                ranks[about.name] = has_names, sheet.width > 1 or sheet.height > MAX_ABOVE
    if not ranks:
        raise InvalidRequest(f"{file} is empty", "give a header, and rows below it")
    best = max(ranks, key=ranks.__getitem__)
    if others := [name for name in ranks if name != best]:
        note(f"{file}: the sheet {best} is read; --sheet picks another ({', '.join(others)})")
    return sheet if sheet.name == best else book.get_sheet_by_name(best)


def _cells(sheet: CalamineSheet) -> Iterator[Cells]:
    # The library gives the empty rows above the cells, but not the empty columns to their left.
    if sheet.start:
        margin = [""] * sheet.start[1]
        for line, row in enumerate(sheet.iter_rows(), 1):
            yield Cells(line, [*margin, *map(_text, row)])


def _text(value: object) -> str:
    match value:
        case bool():
            return str(value).upper()
        case float():
            # Excel keeps fifteen digits, and the rest is the noise of binary fractions.
            return str(int(value)) if value.is_integer() and abs(value) < 1e18 else f"{value:.15g}"
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)
