"""The terminal during a reply: final rows, below them rows that still change, and a bottom bar."""

import os
import signal
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
SAVE_CURSOR, RESTORE_CURSOR = "\x1b7", "\x1b8"
ERASE_RIGHT, ERASE_BELOW = "\x1b[K", "\x1b[J"
BEGIN_FRAME, END_FRAME = "\x1b[?2026h", "\x1b[?2026l"
MARK_PASTES, UNMARK_PASTES = "\x1b[?2004h", "\x1b[?2004l"
# Indices into what termios.tcgetattr returns.
LOCAL_FLAGS, CONTROL_CHARACTERS = 3, 6


class Screen:
    """Each frame is one write that overwrites the last, so nothing flickers.

    Between frames the cursor rests on the first changing row. However a resize rewraps the rows
    below, the next frame starts in the right place. rich's Live counts rows upwards to find
    that place, which goes wrong after a resize.
    """

    def __init__(self) -> None:
        self.console = Console(highlight=False)
        self.shown = ""

    def draw(
        self, final: Sequence[Text], live: Sequence[Text] = (), bar: Sequence[str] = ()
    ) -> None:
        if self.console.is_dumb_terminal:
            _write("".join(row.plain + "\n" for row in final))
            return
        width, height = self.console.size
        rows = [part for row in live[-height:] for part in self._split(row, width - 1)]
        # A row that scrolled off the top could never be changed again.
        rows = rows[-max(height - 2, 1) :] or [Text()]
        frame = self._rows(rows, width) + ERASE_BELOW
        if bar:
            bottom = Text(fitted(bar, width), "dim")
            frame += f"{SAVE_CURSOR}\x1b[{height}B{self._codes(bottom)}{RESTORE_CURSOR}"
        frame += f"\x1b[{len(rows)}A"
        if final or frame != self.shown:
            # Rows are wrapped to the whole width, so a frame starts in the first column.
            _write(f"{BEGIN_FRAME}\r{self._rows(final, width)}{frame}{END_FRAME}")
            self.shown = frame

    def row(self, drawn: RenderableType) -> Text:
        """The first row of something that rich draws, fitted to the window."""
        options = self.console.options.update_width(max(self.console.width - 1, 1))
        first, *_ = self.console.render_lines(drawn, options, pad=False)
        return Text.assemble(*((segment.text, segment.style or "") for segment in first))

    def _split(self, row: Text, width: int) -> list[Text]:
        return [row] if row.cell_len <= width else list(row.wrap(self.console, max(width, 2)))

    def _rows(self, rows: Sequence[Text], width: int) -> str:
        # After a row that ends in the last column, erasing would take its last character.
        return "".join(
            self._codes(row) + ("\n" if row and row.cell_len % width == 0 else ERASE_RIGHT + "\n")
            for row in rows
        )

    def _codes(self, row: Text) -> str:
        with self.console.capture() as capture:
            self.console.print(row, end="", soft_wrap=True)
        return capture.get()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Hide the cursor and keep frames whole, except while Ctrl-Z has the command suspended."""
        if self.console.is_dumb_terminal:
            yield
            return

        changes = ExitStack()

        def begin() -> None:
            changes.enter_context(_whole_frames())
            changes.callback(_write, SHOW_CURSOR)
            _write(HIDE_CURSOR)

        def suspend(*_: object) -> None:
            _write(ERASE_BELOW)
            _drop_typeahead()
            changes.close()
            signal.raise_signal(signal.SIGSTOP)
            begin()

        before = signal.signal(signal.SIGTSTP, suspend)
        try:
            begin()
            yield
        except KeyboardInterrupt:
            _drop_typeahead()
            raise
        finally:
            changes.close()
            signal.signal(signal.SIGTSTP, before)


def fitted(bar: Sequence[str], width: int) -> str:
    """The bottom bar's parts on one row. A narrow window loses the last ones."""
    while len(bar) > 1 and cell_len(" · ".join(bar)) >= width:
        bar = bar[:-1]
    row = Text(" · ".join(bar))
    row.truncate(width - 1, overflow="ellipsis")
    return row.plain


@contextmanager
def keys_held() -> Iterator[None]:
    """Keep what is typed or pasted during a reply off the screen, and whole for the next prompt."""
    before = termios.tcgetattr(sys.stdin)
    quiet = termios.tcgetattr(sys.stdin)
    quiet[LOCAL_FLAGS] &= ~(termios.ECHO | termios.ICANON)
    quiet[CONTROL_CHARACTERS][termios.VMIN] = 1
    mark, unmark = ("", "") if Console().is_dumb_terminal else (MARK_PASTES, UNMARK_PASTES)
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        _write(mark)
        yield
    finally:
        _write(unmark)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


@contextmanager
def _whole_frames() -> Iterator[None]:
    """Turn off the echo, which could land inside a frame, and the flush that signal keys cause.

    Without NOFLSH, Ctrl-C discards the part of a frame that a slow terminal has yet to read, and
    the next frame is drawn below the rows that it should replace.
    """
    if not _is_in_foreground():
        yield
        return
    before, quiet = termios.tcgetattr(sys.stdout), termios.tcgetattr(sys.stdout)
    quiet[LOCAL_FLAGS] = quiet[LOCAL_FLAGS] & ~termios.ECHO | termios.NOFLSH
    try:
        termios.tcsetattr(sys.stdout, termios.TCSANOW, quiet)
        yield
    finally:
        # If the modes were set already, another command is drawing here, and restores them.
        if quiet != before and _is_in_foreground():
            termios.tcsetattr(sys.stdout, termios.TCSANOW, before)


def _drop_typeahead() -> None:
    """Discard unread input, as Ctrl-C and Ctrl-Z do without NOFLSH, so that no shell runs it."""
    if _is_in_foreground():
        termios.tcflush(sys.stdout, termios.TCIFLUSH)


def _is_in_foreground() -> bool:
    """A background job that changes its terminal's modes is stopped by SIGTTOU."""
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return False


def _write(text: str) -> None:
    print(text, end="", flush=True)
