"""Reading the text that users hand over, with an error that says why when it cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fireside.cli.inputs.overlap import register_input
from fireside.cli.terminal.output import note
from fireside.runtime.core.encoding import MAX_CHARACTERS as MAX_CHARACTERS
from fireside.runtime.core.encoding import (
    EncodingError,
    check_length,
    decode,
    encoding_of,
    usual_name,
)
from fireside.runtime.core.errors import InvalidRequest

# No character takes more than four bytes.
MAX_BYTES = 4 * MAX_CHARACTERS


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A text file, or stdin for None, without its byte-order mark and with plain line ends."""
    return as_text(read_bytes(path, MAX_BYTES), path or "stdin", encoding)


def read_bytes(path: Path | None, limit: int) -> bytes:
    """A file, or stdin for None. One that is longer than `limit` gives one byte more."""
    with reading(path or "stdin"), open(path or 0, "rb", closefd=bool(path)) as file:
        register_input(file.fileno(), str(path or "stdin"))
        return file.read(limit + 1)


def as_text(data: bytes, name: Path | str, encoding: str | None = None) -> str:
    if len(data) > MAX_BYTES and b"\0" not in data:
        check_length(len(data), str(name))
    codec = encoding or detected(data, name)
    with naming_the_flag():
        if (text := decode(data, codec, str(name))) is None:
            raise not_text(name)
    check_length(len(text), str(name))
    return text


def detected(data: bytes, name: Path | str) -> str:
    """The encoding of these bytes. A code page is told, so that the user can check it."""
    with naming_the_flag():
        if not (codec := encoding_of(data, str(name))):
            raise not_text(name)
    if not codec.startswith("utf"):
        note(f"{name} is not UTF-8, and is read as {usual_name(codec)}")
    return codec


@contextmanager
def naming_the_flag() -> Iterator[None]:
    try:
        yield
    except EncodingError as error:
        raise EncodingError(error.message, f"{error.hint}, or pass --encoding NAME") from None


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Turn a failure to read `name` into an error that says why."""
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None


def not_text(name: Path | str) -> InvalidRequest:
    return InvalidRequest(
        f"{name} is binary", "convert it to text first (pandoc reads Word and most other formats)"
    )


def utf8(text: str, name: str) -> str:
    """Refuse text from the system in which Python has kept bytes that it could not decode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(
            f"{name} is not UTF-8 text", "use UTF-8; iconv converts to it"
        ) from None
    return text
