"""The terminal during a reply: final rows, below them rows that still change, and a bottom bar."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

from fireside.runtime.core import system

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
SAVE_CURSOR, RESTORE_CURSOR = "\x1b7", "\x1b8"
ERASE_RIGHT, ERASE_BELOW = "\x1b[K", "\x1b[J"
BEGIN_FRAME, END_FRAME = "\x1b[?2026h", "\x1b[?2026l"
BRACKETED_PASTE = "\x1b[?2004h", "\x1b[?2004l"


class Screen:
    """Each frame is one write that overwrites the last, so nothing flickers.

    Between frames the cursor rests on the first changing row. However a resize rewraps the rows
    below, the next frame starts in the right place. rich's Live counts rows upwards to find
    that place, which goes wrong after a resize.
    """

    def __init__(self) -> None:
        self.console = Console(highlight=False)
        self._last_frame = ""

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
            bottom = Text(format_status_bar(bar, width), "dim")
            frame += f"{SAVE_CURSOR}\x1b[{height}B{self._to_ansi(bottom)}{RESTORE_CURSOR}"
        frame += f"\x1b[{len(rows)}A"
        if final or frame != self._last_frame:
            # Rows are wrapped to the whole width, so a frame starts in the first column.
            _write(f"{BEGIN_FRAME}\r{self._rows(final, width)}{frame}{END_FRAME}")
            self._last_frame = frame

    def row(self, renderable: RenderableType) -> Text:
        """The first row of something that rich draws, fitted to the window."""
        options = self.console.options.update_width(max(self.console.width - 1, 1))
        first, *_ = self.console.render_lines(renderable, options, pad=False)
        return Text.assemble(*((segment.text, segment.style or "") for segment in first))

    def _split(self, row: Text, width: int) -> list[Text]:
        return [row] if row.cell_len <= width else list(row.wrap(self.console, max(width, 2)))

    def _rows(self, rows: Sequence[Text], width: int) -> str:
        # After a row that ends in the last column, erasing would take its last character.
        return "".join(
            self._to_ansi(row) + ("\n" if row and row.cell_len % width == 0 else ERASE_RIGHT + "\n")
            for row in rows
        )

    def _to_ansi(self, row: Text) -> str:
        with self.console.capture() as capture:
            self.console.print(row, end="", soft_wrap=True)
        return capture.get()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Hide the cursor and keep frames whole, except while Ctrl-Z has the command suspended."""
        if self.console.is_dumb_terminal:
            yield
            return

        cleanup = ExitStack()

        def begin() -> None:
            cleanup.enter_context(system.uninterrupted_output())
            cleanup.callback(_write, SHOW_CURSOR)
            _write(HIDE_CURSOR)

        def pause() -> None:
            _write(ERASE_BELOW)
            system.discard_typeahead()
            cleanup.close()

        with system.handle_suspend(pause, begin), cleanup:
            try:
                begin()
                yield
            except KeyboardInterrupt:
                system.discard_typeahead()
                raise


def format_status_bar(bar: Sequence[str], width: int) -> str:
    """The bottom bar's parts on one row. A narrow window loses the last ones."""
    while len(bar) > 1 and cell_len(" · ".join(bar)) >= width:
        bar = bar[:-1]
    row = Text(" · ".join(bar))
    row.truncate(width - 1, overflow="ellipsis")
    return row.plain


@contextmanager
def buffer_typeahead() -> Iterator[None]:
    """Keep what is typed or pasted during a reply off the screen, and whole for the next prompt."""
    enable, disable = ("", "") if Console().is_dumb_terminal else BRACKETED_PASTE
    with system.cbreak_mode():
        try:
            _write(enable)
            yield
        finally:
            _write(disable)


def _write(text: str) -> None:
    print(text, end="", flush=True)
