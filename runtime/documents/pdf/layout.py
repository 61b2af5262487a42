"""What a PDF says only by where things lie: columns, raised and struck text, and drawn ticks."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, pairwise

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.extract import NEEDS_NO_MARK, SCRIPTS, STRUCK
from fireside.runtime.documents.pdf.page import Box, Note, PageText, Phrase

# With two columns, an empty cell leaves no doubt about the other.
MIN_COLUMNS = 3
# Of the lines between two rows of a table, such as the rest of a wrapped cell.
MAX_LINES_BETWEEN_ROWS = 3
# Against the height of the character before.
MAX_RAISED_SIZE, MIN_RAISE = 0.85, 0.35
# In points.
MAX_STRIKE_WIDTH = 2.5
MIN_CHECK_BOX, MAX_CHECK_BOX = 6, 16
MAX_TICK_POINTS, MAX_SQUARE_POINTS = 3, 5
# A page with more shapes is a map or a chart.
MAX_SHAPES = 2000


def mark_layout(page: pdfium.PdfPage, text: PageText) -> None:
    """Add to the text the marks that keep what its layout means."""
    for rows in _tables(text):
        _mark_columns(rows, text)
    shapes = list(islice(page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1), MAX_SHAPES))
    boxes = (Box(*shape.get_bounds()) for shape in shapes)
    strikes = [box for box in boxes if box.height <= MAX_STRIKE_WIDTH < box.width]
    for line in text.upright_lines:
        text.join(line)
        for run in _raised(line, text):
            # Letters of a smaller font pass for raised ones too easily.
            if re.search(r"[\d+−]", text.between(run[0], run[-1])):
                _mark(run, SCRIPTS["superscript"], text)
        for run in _struck(line, strikes, text):
            _mark(run, STRUCK, text)
    for note in _check_boxes(shapes):
        text.insert(note)


def _mark(run: list[int], marks: tuple[str, str], text: PageText) -> None:
    if not NEEDS_NO_MARK.fullmatch(text.between(run[0], run[-1])):
        text.put(run[0], marks[0])
        text.put(run[-1] + 1, marks[1], is_closing=True)


def _tables(text: PageText) -> Iterator[list[list[Phrase]]]:
    """Each run of lines that have several phrases side by side."""
    rows: list[list[Phrase]] = []
    lines_between = 0
    for phrases in map(text.phrases, text.upright_lines):
        is_row = len(phrases) > 1 and all(
            left.box.right < right.box.left and left.box.shares_line(right.box)
            for left, right in pairwise(phrases)
        )
        lines_between = 0 if is_row else lines_between + 1
        if is_row:
            rows.append(phrases)
        elif rows and lines_between > MAX_LINES_BETWEEN_ROWS:
            yield rows
            rows = []
    yield rows


def _mark_columns(rows: list[list[Phrase]], text: PageText) -> None:
    """Put a bar before each cell and for each empty one, so that a value keeps its column."""
    columns = _columns(rows)
    if len(rows) < 2 or len(columns) < MIN_COLUMNS:
        return
    for row in rows:
        previous = -1
        for phrase in row:
            column = max(_column_of(phrase, columns), previous + 1)
            text.put(phrase.first, "| " * (column - previous))
            previous = column
        text.put(row[-1].last + 1, " |" * max(len(columns) - previous, 1))


def _columns(rows: list[list[Phrase]]) -> list[Box]:
    spans: list[Box] = []
    # The fullest rows come first, since a heading in another may span several columns.
    for row in sorted(rows, key=len, reverse=True):
        for phrase in row:
            met = [at for at, span in enumerate(spans) if _overlap(span, phrase.box) > 0]
            if not met:
                spans.append(phrase.box)
            elif len(met) == 1 and len(row) >= MIN_COLUMNS:
                spans[met[0]] = spans[met[0]].union(phrase.box)
    spans.sort()
    used_by: list[set[int]] = [set() for _ in spans]
    for number, row in enumerate(rows):
        for phrase in row:
            used_by[_column_of(phrase, spans)].add(number)
    # A heading on the left of its column may not overlap the numbers on its right.
    for at in reversed(range(len(spans) - 1)):
        if len(used_by[at]) == 1 and max(used_by[at]) < min(used_by[at + 1], default=0):
            spans[at] = spans[at].union(spans.pop(at + 1))
            used_by[at] |= used_by.pop(at + 1)
    return spans


def _column_of(phrase: Phrase, columns: list[Box]) -> int:
    return max(range(len(columns)), key=lambda at: _overlap(columns[at], phrase.box))


def _overlap(first: Box, second: Box) -> float:
    return min(first.right, second.right) - max(first.left, second.left)


def _raised(line: list[int], text: PageText) -> Iterator[list[int]]:
    """Runs of small characters above the baseline, which would turn 10⁶ into 106."""
    base_index, run = line[0], list[int]()
    for index in line:
        base, box = text.box(base_index), text.box(index)
        is_next = run or abs(box.left - base.right) < base.height / 4
        if is_next and box.height < MAX_RAISED_SIZE * base.height:
            base_ink = text.ink(base_index)
            if text.ink(index).bottom > base_ink.bottom + MIN_RAISE * base_ink.height:
                run.append(index)
                continue
        if run:
            yield run
        base_index, run = index, []
    if run:
        yield run


def _struck(line: list[int], strikes: list[Box], text: PageText) -> Iterator[list[int]]:
    """Runs with a stroke through their middle. One that runs on past the text is a chart's grid."""
    span = text.box(line[0]).union(text.box(line[-1]))
    struck: set[int] = set()
    for strike in filter(span.touches, strikes):
        crossed = [index for index in line if _crosses(strike, text.box(index))]
        if len(crossed) > 1:
            words = text.box(crossed[0]).union(text.box(crossed[-1]))
            if strike.width < words.width + words.height:
                struck.update(crossed)
    return (list(run) for is_struck, run in groupby(line, struck.__contains__) if is_struck)


def _crosses(strike: Box, character: Box) -> bool:
    level = ((strike.bottom + strike.top) / 2 - character.bottom) / (character.height or 1)
    return 0.3 < level < 0.6 and strike.left < (character.left + character.right) / 2 < strike.right


def _check_boxes(shapes: list[pdfium.PdfObject]) -> list[Note]:
    """The small squares of a page on which some have a cross or a tick drawn in them."""
    squares, strokes = {}, []
    for shape in shapes:
        box = Box(*shape.get_bounds())
        shorter, longer = sorted([box.width, box.height])
        if longer > MAX_CHECK_BOX or shorter < MIN_CHECK_BOX / 2:
            continue
        points = raw.FPDFPath_CountSegments(shape.raw)
        if points <= MAX_TICK_POINTS:
            strokes.append(box)
        elif points <= MAX_SQUARE_POINTS and shorter > max(longer - 1, MIN_CHECK_BOX):
            # A square may be drawn twice, to fill it and to outline it.
            squares[round(box.left / 3), round(box.bottom / 3)] = box
    is_ticked = {box: any(_is_mark_in(box, each) for each in strokes) for box in squares.values()}
    if not any(is_ticked.values()):
        return []
    return [Note("☒" if is_ticked[box] else "☐", box, precedes_label=True) for box in is_ticked]


def _is_mark_in(square: Box, stroke: Box) -> bool:
    """A stroke that runs far past the square is an error bar in a chart."""
    both = square.union(stroke)
    return max(both.width, both.height) < 1.3 * square.width
