"""Text on its way out to the user, and in from the files that users write."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import json

from fireside.runtime.errors import FiresideError, InvalidRequest
from fireside.templates.events import Notice

# Several times what the longest context holds.
MAX_CHARACTERS = 16 * 10**6

# Whole escape sequences first, then any control character but tab and newline. With every ESC
# gone, a sequence that is split between two pieces of a reply is harmless too.
CONTROLS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)

_status = ""


def printable(text: str) -> str:
    """`text` without the codes that a terminal would obey."""
    return CONTROLS.sub("", text)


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
    _say("", text, "2")


def warn(text: str) -> None:
    _say("warning: ", text, "33")


def tell(notice: Notice) -> None:
    (warn if notice.warning else note)(notice.text)


def report(error: FiresideError) -> None:
    _say("error: ", error.message, "31")
    if error.hint:
        _say("hint: ", error.hint, "36")


def explained(error: OSError) -> FiresideError:
    where = f"{error.filename}: " if error.filename else ""
    refused = error.errno in (errno.EACCES, errno.EROFS)
    hint = "make it and its folder writable for you, or use another place" if refused else ""
    return FiresideError(f"{where}{error.strerror or error}", hint)


def status_line(text: str) -> None:
    """Show on a terminal how a wait is going, over the last such line. "" takes it away."""
    global _status
    if text != _status and _is_fancy():
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print(f"\r{text[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
        _status = text


def _say(label: str, text: str, style: str) -> None:
    """One line on stderr. The style goes on the label, or on the text if there is none."""
    status_line("")
    text = printable(text)
    if _is_fancy() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{style}m{label}\x1b[0m{text}" if label else f"\x1b[{style}m{text}\x1b[0m"
    else:
        text = label + text
    print(text, file=sys.stderr, flush=True)


def _is_fancy() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def read_text(path: Path | None) -> str:
    """A text file, or stdin for None, without its byte-order mark and with plain line ends."""
    name = path or "stdin"
    with reading(name), open(path or 0, encoding="utf-8-sig", closefd=bool(path)) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if "\0" in text:
        raise not_text(name)
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequest(
            f"{name} has more than {MAX_CHARACTERS:,} characters, which no context holds",
            "split it, or pass the part that matters",
        )
    return text


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Turn a failure to read `name` into an error that says why."""
    try:
        yield
    except UnicodeDecodeError:
        raise not_text(name) from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None


def not_text(name: Path | str) -> InvalidRequest:
    return InvalidRequest(
        f"{name} is binary, or text in an encoding other than UTF-8",
        "convert it first (iconv, pdftotext); a picture goes with --image",
    )
