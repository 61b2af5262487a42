"""`fireside logs`: show or follow the log of this home's servers."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn

import typer

from fireside.cli.terminal.output import note
from fireside.runtime.core import system
from fireside.runtime.core.text import printable

commands = typer.Typer()

TERMINAL_LINES = 40
POLL_INTERVAL_S = 0.2


@commands.command()
def logs(
    follow: Annotated[
        bool, typer.Option("-f", "--follow", help="Go on showing new lines, until Ctrl-C.")
    ] = False,
    count: Annotated[
        int | None,
        typer.Option(
            "-n",
            "--lines",
            metavar="N",
            min=0,
            help=f"Only the last N; unless given, {TERMINAL_LINES} on a terminal and else all.",
        ),
    ] = None,
) -> None:
    """Show the server's log: each request, each error's cause, and never a prompt.

    Examples:
      fireside logs -f
      fireside logs | grep ' 500 '
    """
    from fireside.runtime.core import logfile

    path, lines = logfile.path(), []
    with suppress(FileNotFoundError):
        lines += logfile.backup_path().read_bytes().splitlines(keepends=True)
    file = _open(path)
    lines += file.readlines() if file else []
    if not lines:
        note(f"nothing is logged yet, in {path}")
    if count is None and sys.stdout.isatty() and len(lines) > TERMINAL_LINES:
        count = TERMINAL_LINES
        note(f"the last {count} of {len(lines):,} lines; -n shows more")
    _show(b"".join(lines if count is None else lines[max(0, len(lines) - count) :]))
    if follow:
        _follow(path, file)


def _follow(path: Path, file: BinaryIO | None) -> NoReturn:
    while True:
        time.sleep(POLL_INTERVAL_S)
        # Opened before the old one's last lines are read, so that a rotation loses none.
        current = _open(path)
        if file:
            with file:
                _show(file.read())
                if current and os.path.sameopenfile(file.fileno(), current.fileno()):
                    was_truncated = os.fstat(current.fileno()).st_size < file.tell()
                    current.seek(0 if was_truncated else file.tell())
        file = current


def _open(path: Path) -> BinaryIO | None:
    try:
        return open(path, "rb", opener=system.open_file)
    except FileNotFoundError:
        return None


def _show(data: bytes) -> None:
    print(printable(data.decode(errors="replace")), end="", flush=True)
