"""A file or a pipe of rows, read a piece at a time so that its size does not matter."""

import codecs
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from fireside.cli.inputs.files import detected, reading
from fireside.cli.inputs.overlap import register_input
from fireside.runtime.core.encoding import MAX_CHARACTERS, codec_name
from fireside.runtime.core.errors import InvalidRequest

SAMPLE_BYTES = 2**16
# A NUL in the first line, or its end, is UTF-16 or binary. Further down, it spoils only its row.
WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|\s*+[^\r\n\0]*+[\r\n]?\0")
# Stands for bytes that do not decode, so that they spoil their own row alone.
BAD_BYTES = "\udcff"
codecs.register_error("fireside.mark", lambda error: (BAD_BYTES, error.end))


class Source:
    def __init__(self, path: Path | None, encoding: str | None = None) -> None:
        """`path` is None for stdin, and `encoding` None to find it out."""
        self.name = str(path or "stdin")
        self.suffix = path.suffix.lower() if path else ""
        with reading(self.name):
            raw = io.FileIO(path or 0, closefd=bool(path))
            register_input(raw.fileno(), self.name)
            buffered = io.BufferedReader(raw, SAMPLE_BYTES)
            self._file: BinaryIO = buffered
            # Where each reading starts. A pipe has no such place, and is read once.
            self._start = raw.tell() if stat.S_ISREG(os.fstat(raw.fileno()).st_mode) else None
            self.head = buffered.peek(SAMPLE_BYTES)
        self._named = encoding and codec_name(encoding)
        self._detected = ""

    @property
    def is_stream(self) -> bool:
        return self._start is None

    @property
    def encoding(self) -> str:
        if not (self._named or self._detected):
            sample = self.head if WIDE_START.match(self.head) else self._sample()
            self._detected = detected(sample, self.name)
        return self._named or self._detected

    def first_lines(self) -> list[str]:
        """The first lines that are not blank, stripped, as far as they have come."""
        text = self.head.decode(self.encoding, "replace").removeprefix("\ufeff")
        return list(filter(None, map(str.strip, re.split(r"[\r\n]", text))))

    def keep(self) -> None:
        """Let a pipe be read more than once, by copying it to a file that has no name."""
        if self.is_stream:
            from tempfile import TemporaryFile

            copy = TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(self._file, copy)
            self._file, self._start = copy, 0
            self.head = self.rewound().read(SAMPLE_BYTES)
            # The first piece of a pipe may have been all ASCII.
            if self._detected == "utf-8":
                self._detected = ""

    def rewound(self) -> BinaryIO:
        if self._start is not None:
            self._file.seek(self._start)
        return self._file

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """The text from its start, with plain line ends."""
        with reading(self.name):
            encoding = self.encoding
            file = io.TextIOWrapper(self.rewound(), encoding, "fireside.mark")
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
        """Each line with its end. Of one that passes the limit, only a character more is kept."""
        with self.text() as file:
            while line := file.readline(MAX_CHARACTERS + 1):
                rest = line
                while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):
                    rest = file.readline(MAX_CHARACTERS + 1)
                # Files that were joined with `cat` have a byte-order mark further down too.
                yield line if len(line) > MAX_CHARACTERS else line.removeprefix("\ufeff")

    def _sample(self) -> bytes:
        """The bytes that show the encoding: of a long file, the lines that are not ASCII."""
        if self.is_stream or len(self.head) < SAMPLE_BYTES:
            # A pipe's first piece may end in the middle of a character.
            is_cut = self.is_stream and not self.head[-1:].isascii()
            whole_lines = self.head.rpartition(b"\n")[0] if is_cut else b""
            return (whole_lines or self.head).replace(b"\0", b"")
        sample = b""
        with reading(self.name):
            file = self.rewound()
            while len(sample) < SAMPLE_BYTES and (piece := file.read(SAMPLE_BYTES)):
                piece += file.readline(SAMPLE_BYTES)
                if not piece.isascii():
                    sample += b"".join(row for row in piece.splitlines(True) if not row.isascii())
        return sample.replace(b"\0", b"")
