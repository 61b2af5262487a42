"""Turn a grid of cells into rows with named columns."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from fireside.cli.inputs.header import NUMBER, find_header, make_unique
from fireside.cli.inputs.row import Row, find_problem, normalize_name
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.cells import MAX_COLUMNS, Cells, column_letters

SAMPLE_ROWS = 200


class Table:
    """The rows below a header. It can be iterated more than once."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Iterable[Cells]],
        names: Collection[str],
        header_row: int | None,
        is_sheet: bool,
    ) -> None:
        """Check the table. The user expects the columns in `names`. `header_row` may be 0."""
        self._read = read
        header = self._find_header(name, names, header_row, is_sheet)
        if header.problem:
            raise InvalidRequest(f"{name} has a bad header: {header.problem}")
        self._header_line = header.line
        # In CSV, cells beyond the header's end come from a separator that was not quoted.
        self._width = len(header.values) if header.values and not is_sheet else MAX_COLUMNS
        used: set[int] = set()
        lengths: Counter[int] = Counter()
        header_columns = {header.cell(column).casefold(): column for column in header.filled}
        previous = header
        for row in self._body():
            used.update(column for column in row.filled if column < self._width)
            lengths[len(row.values)] += 1
            if _is_reordered_header(row, header, header_columns):
                raise InvalidRequest(
                    f"{name} has a second header in {row}, with its columns in other places",
                    "run each table by itself",
                )
            if _is_broken_in_two(previous, row, self._width):
                raise InvalidRequest(
                    f"{previous} and {row} of {name} look like one record with a line break",
                    "put quotes around that cell, or give both rows all their separators",
                )
            previous = row
        self.total = lengths.total()
        if not self.total:
            raise InvalidRequest(
                f"{name} has a header and no rows", "if that is a row, pass --header-row 0"
            )
        [(self._common_length, _)] = lengths.most_common(1)
        named, unnamed = sorted(header.filled), sorted(used - header.filled)
        for title, count in Counter(map(header.cell, named)).items():
            if count > 1 and normalize_name(title) in map(normalize_name, names):
                raise InvalidRequest(
                    f"{name} has {count} columns called {title}", "rename all but the one you mean"
                )
        titles = make_unique(map(header.cell, named))
        titles += make_unique(map(column_letters, unnamed), reserved_names=titles)
        self._columns = dict(sorted(zip(named + unnamed, titles, strict=True)))
        self.columns = list(self._columns.values())

    def __iter__(self) -> Iterator[Row]:
        width = max(self._columns, default=0) + 1
        for number, row in enumerate(self._body(), 1):
            cells = row.values + [""] * (width - len(row.values))
            fields = {name: cells[column] for column, name in self._columns.items()}
            yield Row(number, fields, row.problem or self._overflow_problem(row))

    def _find_header(
        self, name: str, names: Collection[str], header_row: int | None, is_sheet: bool
    ) -> Cells:
        sample = list(islice(_non_blank(self._read()), SAMPLE_ROWS))
        if not sample:
            raise InvalidRequest(f"{name} is empty", "give a header, and rows below it")
        if header_row == 0:
            return Cells(0, [])
        if header_row:
            header = next((row for row in _non_blank(self._read()) if row.line >= header_row), None)
            if not header or header.line != header_row:
                raise InvalidRequest(f"row {header_row:,} of {name} is empty", "count rows from 1")
            return header
        if is_sheet:
            # A sheet's rows end at their last value, so a short row does not suggest a title.
            width = max(len(row.values) for row in sample)
            for row in sample:
                row.values = row.values + [""] * (width - len(row.values))
        header = find_header(sample, names, name)
        if header is not sample[0]:
            note(f"{name} has its header in {header}; the title above it is left out")
        return header

    def _overflow_problem(self, row: Cells) -> str:
        """Say how a row has more cells than the header, or return an empty string."""
        surplus = row.values[self._width :]
        # Some programs end every row with a separator. But an empty last cell may also have been
        # pushed out by a comma in a sentence or a number.
        is_prose = any(value.startswith(" ") for value in row.values[1 : self._width])
        is_shifted = surplus and (is_prose or len(row.values) > self._common_length)
        if not (is_shifted or "".join(surplus).strip()):
            return ""
        return (
            f"{row} has {len(row.values):,} cells, and the header {self._width:,};"
            " put quotes around a cell that holds the separator"
        )

    def _body(self) -> Iterator[Cells]:
        return (row for row in _non_blank(self._read()) if row.line > self._header_line)


def _is_reordered_header(row: Cells, header: Cells, header_columns: dict[str, int]) -> bool:
    """Whether a row repeats the header in another order, as in concatenated exports."""
    names = {
        column: name
        for column in row.filled
        if (name := row.cell(column).casefold()) in header_columns
    }
    is_header = len(set(names.values())) >= max(2, len(row.filled) / 2)
    return is_header and any(
        header.cell(column).casefold() != name for column, name in names.items()
    )


def _is_broken_in_two(first: Cells, second: Cells, width: int) -> bool:
    """Whether two short rows add up to a record, and only the first begins with a number."""
    lengths = len(first.values), len(second.values)
    if max(lengths) >= width or sum(lengths) != width + 1:
        return False
    return bool(NUMBER.fullmatch(first.cell(0))) and not NUMBER.fullmatch(second.cell(0))


def _non_blank(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Yield the rows that are not blank. One that cannot be encoded again loses its cells."""
    next_line = 1
    for row in rows:
        text = "".join(row.values)
        if len(row.values) > MAX_COLUMNS:
            row = Cells(row.line, [], f"row {row.line:,} has more than {MAX_COLUMNS:,} cells")
        elif problem := find_problem(text, f"row {row.line:,}"):
            row = Cells(row.line, [], problem)
        if row.problem or text.strip():
            row.after_blank = row.line > next_line
            next_line = row.line + row.line_count
            yield row
