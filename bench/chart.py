"""The chart: how many times better than each peer fireside was, row by row."""

from html import escape
from math import log2
from statistics import median

from bench.report import times
from bench.results import LLAMA, OLLAMA, TUNED, Goal, Result

COLOURS = {LLAMA: "#e8a33d", TUNED: "#c8452c", OLLAMA: "#5b7c99"}
WIDTH, TOP, BAR, GAP = 860, 70, 13, 14
# Where a tie lies, and the pixels for each doubling; longer bars are cut to these ratios.
TIE, DOUBLING = 420, 75
LEAST, MOST = 0.5, 32


def chart(results: list[Result]) -> str:
    pitch = BAR * len(COLOURS) + GAP
    bottom = TOP + pitch * len(results)
    shapes = [f'<rect width="{WIDTH}" height="{bottom + 30}" rx="8" fill="#fff"/>']
    shapes.append(_text(20, 26, "How many times better fireside is than", 'font-weight="bold"'))
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = 20 + 160 * index
        shapes.append(f'<rect x="{x}" y="38" width="12" height="12" fill="{colour}"/>')
        shapes.append(_text(x + 18, 49, name))
    for ratio in [0.5, 1, 2, 4, 8, 16, 32]:
        colour = "#222" if ratio == 1 else "#e4e4e4"
        shapes.append(f'<path d="M{_x(ratio)} {TOP - 8}V{bottom}" stroke="{colour}"/>')
        shapes.append(_text(_x(ratio), bottom + 18, f"{ratio:g}×", 'text-anchor="middle"'))
    for index, result in enumerate(results):
        shapes += _bars(result, TOP + pitch * index)
    size = f'viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _bars(result: Result, top: int) -> list[str]:
    shapes = [_text(20, top + 24, result.row.title)]
    for index, (name, colour) in enumerate(COLOURS.items()):
        y, label = top + BAR * index, "missing"
        end = TIE
        if scores := result.scores(Goal(name, (name,))):
            x, low, high = _x(median(scores)), _x(min(scores)), _x(max(scores))
            shapes.append(f'<path d="M{TIE} {y + 6}H{x}" stroke="{colour}" stroke-width="11"/>')
            shapes.append(f'<path d="M{low} {y + 6}H{high}" stroke="#222"/>')
            end, label = max(TIE, high), times(median(scores))
        shapes.append(_text(end + 6, y + 10, label, 'font-size="11"'))
    return shapes


def _x(ratio: float) -> int:
    return round(TIE + DOUBLING * log2(min(max(ratio, LEAST), MOST)))


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="#222" {style}>{escape(words)}</text>'
