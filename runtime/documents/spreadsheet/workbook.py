"""Open a workbook's sheets, and write them as text. All of this runs in a child process."""

import csv
import io
import zipfile

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import size
from fireside.runtime.documents.cells import MAX_ROWS, Cells
from fireside.runtime.documents.extract import Extract, Omission
from fireside.runtime.documents.formats import OLE
from fireside.runtime.documents.spreadsheet.grid import GRAPHIC, Worksheet

# This is a million rows of some twenty columns.
MAX_UNPACKED_BYTES = 10**9


def open_sheets(data: bytes, name: str) -> list[Worksheet]:
    """List the sheets of an xlsx, xlsm, xls or ods file, whatever its suffix."""
    if data.startswith(OLE):
        from fireside.runtime.documents.spreadsheet.xls import xls_sheets

        return xls_sheets(data, name)
    archive = zipfile.ZipFile(io.BytesIO(data))
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise InvalidRequest(
            f"{name} unpacks to {size(unpacked_bytes)}, over {size(MAX_UNPACKED_BYTES)}",
            "save the sheet as CSV, which may have any size",
        )
    if "content.xml" in archive.namelist():
        from fireside.runtime.documents.spreadsheet.ods import ods_sheets

        return ods_sheets(archive, name)
    from fireside.runtime.documents.spreadsheet.xlsx import xlsx_sheets

    return xlsx_sheets(archive, name)


def read_workbook(data: bytes, name: str) -> Extract:
    """Write each visible sheet as CSV, under its name."""
    parts, omissions, has_text = [], [], False
    for sheet in open_sheets(data, name):
        place = f"the sheet {sheet.name} of {name}"
        if sheet.is_hidden:
            parts.append(f"[The sheet {sheet.name} is hidden, and not shown]")
            omissions.append(Omission(f"{place} is hidden", "unhide it", is_minor=True))
            continue
        grid = sheet.read(MAX_ROWS)
        rows = list(grid.rows(as_document=True))
        if problem := next((row.problem for row in rows if row.problem), ""):
            cause, _, hint = problem.partition("; ")
            raise InvalidRequest(f"in {place}, {cause}", hint)
        if GRAPHIC in grid.extras:
            omissions.append(Omission(f"{place} has an image or a chart", is_minor=True))
        if rows or grid.extras:
            parts.append("\n".join(filter(None, [f"## {sheet.name}", _to_csv(rows), *grid.extras])))
        has_text = has_text or bool(rows) or any(extra != GRAPHIC for extra in grid.extras)
    if not has_text:
        raise InvalidRequest(f"{name} has no text on a visible sheet", "attach another file")
    return Extract("\n\n".join(parts), omissions)


def _to_csv(rows: list[Cells]) -> str:
    """Write rows as CSV, without empty columns, and with one blank line for any gap."""
    used = sorted({column for row in rows for column, text in enumerate(row.values) if text})
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    for index, row in enumerate(rows):
        if index and row.line > rows[index - 1].line + 1:
            writer.writerow([])
        writer.writerow(row.values[column] if column < len(row.values) else "" for column in used)
    return file.getvalue().removesuffix("\n")
