"""A process that reads one file from stdin and writes its text, or a `Failure`, to stdout.

PDFium is native code, so a client's file could crash or hang a server that ran it itself.
"""

import resource
import sys
from contextlib import suppress

from msgspec import msgpack

from fireside.runtime.core.encoding import decode
from fireside.runtime.core.errors import Failure, InvalidRequest
from fireside.runtime.core.pdf import is_pdf, pdf_text

MAX_SECONDS = 30
MAX_MEMORY = 2 * 2**30
MAX_CHARACTERS = 16_000_000


def _text(data: bytes) -> str:
    text = pdf_text(data, "the file") if is_pdf(data) else decode(data)
    if text is None:
        raise InvalidRequest("the file is neither a PDF nor text")
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequest(f"the file holds more than {MAX_CHARACTERS:,} characters")
    return text


def main() -> None:
    for kind, limit in [(resource.RLIMIT_CPU, MAX_SECONDS), (resource.RLIMIT_DATA, MAX_MEMORY)]:
        # macOS refuses a limit on memory, and any system one above the limit in force.
        with suppress(ValueError):
            resource.setrlimit(kind, (limit, limit))
    try:
        result: str | Failure = _text(sys.stdin.buffer.read())
    except InvalidRequest as error:
        result = Failure.of(error)
    sys.stdout.buffer.write(msgpack.encode(result))


if __name__ == "__main__":
    main()
