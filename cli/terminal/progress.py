"""Draws progress bars on stderr: for a load, a prefill, a batch, a pull or a build.

rich is imported only once there is something to draw, so that a quick call never pays for it.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from rich.console import Console
    from rich.live import Live
    from rich.progress import Progress

STAGE_LABELS = {"load": "Loading the model", "prompt": "Reading the prompt"}
# A bar appears only after this long, since for a shorter wait it would only flicker.
SHOW_DELAY_S = 0.25

Unit = Literal["fraction", "rows", "bytes"]

# The bars on screen: "main", and "below" for work in a background thread.
_lines: "dict[str, Progress]" = {}
_live: "Live | None" = None
# Held to change the bars, or to write a message while they are drawn.
draw_lock = threading.RLock()


def make_bar(console: "Console", total: float | None, unit: Unit = "fraction") -> "Progress":
    """Build a one-task display: a spinner and a label, then a bar if the total is known."""
    from rich import progress

    columns: list[progress.ProgressColumn] = [progress.SpinnerColumn(style="dim")]
    # A download is named on the line above, since its figures fill this one.
    if unit != "bytes":
        columns.append(progress.TextColumn("{task.description}", "dim", markup=False))
    if total is not None:
        columns += [
            progress.BarColumn(20, style="dim", complete_style="cyan", finished_style="cyan"),
            progress.TaskProgressColumn("{task.percentage:>3.0f}%", style="dim"),
        ]
    if unit == "bytes":
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    if total is not None and unit != "fraction":
        columns.append(progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, console=console)
    bar.add_task("", total=total)
    return bar


def show(label: str, done: float, total: float | None, unit: Unit = "fraction") -> None:
    """Draw or update the main bar, if stderr is a terminal. `clear` removes it."""
    if is_terminal():
        with draw_lock:
            _update("main", label, done, total, unit)


@contextmanager
def spinner(label: str) -> Iterator[None]:
    """Show a spinner while the block runs, unless it ends quickly."""
    timer = threading.Timer(SHOW_DELAY_S, show, [label, 0, None])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        clear()


def show_below(label: str, done: float, total: float | None) -> None:
    """Draw or update the second bar, for a background thread. It lasts until `end_below`."""
    with draw_lock:
        if "below" in _lines and _lines["below"].tasks[0].description != label:
            del _lines["below"]
        _update("below", label, done, total, "fraction")


def end_below() -> None:
    with draw_lock:
        _lines.pop("below", None)
        if not _lines:
            _hide()


def clear() -> None:
    """Erase the bars and end the main one. Call this before writing to the terminal."""
    with draw_lock:
        _hide()
        _lines.pop("main", None)


@contextmanager
def suspend() -> Iterator[None]:
    """Hide the bars while the block runs, and keep their estimates of speed."""
    with draw_lock:
        _hide()
        # A message written in the block calls `clear`, which drops the main bar.
        saved_lines = dict(_lines)
        yield
        _lines.update(saved_lines)
        redraw()


def redraw() -> None:
    global _live
    with draw_lock:
        if _lines and _live is None:
            from rich.console import Group
            from rich.live import Live

            def lines() -> Group:
                return Group(*filter(None, map(_lines.get, ["main", "below"])))

            # Left to itself, rich would send what is printed to stdout meanwhile to this console.
            _live = Live(
                console=_console(),
                get_renderable=lines,
                refresh_per_second=10,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            _live.start(refresh=True)
            # rich hides the cursor, and Ctrl-Z or a kill would leave the shell without one.
            _console().show_cursor()


def _update(line: str, label: str, done: float, total: float | None, unit: Unit) -> None:
    if line not in _lines:
        bar = make_bar(_console(), total, unit)
        # What was done before the bar appeared must not count towards the speed.
        bar.reset(bar.task_ids[0], completed=int(done), description=label)
        _lines[line] = bar
    _lines[line].update(_lines[line].task_ids[0], description=label, completed=done)
    redraw()


def _hide() -> None:
    global _live
    if _live is not None:
        _live.stop()
        _live = None


@cache
def _console() -> "Console":
    from rich.console import Console

    # On Windows rich asks stdout whether escape codes work, though that may be a pipe.
    return Console(stderr=True, legacy_windows=False)


def is_terminal() -> bool:
    """Whether stderr is a terminal that can redraw a line."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
