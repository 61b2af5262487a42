"""Going on with a batch: a record of what was asked, and the check of the results so far."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

from msgspec import DecodeError, Struct, json

from fireside.cli.batch.results import ResultFormat, Verdict
from fireside.cli.inputs.row import Row
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core.errors import InvalidRequest

VERSION = 1
OTHERWISE = "else write to another file, or drop --skip-done to start again"


class Asked(Struct):
    """What shaped the answers in an output. It lies beside it, and holds no text of the user's."""

    version: int
    # A digest of each setting's value, under the words that a message has for it.
    digests: dict[str, str]

    @classmethod
    def of(cls, settings: dict[str, object]) -> "Asked":
        digests = {
            name: sha256(json.encode(value)).hexdigest()[:16]
            for name, value in settings.items()
            if value not in (None, "", [])
        }
        return cls(VERSION, digests)

    def save(self, output: Path) -> None:
        try:
            # A link such as /dev/stdout has no folder of the user's.
            if not output.is_symlink():
                _place(output).write_bytes(json.encode(self))
        except OSError as error:
            warn(f"--skip-done cannot check these settings: {_place(output)}: {error.strerror}")

    def check(self, output: Path) -> None:
        """Refuse to add to answers that were asked otherwise."""
        try:
            earlier = json.decode(_place(output).read_bytes(), type=Asked)
        except (OSError, DecodeError):
            note(f"{output} has no record of its settings, so only its rows are checked")
            return
        if earlier.version > VERSION:
            raise InvalidRequest(
                f"{output} was begun by a newer fireside", f"use that; {OTHERWISE}"
            )
        changes = [
            f"{name} is {'new' if not was else 'missing' if not now else 'different'}"
            for name in earlier.digests | self.digests
            if (was := earlier.digests.get(name)) != (now := self.digests.get(name))
        ]
        if changes:
            raise InvalidRequest(
                f"the answers in {output} came from other settings: {', '.join(changes)}",
                f"use the same ones; {OTHERWISE}",
            )


def _place(output: Path) -> Path:
    return output.with_name(f".{output.name}.fireside")


@contextmanager
def claimed(output: Path) -> Iterator[BinaryIO]:
    """The output, open to add to. Two batches that wrote to one file would interleave rows."""
    with output.open("ab") as file:
        try:
            if output.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequest(
                f"another batch is writing {output}", "wait for it, or write to another file"
            ) from None
        yield file


def done_rows(
    output: Path, results: ResultFormat, rows: Iterator[Row], asked: Asked
) -> Iterator[Verdict]:
    """Take from `rows` those that `output` answers, and at the end drop an unfinished result."""
    with output.open("r+b") as file:
        header = file.read(len(results.header))
        kept = len(header) if header == results.header else 0
        if not results.header.startswith(header):
            asked.check(output)
            raise InvalidRequest(
                f"{output} has other columns than these results",
                f"--skip-done needs the same input as before; {OTHERWISE}",
            )
        for number, stored in enumerate(results.stored(file), 1):
            row = next(rows, None)
            verdict = row and stored.content and results.judge(stored.content, row)
            if not verdict:
                raise InvalidRequest(
                    f"result {number:,} in {output} does not answer that row of the input",
                    "--skip-done needs the same input as before (and --format lines, if fireside"
                    f" 0.1 began it from a table); {OTHERWISE}",
                )
            if number == 1:
                asked.check(output)
            yield verdict
            kept = stored.end
        file.truncate(kept)
