"""The short names, read from catalogue.toml."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

# The words by which a search finds each ability.
SYNONYMS = {
    "thinks": "thinks thinking reasoning",
    "tools": "calls tools agents",
    "images": "sees images vision",
}


class Footprint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a model takes of memory, in MB: enough to foresee where it would run."""

    blocks: int
    # In all blocks, of which `experts` is a part.
    weights: float
    embeddings: float
    # 0 if the output layer is tied to the embeddings.
    output: float
    # The cache: in kB for each token, and the recurrent state or windows of one slot.
    token: float
    slot: float = 0
    experts: float = 0
    # Embeddings for each layer, which stay on the CPU.
    tables: float = 0


class ShortName(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    repo: str
    about: str
    # An estimate of the download in the usual quant, with its projector and draft head.
    gigabytes: float
    footprint: Footprint
    can: list[Literal["thinks", "tools", "images"]] = []
    # The makers' safetensors repository, which is converted if the hub refuses `repo`.
    original: str = ""
    # What a user should know before the download.
    caveat: str = ""
    also: list[str] = []
    # Whether it is offered to a user who has no model yet.
    offer: bool = False
    # Whether Ollama's model of this name is the same one, in a file that llama.cpp can load.
    as_in_ollama: bool = False


@cache
def entries() -> dict[str, ShortName]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, ShortName])


def repos() -> dict[str, str]:
    """The repository of every spelling of every short name."""
    return {name: entry.repo for first, entry in entries().items() for name in [first, *entry.also]}


def matching(words: list[str]) -> list[str]:
    """The short names that have each word in a spelling, their repository or their description."""

    def text(name: str, entry: ShortName) -> str:
        synonyms = [SYNONYMS[ability] for ability in entry.can]
        return " ".join([name, *entry.also, entry.repo, entry.about, *synonyms]).lower()

    return [
        name
        for name, entry in entries().items()
        if all(word.lower() in text(name, entry) for word in words)
    ]


def differs_in_ollama(name: str) -> bool:
    """Whether `name` is a short name that Ollama's model of that name cannot stand in for."""
    return any(
        name in [first, *entry.also] and not entry.as_in_ollama
        for first, entry in entries().items()
    )


def original_repo(repo: str) -> str:
    """The safetensors repository that stands in for the GGUF repository `repo`, or ""."""
    name = short_name(repo)
    return entries()[name].original if name else ""


def short_name(repo: str) -> str | None:
    names = (name for name, entry in entries().items() if entry.repo.lower() == repo.lower())
    return next(names, None)
