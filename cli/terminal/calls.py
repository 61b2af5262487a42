"""A tool call and its result, as the user sees them."""

import shutil
from contextlib import suppress

from msgspec import DecodeError, json

from fireside.cli.terminal.output import shorten
from fireside.runtime.core.text import printable
from fireside.templates.conversation import Call

MAX_RESULT_ROWS = 4


def call_line(call: Call) -> str:
    """Format the whole call as it will run. The user approves this, so nothing is invisible."""
    arguments = call.arguments
    with suppress(DecodeError, RecursionError):
        arguments = json.format(json.encode(json.decode(arguments)), indent=0).decode()
    line = f"● {call.name} {arguments}"
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def result_lines(text: str) -> list[str]:
    """Format the first rows of a result."""
    width = max(shutil.get_terminal_size().columns - 6, 20)
    lines = printable(text).expandtabs(4).strip("\n").split("\n")
    rows = [shorten(line, width) for line in lines[:MAX_RESULT_ROWS]]
    if len(lines) > MAX_RESULT_ROWS:
        rows[-1] = f"… {len(lines) - MAX_RESULT_ROWS + 1:,} more lines"
    return [f"  {' ' if number else '└'} {row}" for number, row in enumerate(rows)]
