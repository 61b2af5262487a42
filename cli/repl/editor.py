"""Where the user writes a message: the prompt with its keys and history, and $EDITOR."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.styles import Style

from fireside.cli.inputs.files import read_text
from fireside.cli.terminal.output import note
from fireside.cli.terminal.screen import format_status_bar
from fireside.runtime.core import system, waiting
from fireside.runtime.core.errors import FiresideError

QUOTES = '"""'
HANDOVER_TIMEOUT_S = 3
# A command is one line, except for /system. "/etc/hosts is odd" is a message.
COMMAND = re.compile(r"/(?:set +)?system\s(?s:.*)|/(?:\?|[a-z]+)(?: .*)?\s*", re.IGNORECASE)
OPENING_QUOTES = re.compile(r'(?:/(?:set +)?system +)?"""')
STYLE = Style.from_dict(
    {
        "prompt": "bold ansigreen",
        "bottom-toolbar": "noreverse dim",
        "completion-menu": "bg:default fg:default",
        "completion-menu.completion": "bg:default fg:ansicyan",
        "completion-menu.completion.current": "bg:default fg:ansicyan reverse",
        "completion-menu.meta.completion": "bg:default fg:default dim",
        "completion-menu.meta.completion.current": "bg:default fg:default nodim",
    }
)


class Editor:
    def __init__(
        self,
        read_history: Callable[[], list[str]],
        completer: Completer,
        status_bar: Callable[[], list[str]],
    ) -> None:
        """`read_history` gives the saved chats' questions. What is typed here stays in memory."""
        self._read_history = read_history
        self._typed: list[str] = []
        # The first line of a paste into the empty prompt. Text that starts with it is sent as it
        # is, even if it looks like a command or opens triple quotes.
        self._pasted_line = ""
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(self._enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add(Keys.BracketedPaste, filter=~is_searching)(self._paste)
        self.prompt: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            placeholder=lambda: [] if is_searching() else [("dim", "Send a message (/? for help)")],
            search_ignore_case=True,
            completer=completer,
            reserve_space_for_menu=6,
            key_bindings=keys,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            bottom_toolbar=lambda: format_status_bar(
                status_bar(), shutil.get_terminal_size().columns
            ),
            style=STYLE,
            enable_suspend=True,
            # The prompt can show only a screenful, so the caller prints what was sent.
            erase_when_done=True,
        )

    def read(self) -> tuple[str, bool]:
        """Read a text, and whether it is a command. Ctrl-C and Ctrl-D raise, as in `input`."""
        self._pasted_line = ""
        # Read each time, since another terminal may delete a chat.
        earlier = [text for text in self._read_history() if text not in self._typed]
        self.prompt.default_buffer.history = InMemoryHistory(earlier + self._typed)
        # Windows' console delivers an emoji as two surrogates, which this joins.
        typed = self.prompt.prompt().encode("utf-16", "surrogatepass")
        text = typed.decode("utf-16", "surrogatepass")
        if self._typed[-1:] != [text]:
            self._typed.append(text)
        if self._starts_pasted(text):
            return text, False
        return strip_triple_quotes(text), bool(COMMAND.fullmatch(text))

    def _starts_pasted(self, text: str) -> bool:
        return bool(self._pasted_line) and text.startswith(self._pasted_line)

    def _enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        opening = None if self._starts_pasted(buffer.text) else OPENING_QUOTES.match(buffer.text)
        if opening and QUOTES not in buffer.text[opening.end() :]:
            buffer.insert_text("\n")
        elif buffer.text.strip():
            buffer.validate_and_handle()

    def _paste(self, event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        if not event.current_buffer.text and "\n" in text.strip():
            self._pasted_line = text.partition("\n")[0] + "\n"
        event.current_buffer.insert_text(text)


def strip_triple_quotes(text: str) -> str:
    """Remove the triple quotes around `text`, if it has them."""
    inner = re.fullmatch(r'"""\n?(.*?)\n?"""\s*', text, re.DOTALL)
    return inner[1] if inner else text


def edit_in_editor(text: str) -> str:
    """Open `text` in the user's editor, and return what they save."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or system.DEFAULT_EDITOR
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "message.md")
        file.write_text(text, encoding="utf-8")
        started_at = time.perf_counter()
        if status := system.run_editor(editor, file):
            raise FiresideError(
                f"{editor} ended with status {status}, so nothing was sent",
                "set EDITOR to choose another editor",
            )
        # Windows 11's Notepad may hand the file to a window that is already open, and exit.
        is_early = system.IS_WINDOWS and time.perf_counter() - started_at < HANDOVER_TIMEOUT_S
        if is_early and read_text(file) == text:
            note("save the file in the editor, then press Enter")
            waiting.read_line()
        return read_text(file).rstrip()
