"""Read CSV and TSV with the csv module, after detecting the separator and the use of quotes.

`csv.Sniffer` always guesses, and `csv.reader` lets two stray quotes swallow the rows between them.
The checks here refuse such files, and name the flag that settles the doubt.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import dropwhile

from msgspec import Struct

from fireside.cli.inputs.header import NUMBER, count_names, find_row_with_names
from fireside.cli.inputs.row import find_problem
from fireside.cli.inputs.source import Source
from fireside.runtime.core.encoding import MAX_CHARACTERS
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.cells import Cells

SEPARATORS = ",;\t|"
# A table with one column is split at ASCII's unit separator, so that its commas stay text.
NO_SEPARATOR = "\x1f"
# Excel reads the separator from a first line such as `sep=;`.
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t|]*\n')
# A table that was copied from a chat may keep its Markdown code fence.
FENCE = re.compile(r"```(csv|tsv)?\n?")
SAMPLE_CHARACTERS = 20_000
# In a one-column table, a cell with more lines than this, and most of the file's, is probably
# rows that stray quotes have joined.
MAX_LINES_OF_LONE_CELL = 10


class TextLayout(Struct, frozen=True):
    separator: str
    # Whether a space follows each separator, and so is not part of the cell.
    is_spaced: bool = False
    # Whether quotes enclose cells. None means that they do, unless that would join records.
    quotes: bool | None = None

    def split(self, line: str) -> list[str]:
        return line.removesuffix("\n").split(self.separator)


class Candidate(Struct):
    """The start of a file, parsed with one candidate separator."""

    separator: str
    # The rows from the header on, or if that is unknown, from the first that the separator splits.
    rows: list[Cells]
    has_header: bool = False
    num_title_rows: int = 0

    @property
    def num_unsplit_rows(self) -> int:
        return sum(len(row.values) == 1 for row in self.rows)

    @property
    def is_table(self) -> bool:
        """Whether the rows have several columns, and not one whose text holds the separator."""
        if not self.rows or len(self.rows[0].values) == 1:
            return False
        may_be_text = not self.has_header and (self.num_title_rows or self.rows[0].is_spaced)
        return not may_be_text or 2 * self.num_unsplit_rows < len(self.rows)

    @property
    def flaws(self) -> tuple[int, ...]:
        """The evidence against this separator, strongest first. The lowest tuple wins."""
        widths = {len(row.values) for row in self.rows}
        unsplit_score = self.num_title_rows + 2 * self.num_unsplit_rows
        stray_quotes = sum(bool(row.problem) for row in self.rows)
        return unsplit_score, self.rows[0].is_spaced, self.num_title_rows, len(widths), stray_quotes

    @property
    def is_spaced(self) -> bool:
        """Whether cells are written `a, b, c`. Below a title, that may as well be prose."""
        spaced = [row for row in self.rows if any(cell[:1] == " " for cell in row.values[1:])]
        is_mostly_spaced = not self.num_title_rows and 2 * len(spaced) > len(self.rows)
        return bool(self.rows) and self.rows[0].is_spaced and (self.has_header or is_mostly_spaced)


def detect_layout(
    source: Source,
    separators: str,
    quotes: bool | None,
    names: Collection[str],
    header_row: int | None,
) -> TextLayout:
    """Detect the file's separator, among `separators`, and whether it quotes its cells."""
    sample = _read_sample(source)
    if len(separators) > 1 and (declared := SEPARATOR_LINE.fullmatch(sample[0])):
        separators = declared[1]
    candidates = [_parse_sample(sample, each, quotes, names, header_row) for each in separators]
    best = candidates[0] if len(candidates) == 1 else _pick_best(candidates, names, source.name)
    if best is None:
        return TextLayout(NO_SEPARATOR, quotes=quotes)
    if best.separator == "\t" and quotes is None and _is_unquoted_tsv(source):
        quotes = False
    return TextLayout(best.separator, best.is_spaced, quotes)


def _read_sample(source: Source) -> list[str]:
    with source.text() as file:
        lines = file.read(SAMPLE_CHARACTERS).removeprefix("\ufeff").split("\n")
        if file.read(1) and len(lines) > 2:
            lines.pop()
    return [f"{line}\n" for line in lines]


def _parse_sample(
    sample: list[str],
    separator: str,
    quotes: bool | None,
    names: Collection[str],
    header_row: int | None,
) -> Candidate:
    layout = TextLayout(separator, quotes=quotes)
    rows = []
    for first, lines, values in _read_records(sample, layout):
        # Quotes that do not fit this separator are text.
        records = [values] if values else map(layout.split, lines)
        problem = "" if values else "a stray quote"
        rows += [Cells(line, cells, problem) for line, cells in enumerate(records, first)]
    rows = [row for row in rows if row.filled]
    if header := next(
        (row for row in rows if row.line == header_row), find_row_with_names(rows, names)
    ):
        return Candidate(separator, rows[rows.index(header) :], has_header=True)
    table = list(dropwhile(lambda row: len(row.values) == 1, rows))
    return Candidate(separator, table, num_title_rows=len(rows) - len(table))


