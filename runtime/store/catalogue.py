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
    # Whether Ollama's model of this name is the same one, in a file that llama.cpp can load.
    as_in_ollama: bool = False


@cache
def entries() -> dict[str, Entry]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, Entry])


def repos() -> dict[str, str]:
    """The repository of every spelling of every short name."""
    return {name: entry.repo for first, entry in entries().items() for name in [first, *entry.also]}


def differs_in_ollama(name: str) -> bool:
    """Whether `name` is a short name that Ollama's model of that name cannot stand in for."""
    return any(
        name in [first, *entry.also] and not entry.as_in_ollama
        for first, entry in entries().items()
    )


def short_name(repo: str) -> str | None:
    names = (name for name, entry in entries().items() if entry.repo.lower() == repo.lower())
    return next(names, None)
