"""How `serve` and `worker` show the key that they made."""

import sys
from typing import Annotated

import typer

PrintKey = Annotated[
    bool, typer.Option("--print-key", help="Print the key that callers need, and exit.")
]


def key_for_stderr(key: str, command: str) -> str:
    """The key on a terminal. Any other stderr may be a log or a journal, which must not hold it."""
    return key if sys.stderr.isatty() else f"`fireside {command} --print-key` shows it"
