"""The short names, read from catalogue.toml."""

from functools import cache
from pathlib import Path

import msgspec


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    repo: str
    about: str
    # An estimate of the download.
    gigabytes: float
    also: list[str] = []
    # Whether it is offered to a user who has no model yet.
    offer: bool = False


@cache
def entries() -> dict[str, Entry]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, Entry])


def repos() -> dict[str, str]:
    """The repository of every spelling of every short name."""
    return {name: entry.repo for first, entry in entries().items() for name in [first, *entry.also]}


def short_name(repo: str) -> str | None:
    names = (name for name, entry in entries().items() if entry.repo.lower() == repo.lower())
    return next(names, None)
