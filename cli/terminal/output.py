"""Print messages, tables and JSON, without control codes that a terminal would obey."""

import errno
import os
import re
import sys
from collections.abc import Callable

from msgspec import json

from fireside.cli.terminal import progress
from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.text import printable
from fireside.templates.events import Notice

# SGR codes.
DIM, RED, YELLOW, CYAN = "2", "31", "33", "36"


def to_json(value: object) -> str:
    """Encode one line of JSON, escaping also the DEL and C1 codes that a terminal would obey."""
    return re.sub("[\x7f-\x9f]", lambda code: f"\\u{ord(code[0]):04x}", json.encode(value).decode())


def print_json(value: object) -> None:
    """Print JSON, indented on a terminal and otherwise on one line."""
    print(json.format(to_json(value)) if sys.stdout.isatty() else to_json(value))


def table(rows: list[list[str]]) -> list[str]:
    """Format the rows as lines with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [printable("  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def shorten(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else text[:max_chars] + "…"


def note(text: str) -> None:
    print_styled("", text, DIM)


def warn(text: str) -> None:
    print_styled("warning: ", text, YELLOW)


def show_notice(notice: Notice) -> None:
    (warn if notice.warning else note)(notice.text)


def report(error: FiresideError) -> None:
    print_styled("error: ", error.message, RED)
    if error.hint:
        print_styled("hint: ", error.hint, CYAN)


def for_each_name(names: list[str], work: Callable[[str], None], past_tense: str) -> None:
    """Do `work` for every name, even if some fail, and then raise an error that lists those."""
    if len(names) == 1:
        work(names[0])
        return
    failed = []
    for name in names:
        try:
            work(name)
        except (FiresideError, OSError) as error:
            if isinstance(error, OSError) and system.is_closed_pipe(error):
                raise
            report(user_error(error))
            failed.append(name)
    if failed:
        listed = ", ".join(failed)
        raise FiresideError(f"{len(failed)} of {len(names)} were not {past_tense}: {listed}")


def user_error(error: FiresideError | OSError) -> FiresideError:
    """Word an OSError for the user, with a hint if permission was denied. Ours pass unchanged."""
    if isinstance(error, FiresideError):
        return error
    where = f"{error.filename}: " if error.filename else ""
    is_denied = error.errno in (errno.EACCES, errno.EROFS)
    hint = system.DENIED_HINT if is_denied else ""
    return FiresideError(f"{where}{error.strerror or error}", hint)


def print_styled(label: str, text: str, style: str) -> None:
    """Print a line on stderr. The SGR style goes on the label, or on the text if there is none."""
    text = printable(text)
    if progress.is_terminal() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{style}m{label}\x1b[0m{text}" if label else f"\x1b[{style}m{text}\x1b[0m"
    else:
        text = label + text
    with progress.draw_lock:
        progress.clear()
        print(text, file=sys.stderr, flush=True)
