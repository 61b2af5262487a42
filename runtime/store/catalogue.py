"""The short names, read from catalogue.toml."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

# The search terms that match each capability.
SYNONYMS = {
    "thinks": "thinks thinking reasoning",
    "tools": "calls tools agents",
    "images": "sees images vision",
}


class Footprint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A model's memory use, in MB: enough to estimate its placement and speed before a download."""

    # The number of transformer blocks.
    blocks: int
    # The weights of all blocks, including `experts`.
    weights: float
    embeddings: float
    # 0 if the output layer is tied to the embeddings.
    output: float
    # The KV cache for each token, in kB.
    token: float
    # The recurrent state or the sliding-window cache of one slot.
    slot: float = 0
    experts: float = 0
    # The part of the experts that one token uses.
    active: float = 1
    # Per-layer embeddings, which stay on the CPU.
    tables: float = 0
    # False for an embedding model or a reranker.
    generates: bool = True


class CatalogueEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    repo: str
    about: str
    # An estimate of the download in the usual quant, with its projector and draft head.
    gigabytes: float
    footprint: Footprint
    can: list[Literal["thinks", "tools", "images"]] = []
    # The original safetensors repository, which is converted if the hub refuses `repo`.
    original: str = ""
    # What a user should know before the download.
    caveat: str = ""
    # Aliases of the short name.
    also: list[str] = []
    # Whether it is offered to a user who has no model yet.
    offer: bool = False
    # Whether Ollama's model of this name is the same one, in a file that llama.cpp can load.
    as_in_ollama: bool = False


@cache
def entries() -> dict[str, CatalogueEntry]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, CatalogueEntry])


def repos() -> dict[str, str]:
    """Map every short name and alias to its repository."""
    return {
        name: entry.repo
        for main_name, entry in entries().items()
        for name in [main_name, *entry.also]
    }


def search(words: list[str]) -> list[str]:
    """List the short names whose aliases, repository or description contain every word."""

    def text(name: str, entry: CatalogueEntry) -> str:
        synonyms = [SYNONYMS[ability] for ability in entry.can]
        return " ".join([name, *entry.also, entry.repo, entry.about, *synonyms]).lower()

    return [
        name
        for name, entry in entries().items()
        if all(word.lower() in text(name, entry) for word in words)
    ]


def differs_in_ollama(name: str) -> bool:
    """Whether `name` is a short name for which Ollama's model is different or unloadable."""
    return any(
        name in [main_name, *entry.also] and not entry.as_in_ollama
        for main_name, entry in entries().items()
    )


def original_repo(repo: str) -> str:
    """Return the safetensors fallback of the GGUF repository `repo`, or ""."""
    name = short_name(repo)
    return entries()[name].original if name else ""


def short_name(repo: str) -> str | None:
    names = (name for name, entry in entries().items() if entry.repo.lower() == repo.lower())
    return next(names, None)