def _pick_best(candidates: list[Candidate], names: Collection[str], file: str) -> Candidate | None:
    """Pick the table with the most expected names and fewest flaws, or None for one column."""
    named = [count_names(each.rows[0], names) if each.has_header else 0 for each in candidates]
    tables = [
        candidate
        for candidate, count in zip(candidates, named, strict=True)
        if count == max(named) and candidate.is_table
    ]
    best = [each for each in tables if each.flaws == min(table.flaws for table in tables)]
    if len(best) > 1:
        raise InvalidRequest(
            f"{file} may have {best[0].separator!r} or {best[1].separator!r} between its cells",
            "say which with --separator",
        )
    return best[0] if best else None


def _is_unquoted_tsv(source: Source) -> bool:
    """Whether all lines have equally many tabs, and a quote breaks CSV's rules."""
    table = dropwhile(lambda line: "\t" not in line, source.lines())
    if len({line.count("\t") for line in table if line.strip()}) > 1:
        return False
    records = _read_records(source.lines(), TextLayout("\t"))
    return any(_has_bare_quote(lines, values) for _, lines, values in records)


def _has_bare_quote(lines: list[str], values: list[str] | None) -> bool:
    """Whether a record has a quote that a program which quotes its cells would have doubled."""
    return values is None or ('"' in "".join(values) and '""' not in "".join(lines))


def read_cells(source: Source, layout: TextLayout) -> Iterator[Cells]:
    """Yield each record, which may span lines. Refuse quotes that may have joined rows."""
    max_lines, longest_start, total_lines, may_be_unquoted = 0, 0, 0, False
    for first, lines, values in _read_records(source.lines(), layout):
        total_lines += len(lines)
        may_be_unquoted |= _has_bare_quote(lines, values)
        if len(lines) > max_lines:
            max_lines, longest_start = len(lines), first
        if values is None:
            yield _malformed_row(first, lines, layout, source.name)
        elif layout.quotes is None and _are_records(lines, len(values), layout):
            raise _joined_rows_error(source.name, first, len(lines))
        else:
            yield Cells(first, values, line_count=len(lines))
    dominates_file = max_lines > max(MAX_LINES_OF_LONE_CELL, total_lines - max_lines)
    is_doubtful = may_be_unquoted or (dominates_file and layout.separator == NO_SEPARATOR)
    if is_doubtful and max_lines > 1 and layout.quotes is None:
        raise _joined_rows_error(source.name, longest_start, max_lines)


def _read_records(
    text: Iterable[str], layout: TextLayout
) -> Iterator[tuple[int, list[str], list[str] | None]]:
    """Yield each record's line number, its lines, and its cells, or None for bad quoting."""
    csv.field_size_limit(MAX_CHARACTERS)
    lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in text:
            lines.append(line)
            yield line

    reader = csv.reader(
        record_lines(),
        delimiter=layout.separator,
        skipinitialspace=layout.is_spaced,
        quoting=csv.QUOTE_NONE if layout.quotes is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        first, lines = reader.line_num + 1, []
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error:
            values = None
        if not (FENCE.fullmatch(lines[0]) or (first == 1 and SEPARATOR_LINE.fullmatch(lines[0]))):
            yield first, lines, values


def _malformed_row(first: int, lines: list[str], layout: TextLayout, file: str) -> Cells:
    """Make a failed row of a malformed record. One that spans lines fails the whole file."""
    hint = 'write "" for a quote inside quotes, or pass --no-quotes if quotes are only text'
    if len(lines[-1]) > MAX_CHARACTERS:
        return Cells(first, [], find_problem(lines[-1], f"row {first:,}"))
    if len(lines) > 1:
        raise InvalidRequest(f"line {first:,} of {file} opens a quote that is not closed", hint)
    return Cells(first, layout.split(lines[0]), f"row {first:,} has a stray quote; {hint}")


def _are_records(lines: list[str], width: int, layout: TextLayout) -> bool:
    """Whether most of the lines that quotes have joined look like records themselves."""
    if len(lines) == 1 or layout.separator == NO_SEPARATOR:
        return False
    first, *others = (layout.split(line) for line in lines if line.strip())
    numbered = {column for column, cell in enumerate(first) if NUMBER.fullmatch(cell)}
    may_be_prose = layout.separator != "\t" and not layout.is_spaced

    def is_record(cells: list[str]) -> bool:
        if any(NUMBER.fullmatch(cells[column]) for column in numbered if column < len(cells)):
            return len(cells) >= width
        # The commas of a sentence are followed by a space.
        in_prose = sum(cell.startswith(" ") for cell in cells[1:]) if may_be_prose else 0
        return 0 not in numbered and len(cells) - in_prose >= width

    return width > 1 and is_record(first) and 2 * sum(map(is_record, others)) > len(others)


def _joined_rows_error(file: str, first: int, count: int) -> InvalidRequest:
    return InvalidRequest(
        f"a quote on line {first:,} of {file} makes one row of lines {first:,} to"
        f" {first + count - 1:,}, which look like rows of their own",
        "pass --no-quotes if they are, or --quotes if they are one",
    )
