"""Mark what a PDF shows only by position: columns, superscripts, struck text and ticked boxes."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, pairwise

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.extract import NEEDS_NO_MARK, SCRIPTS, STRUCK
from fireside.runtime.documents.pdf.page import Box, Note, PageText, Phrase

# Tables of two columns are left unmarked, since an empty cell there cannot shift another.
MIN_COLUMNS = 3
# Other lines may lie between two rows of a table, such as the rest of a wrapped cell.
MAX_LINES_BETWEEN_ROWS = 3
# A superscript's size and rise, as shares of the height of the character before it.
MAX_SUPERSCRIPT_SIZE, MIN_SUPERSCRIPT_RISE = 0.85, 0.35
MAX_STRIKE_THICKNESS_PT = 2.5
MIN_CHECK_BOX_PT, MAX_CHECK_BOX_PT = 6, 16
MAX_TICK_SEGMENTS, MAX_SQUARE_SEGMENTS = 3, 5
# A page with more shapes is a map or a chart.
MAX_SHAPES = 2000


def mark_layout(page: pdfium.PdfPage, text: PageText) -> None:
    """Insert marks into a page's text that keep the meaning of its layout."""
    for rows in _find_tables(text):
        _mark_columns(rows, text)
    shapes = list(islice(page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1), MAX_SHAPES))
    boxes = (Box(*shape.get_bounds()) for shape in shapes)
    strikes = [box for box in boxes if box.height <= MAX_STRIKE_THICKNESS_PT < box.width]
    for line in text.upright_lines:
        text.join(line)
        for run in _find_superscripts(line, text):
            # Letters of a smaller font are too easily mistaken for superscripts.
            if re.search(r"[\d+−]", text.between(run[0], run[-1])):
                _mark(run, SCRIPTS["superscript"], text)
        for run in _find_struck_runs(line, strikes, text):
            _mark(run, STRUCK, text)
    for note in _find_check_boxes(shapes):
        text.insert(note)


def _mark(run: list[int], marks: tuple[str, str], text: PageText) -> None:
    if not NEEDS_NO_MARK.fullmatch(text.between(run[0], run[-1])):
        text.put(run[0], marks[0])
        text.put(run[-1] + 1, marks[1], is_closing=True)


def _find_tables(text: PageText) -> Iterator[list[list[Phrase]]]:
    """Yield each run of lines that have several phrases side by side."""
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
    columns = _find_columns(rows)
    if len(rows) < 2 or len(columns) < MIN_COLUMNS:
        return
    for row in rows:
        previous = -1
        for phrase in row:
            column = max(_column_of(phrase, columns), previous + 1)
            text.put(phrase.first, "| " * (column - previous))
            previous = column
        text.put(row[-1].last + 1, " |" * max(len(columns) - previous, 1))


def _find_columns(rows: list[list[Phrase]]) -> list[Box]:
    spans: list[Box] = []
    # The fullest rows come first, since a heading in another may span several columns.
    for row in sorted(rows, key=len, reverse=True):
        for phrase in row:
            overlapping = [i for i, span in enumerate(spans) if _overlap(span, phrase.box) > 0]
            if not overlapping:
                spans.append(phrase.box)
            elif len(overlapping) == 1 and len(row) >= MIN_COLUMNS:
                spans[overlapping[0]] = spans[overlapping[0]].union(phrase.box)
    spans.sort()
    used_by: list[set[int]] = [set() for _ in spans]
    for number, row in enumerate(rows):
        for phrase in row:
            used_by[_column_of(phrase, spans)].add(number)
    # A heading on the left of its column may not overlap the numbers on its right.
    for left in reversed(range(len(spans) - 1)):
        right = left + 1
        if len(used_by[left]) == 1 and max(used_by[left]) < min(used_by[right], default=0):
            spans[left] = spans[left].union(spans.pop(right))
            used_by[left] |= used_by.pop(right)
    return spans


def _column_of(phrase: Phrase, columns: list[Box]) -> int:
    return max(range(len(columns)), key=lambda index: _overlap(columns[index], phrase.box))


def _overlap(first: Box, second: Box) -> float:
    return min(first.right, second.right) - max(first.left, second.left)


def _find_superscripts(line: list[int], text: PageText) -> Iterator[list[int]]:
    """Yield runs of small characters above the baseline. Unmarked, 10⁶ would read as 106."""
    base_index, run = line[0], list[int]()
    for index in line:
        base, box = text.box(base_index), text.box(index)
        is_next = run or abs(box.left - base.right) < base.height / 4
        if is_next and box.height < MAX_SUPERSCRIPT_SIZE * base.height:
            base_ink = text.tight_box(base_index)
            min_bottom = base_ink.bottom + MIN_SUPERSCRIPT_RISE * base_ink.height
            if text.tight_box(index).bottom > min_bottom:
                run.append(index)
                continue
        if run:
            yield run
        base_index, run = index, []
    if run:
        yield run


def _find_struck_runs(line: list[int], strikes: list[Box], text: PageText) -> Iterator[list[int]]:
    """Yield runs with a stroke through them. A stroke far longer than the text is a grid line."""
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


def _find_check_boxes(shapes: list[pdfium.PdfObject]) -> list[Note]:
    """Find a page's small squares, if a cross or a tick is drawn in any of them."""
    squares, strokes = {}, []
    for shape in shapes:
        box = Box(*shape.get_bounds())
        shorter, longer = sorted([box.width, box.height])
        if longer > MAX_CHECK_BOX_PT or shorter < MIN_CHECK_BOX_PT / 2:
            continue
        num_segments = raw.FPDFPath_CountSegments(shape.raw)
        if num_segments <= MAX_TICK_SEGMENTS:
            strokes.append(box)
        elif num_segments <= MAX_SQUARE_SEGMENTS and shorter > max(longer - 1, MIN_CHECK_BOX_PT):
            # A square may be drawn twice, to fill it and to outline it.
            squares[round(box.left / 3), round(box.bottom / 3)] = box
    is_ticked = {box: any(_is_mark_in(box, each) for each in strokes) for box in squares.values()}
    if not any(is_ticked.values()):
        return []
    return [Note("☒" if is_ticked[box] else "☐", box, precedes_label=True) for box in is_ticked]


def _is_mark_in(square: Box, stroke: Box) -> bool:
    """Whether a stroke is a square's tick. One that runs far past it is an error bar."""
    both = square.union(stroke)
    return max(both.width, both.height) < 1.3 * square.width
