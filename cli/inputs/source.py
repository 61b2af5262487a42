"""Read a file or a pipe of rows in chunks, so that it may have any size."""

import codecs
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from fireside.cli.inputs.files import detect_encoding, report_read_errors
from fireside.cli.inputs.overlap import register_input
from fireside.runtime.core.encoding import MAX_CHARACTERS, codec_name
from fireside.runtime.core.errors import InvalidRequest

SAMPLE_BYTES = 2**16
# A BOM, or a NUL in the first line, means UTF-16 or binary. A later NUL fails only its own row.
WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|\s*+[^\r\n\0]*+[\r\n]?\0")
# Stands for bytes that do not decode, so that they fail only their own row.
BAD_BYTES = "\udcff"
codecs.register_error("fireside.mark", lambda error: (BAD_BYTES, error.end))


class Source:
    def __init__(self, path: Path | None, encoding: str | None = None) -> None:
        """Open `path`, or stdin for None. With no `encoding`, it is detected."""
        self.name = str(path or "stdin")
        self.suffix = path.suffix.lower() if path else ""
        with report_read_errors(self.name):
            raw = io.FileIO(path or 0, closefd=bool(path))
            register_input(raw.fileno(), self.name)
            buffered = io.BufferedReader(raw, SAMPLE_BYTES)
            self._file: IO[bytes] = buffered
            # The offset at which each pass starts. It is None for a pipe, which is read once.
            self._start_offset = (
                raw.tell() if stat.S_ISREG(os.fstat(raw.fileno()).st_mode) else None
            )
            self.head = buffered.peek(SAMPLE_BYTES)
        self._explicit_encoding = encoding and codec_name(encoding)
        self._detected_encoding = ""

    @property
    def is_stream(self) -> bool:
        return self._start_offset is None

    @property
    def encoding(self) -> str:
        if not (self._explicit_encoding or self._detected_encoding):
            sample = self.head if WIDE_START.match(self.head) else self._sample()
            self._detected_encoding = detect_encoding(sample, self.name)
        return self._explicit_encoding or self._detected_encoding

    def first_lines(self) -> list[str]:
        """Return the stripped, non-blank lines among the bytes that have arrived so far."""
        text = self.head.decode(self.encoding, "replace").removeprefix("\ufeff")
        return list(filter(None, map(str.strip, re.split(r"[\r\n]", text))))

    def spool(self) -> None:
        """Copy a pipe to a temporary file, so that it can be read more than once."""
        if self.is_stream:
            from tempfile import TemporaryFile

            copy = TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(self._file, copy)
            self._file, self._start_offset = copy, 0
            self.head = self.rewind().read(SAMPLE_BYTES)
            # The first chunk of a pipe may have been all ASCII.
            if self._detected_encoding == "utf-8":
                self._detected_encoding = ""

    def rewind(self) -> IO[bytes]:
        """Seek back to the start, unless this is a pipe, and return the file."""
        if self._start_offset is not None:
            self._file.seek(self._start_offset)
        return self._file

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Open the text from its start, with LF line ends."""
        with report_read_errors(self.name):
            encoding = self.encoding
            file = io.TextIOWrapper(self.rewind(), encoding, "fireside.mark")
            try:
                yield file
            except UnicodeError:
                raise InvalidRequest(
                    f"{self.name} has no byte-order mark, which {encoding} needs",
                    f"pass --encoding {encoding}-le or {encoding}-be",
                ) from None
            finally:
                # The wrapper would close the file, which may be read again.
                if not file.closed:
                    file.detach()

    def lines(self) -> Iterator[str]:
        """Yield each line with its line end. An overlong one is cut just past the limit."""
        with self.text() as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                rest = line
                while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):
                    rest = file.readline(MAX_CHARACTERS + 1)
                # Files that were joined with `cat` have a byte-order mark further down too.
                yield line if len(line) > MAX_CHARACTERS else line.removeprefix("\ufeff")

    def _sample(self) -> bytes:
        """Pick bytes for detecting the encoding. Of a long file, those are its non-ASCII lines."""
        if self.is_stream or len(self.head) < SAMPLE_BYTES:
            # A pipe's first chunk may end in the middle of a character.
            is_cut = self.is_stream and not self.head[-1:].isascii()
            whole_lines = self.head.rpartition(b"\n")[0] if is_cut else b""
            return (whole_lines or self.head).replace(b"\0", b"")
        sample = b""
        with report_read_errors(self.name):
            file = self.rewind()
            while len(sample) < SAMPLE_BYTES and (chunk := file.read(SAMPLE_BYTES)):
                chunk += file.readline(SAMPLE_BYTES)
                if not chunk.isascii():
                    sample += b"".join(row for row in chunk.splitlines(True) if not row.isascii())
        return sample.replace(b"\0", b"")
