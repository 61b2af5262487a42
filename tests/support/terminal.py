"""A command running in a pseudo-terminal, with the screen that a user would see."""

import os
import select
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pyte
import pytest

from fireside.runtime.core import system
from tests.conftest import FIRESIDE

PLACEHOLDER = "> Send a message"


class Screen(pyte.HistoryScreen):
    # HistoryScreen's own is there for paging, and makes every access ten times slower.
    __getattribute__ = object.__getattribute__

    def select_graphic_rendition(self, *codes, **options):
        """pyte knows no dim text, so it is kept as `blink`, which fireside never uses."""
        if 38 not in codes and 48 not in codes:
            codes = [5 if code == 2 else code for code in codes]
        super().select_graphic_rendition(*codes, **options)


def _start_in_pty(command, columns, lines, options):
    import fcntl
    import termios

    descriptor, slave = os.openpty()
    master = os.fdopen(descriptor, "r+b", buffering=0)
    master.slave_name = os.ttyname(slave)
    termios.tcsetwinsize(master, (lines, columns))
    process = subprocess.Popen(
        command,
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        **options,
    )
    os.close(slave)
    return process, master


def _start_in_console(command, columns, lines, options):
    if command[0] != FIRESIDE:
        pytest.skip("needs a POSIX shell")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        console = Path(__file__).parent / "windows/console.py"
        arguments = map(str, [console, listener.getsockname()[1], columns, lines, *command[1:]])
        options["env"] |= system.PYTHON_VARIABLES
        process = subprocess.Popen([system.PYTHON, "-P", *arguments], **options, **system.DETACHED)
        with listener.accept()[0] as connection:
            return process, connection.makefile("rwb", buffering=0)


class Terminal:
    def __init__(self, command, columns=80, lines=24, env=None, **options):
        self.screen = Screen(columns, lines, history=100_000)
        self.stream = pyte.ByteStream(self.screen)
        self.received = b""
        # pyte answers the command's queries, such as for the cursor's position, through this.
        self.screen.write_process_input = self.type
        unset = ("COLUMNS", "LINES", "NO_COLOR", "VISUAL")
        inherited = {name: value for name, value in os.environ.items() if name not in unset}
        options["env"] = inherited | {"TERM": "xterm-256color"} | (env or {})
        start = _start_in_console if system.IS_WINDOWS else _start_in_pty
        self.process, self.master = start([str(word) for word in command], columns, lines, options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.master.close()

    def type(self, keys):
        for start in range(0, len(keys), 200):
            self.master.write(keys[start : start + 200].encode())
            if len(keys) > 200:
                self._read(0)

    def paste(self, text):
        self.type("\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~")

    def say(self, line):
        """Send a line, wait for the next prompt, and return the rows printed in between."""
        self.ready()
        start = self.row
        self.type(line + "\r")
        self.until(lambda: self.row > start and self.at_prompt)
        return "\n".join(self.rows(start)[: self.row - start]).rstrip()

    def ready(self):
        self.until(lambda: self.at_prompt)

    def expect(self, text):
        """Wait until `text` is on the screen."""
        self.until(lambda: text in "\n".join(self.visible))

    def until(self, condition, timeout_s=240):
        deadline = time.perf_counter() + timeout_s
        while not condition():
            assert time.perf_counter() < deadline, f"still waiting, with this screen:\n{self.text}"
            assert self._read(0.05) or condition(), f"the command has ended:\n{self.text}"

    def wait(self):
        """Read until the command ends, and return its exit status."""
        while self._read(0.05):
            pass
        return self.process.wait()

    def fill_output_buffer(self):
        """Fill the unread output with NULs, which draw nothing, and return how many fitted."""
        if system.IS_WINDOWS:
            pytest.skip("needs a pseudo-terminal")
        slave = os.open(self.master.slave_name, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
        written = 0
        # The command's own writes make the terminal unwritable too, but not for long.
        while select.select([], [slave], [], 0.3)[1]:
            with suppress(BlockingIOError):
                written += os.write(slave, bytes(1024))
        os.close(slave)
        return written

    def resize(self, columns):
        termios = pytest.importorskip("termios")
        self.screen.resize(columns=columns)
        termios.tcsetwinsize(self.master, (self.screen.lines, columns))

    @property
    def row(self):
        """The cursor's row, counted from the top of the scrollback."""
        return len(self.screen.history.top) + self.screen.cursor.y

    @property
    def at_prompt(self):
        """The prompt is empty, and the bar, which comes last, is drawn."""
        return self.rows(self.row)[0].startswith(PLACEHOLDER) and bool(self.bar)

    @property
    def bar(self):
        return self.visible[-1]

    @property
    def visible(self):
        return self.rows(len(self.screen.history.top))

    @property
    def text(self):
        return "\n".join(self.rows()).rstrip()

    def cells(self, start=0):
        """The rows of the scrollback and the screen, as pyte's characters."""
        lines = [
            *self.screen.history.top,
            *(self.screen.buffer[y] for y in range(self.screen.lines)),
        ]
        return [[line[x] for x in range(self.screen.columns)] for line in lines[start:]]

    def rows(self, start=0):
        return ["".join(cell.data for cell in row).rstrip() for row in self.cells(start)]

    def style(self, text):
        """Return the first cell of the last occurrence of `text`."""
        for cells, row in zip(self.cells()[::-1], self.rows()[::-1], strict=True):
            if text in row:
                return cells[row.index(text)]
        raise AssertionError(f"{text!r} is not on this screen:\n{self.text}")

    def _read(self, timeout_s):
        """Read the output that has come. Return False once the command has closed the terminal."""
        if not select.select([self.master], [], [], timeout_s)[0]:
            return True
        data = b""
        with suppress(OSError):
            data = self.master.read(65536)
        self.received += data
        self.stream.feed(data)
        return bool(data)
