"""A list of the saved chats that narrows as the user types."""

import shutil
import sys
import time
from pathlib import PurePath

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output import create_output

from fireside.cli.history import chats
from fireside.cli.inputs.compose import stdin_is_terminal
from fireside.cli.terminal.output import table
from fireside.runtime.core.errors import InvalidRequest

MAX_ROWS = 12


def pick_chat(search: str = "") -> chats.Chat | None:
    """Let the user choose a chat. Return None if they leave the list."""
    if not (stdin_is_terminal() and sys.stderr.isatty()):
        raise InvalidRequest(
            "--resume needs a chat's id when there is no terminal to choose on",
            "list them with `fireside history`, or take the last with -c",
        )
    if not chats.summaries(limit=1):
        raise chats.no_chats_error()
    chosen = Picker(search).application.run()
    return chats.load(chosen) if chosen else None


class Picker:
    def __init__(self, search: str) -> None:
        self.query = Buffer(document=Document(search), multiline=False)
        self._last_query: str | None = None
        self._found: list[chats.ChatSummary] = []
        self.selected = 0
        keys = KeyBindings()
        for key, step in {"up": -1, "c-p": -1, "down": 1, "c-n": 1}.items():
            keys.add(key)(lambda _, step=step: self._move(step))
        keys.add("pageup")(lambda _: self._move(-MAX_ROWS))
        keys.add("pagedown")(lambda _: self._move(MAX_ROWS))
        keys.add("enter")(self._choose)
        for key in ("escape", "c-c", "c-d"):
            keys.add(key, eager=True)(lambda event: event.app.exit(result=""))
        field = BufferControl(self.query, [BeforeInput("Search chats: ", "bold ansigreen")])
        rows = Window(FormattedTextControl(self._rows), dont_extend_height=True)
        self.application: Application[str] = Application(
            Layout(HSplit([Window(field, height=1), rows])),
            key_bindings=keys,
            erase_when_done=True,
            output=create_output(sys.stderr),
        )

    @property
    def found(self) -> list[chats.ChatSummary]:
        """The matching chats, searched lazily so that a burst of keys costs one search."""
        if self._last_query != self.query.text:
            self._last_query, self.selected = self.query.text, 0
            self._found = chats.summaries(self.query.text.strip())
        return self._found

    def _move(self, step: int) -> None:
        last = len(self.found) - 1
        self.selected = max(min(self.selected + step, last), 0)

    def _choose(self, event: KeyPressEvent) -> None:
        if found := self.found:
            event.app.exit(result=found[self.selected].id)

    def _rows(self) -> StyleAndTextTuples:
        if not (found := self.found):
            return [("dim", "  no chat holds that text; Esc leaves")]
        height = max(min(MAX_ROWS, shutil.get_terminal_size().lines - 3), 1)
        first = self.selected // height * height
        cells = [
            [
                time.strftime("%b %d %H:%M", time.localtime(chat.updated)),
                PurePath(chat.model).name[:20],
                chat.label,
            ]
            for chat in found[first : first + height]
        ]
        rows: StyleAndTextTuples = [
            ("bold ansicyan", f"› {line}\n") if number == self.selected else ("", f"  {line}\n")
            for number, line in enumerate(table(cells), first)
        ]
        position = f"{self.selected + 1:,} of {len(found):,}"
        return [*rows, ("dim", f"  {position} · ↑↓ move · Enter opens · Esc leaves")]
