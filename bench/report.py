"""Results as Markdown tables, and their places in docs/performance.md."""

import re
from collections.abc import Callable
from statistics import median

from bench.results import Goal, Result
from fireside.runtime.core.errors import FiresideError

VERDICTS = {"met": "met", "missed": "**missed**", "open": "open"}


def table(results: list[Result]) -> str:
    """A line for each row, then where the figures come from."""
    if not results:
        return "Not measured yet."
    groups = [results[:1]]
    for result in results[1:]:
        # A row that shares no entrant with those above it starts a table of its own.
        if all(result.values.keys().isdisjoint(above.values) for above in groups[-1]):
            groups.append([])
        groups[-1].append(result)
    return "\n\n".join([*map(_grid, groups), _sources(results)])


def _grid(results: list[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.values))
    lines = [["Workload", "Rounds", *names, "Compared"], ["---"] * (len(names) + 3)]
    for result in results:
        row, rounds = result.row, max(map(len, result.values.values()))
        figures = [_figure(result.values.get(name)) for name in names]
        goals = "<br>".join(_comparison(result, goal) for goal in row.goals)
        lines.append([f"{row.title}, {row.unit}", str(rounds), *figures, goals])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fill(page: str, name: str, text: str) -> str:
    """Replace what lies between the page's two marks of that name."""
    start, end = f"<!-- bench: {name} -->", f"<!-- end: {name} -->"
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    if not pattern.search(page):
        raise FiresideError(f"the page has no place for {name}", f"add {start} and {end}")
    return pattern.sub(lambda _: f"{start}\n{text}\n{end}", page)


def number(value: float) -> str:
    """Three significant digits, or every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{number(ratio)}×"


def _figure(values: list[float] | None) -> str:
    if values is None:
        return ""
    return _spread(values, number) if values else "missing"


def _spread(values: list[float], show: Callable[[float], str]) -> str:
    middle = show(median(values))
    return f"{middle} ({show(min(values))}–{show(max(values))})" if len(values) > 1 else middle


def _comparison(result: Result, goal: Goal) -> str:
    scores, unit = result.scores(goal), result.row.unit
    if not scores:
        found = f"not compared with {goal.label}"
    elif goal.margin is None:
        found = f"{_spread(scores, times)} {goal.label}"
    elif goal.against:
        found = f"{_spread(scores, number)} {unit} over {goal.label}"
    else:
        found = goal.label
    if not (verdict := result.verdict(goal)):
        return found
    target = f"{goal.ratio:g}×" if goal.margin is None else f"{goal.margin:g} {unit}"
    return f"{found}; target {target}, {VERDICTS[verdict]}"


def _sources(results: list[Result]) -> str:
    keys: dict[tuple[str, int], list[str]] = {}
    for result in results:
        keys.setdefault((result.setup, result.seed), []).append(result.row.key)
    return "\n".join(
        f"- `scripts/bench {' '.join(rows)} --seed {seed}`: {setup}."
        for (setup, seed), rows in keys.items()
    )
