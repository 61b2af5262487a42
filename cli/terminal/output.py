"""Text on its way to the user: messages, tables and JSON, with no code that a terminal obeys."""

import errno
import os
import re
import sys
from collections.abc import Callable

from msgspec import json

from fireside.cli.terminal import progress
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.text import printable
from fireside.templates.events import Notice


def to_json(value: object) -> str:
    """One line of JSON. It may hold these control codes bare, but a terminal would obey them."""
    return re.sub("[\x7f-\x9f]", lambda code: f"\\u{ord(code[0]):04x}", json.encode(value).decode())


def print_json(value: object) -> None:
    """Indented on a terminal, and otherwise on one line."""
    print(json.format(to_json(value)) if sys.stdout.isatty() else to_json(value))


def table(rows: list[list[str]]) -> list[str]:
    """The rows as lines, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [printable("  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def note(text: str) -> None:
    say("", text, "2")


def warn(text: str) -> None:
    say("warning: ", text, "33")


def tell(notice: Notice) -> None:
    (warn if notice.warning else note)(notice.text)


def report(error: FiresideError) -> None:
    say("error: ", error.message, "31")
    if error.hint:
        say("hint: ", error.hint, "36")


def each_alone(names: list[str], work: Callable[[str], None], done: str) -> None:
    """Do `work` for every name, though some fail. The last error says which were not `done`."""
    if len(names) == 1:
        work(names[0])
        return
    failed = []
    for name in names:
        try:
            work(name)
        except BrokenPipeError:
            raise
        except (FiresideError, OSError) as error:
            report(explained(error) if isinstance(error, OSError) else error)
            failed.append(name)
    if failed:
        raise FiresideError(f"{len(failed)} of {len(names)} were not {done}: {', '.join(failed)}")


def explained(error: OSError) -> FiresideError:
    where = f"{error.filename}: " if error.filename else ""
    refused = error.errno in (errno.EACCES, errno.EROFS)
    hint = "make it and its folder writable for you, or use another place" if refused else ""
    return FiresideError(f"{where}{error.strerror or error}", hint)


def say(label: str, text: str, style: str) -> None:
    """One line on stderr. The style goes on the label, or on the text if there is none."""
    text = printable(text)
    if progress.is_terminal() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{style}m{label}\x1b[0m{text}" if label else f"\x1b[{style}m{text}\x1b[0m"
    else:
        text = label + text
    with progress.drawing:
        progress.clear()
        print(text, file=sys.stderr, flush=True)
