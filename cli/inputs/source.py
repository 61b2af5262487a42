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

from fireside.cli.inputs.files import MAX_CHARACTERS, not_text, reading, tell_encoding
from fireside.cli.inputs.overlap import register_input
from fireside.runtime.core.encoding import MARKS, encoding_of

SAMPLE_BYTES = 2**16
# Stands for bytes that do not decode, so that they spoil their own row alone.
BAD_BYTES = "\udcff"
codecs.register_error("fireside.mark", lambda error: (BAD_BYTES, error.end))


class Source:
    def __init__(self, path: Path | None) -> None:
        """`path` is None for stdin."""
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
        self._encoding = ""

    @property
    def is_stream(self) -> bool:
        return self._start is None

    @property
    def has_mark(self) -> bool:
        return self.head.startswith((codecs.BOM_UTF8, *MARKS))

    @property
    def encoding(self) -> str:
        if not self._encoding:
            marked = self.has_mark and encoding_of(self.head[:4])
            if not marked and b"\0" in re.split(rb"[\r\n]", self.head.lstrip())[0]:
                raise not_text(self.name)
            self._encoding = marked or encoding_of(self._sample()) or "utf-8"
            tell_encoding(self._encoding, self.name)
        return self._encoding

    def first_line(self) -> str:
        """The first line that is not blank, as far as it has come."""
        text = self.head.decode(self.encoding, "replace").lstrip("\ufeff \t\r\n")
        return re.split(r"[\r\n]", text)[0].strip()

    def keep(self) -> None:
        """Let a pipe be read more than once, by copying it to a file that has no name."""
        if self.is_stream:
            from tempfile import TemporaryFile

            copy = TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(self._file, copy)
            self._file, self._start = copy, 0
            self.head = self.rewound().read(SAMPLE_BYTES)
            # The first piece of a pipe may have been all ASCII.
            if self._encoding == "utf-8":
                self._encoding = ""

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
        """Lines that are not ASCII, which alone show the encoding, wherever they are."""
        sample = b""
        with reading(self.name):
            file = io.BytesIO(self.head) if self.is_stream else self.rewound()
            while len(sample) < SAMPLE_BYTES and (piece := file.read(SAMPLE_BYTES)):
                piece += file.readline(SAMPLE_BYTES)
                if not piece.isascii():
                    sample += b"".join(row for row in piece.splitlines(True) if not row.isascii())
        return sample.replace(b"\0", b"")
