"""One row of input, whatever kind of file it came from."""

import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from msgspec import Struct

from fireside.cli.inputs.source import BAD_BYTES
from fireside.runtime.core.encoding import MAX_CHARACTERS


class Row(Struct):
    """A row's fields. A plain line has one, named by the caller. A table's are all text."""

    # Counted from 1. Blank rows are not counted.
    number: int
    fields: dict[str, Any] = {}
    # Why this row cannot be used. The other rows still run.
    problem: str = ""

    @property
    def id(self) -> Any:
        key = self.key("id")
        return self.number if key is None else self.fields[key]

    def key(self, name: str) -> str | None:
        """Find the row's own spelling of a field's name."""
        if name in self.fields:
            return name
        return next(
            (key for key in self.fields if normalize_name(key) == normalize_name(name)), None
        )

    def get(self, name: str) -> Any:
        key = self.key(name)
        return None if key is None else self.fields[key]

    def result_fields(self, known: Collection[str], reserved: Collection[str]) -> dict[str, Any]:
        """Build the fields with which the row's JSON result begins.

        Keys in `known` are put in lower case. Those in `reserved`, which the result needs for
        itself, get the prefix `input_`.
        """
        spelling = {self.key(name): name for name in ("id", *known)}
        fields = {"id": self.id}
        for key, value in self.fields.items():
            name = spelling.get(key, key)
            while name in reserved or (name != spelling.get(key, key) and name in self.fields):
                name = f"input_{name}"
            fields[name] = value
        return fields


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Normalize a name's case, spacing and Unicode form, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_problem(text: str, subject: str) -> str:
    """Say why `text` cannot be a row, or return an empty string if it can."""
    if len(text) > MAX_CHARACTERS:
        return f"{subject} has more than {MAX_CHARACTERS:,} characters"
    if "\0" in text:
        return f"{subject} is binary: it holds a NUL"
    if BAD_BYTES in text:
        return (
            f"{subject} is not in the encoding of the rest;"
            " save it all as UTF-8, or pass --encoding"
        )
    return ""
