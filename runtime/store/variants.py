"""Sorts a repository's GGUF files into models and projectors, and picks among them."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec import Struct

from fireside.runtime.store import quants
from fireside.runtime.store.header import shard_names

# GGUF files that come with a model but are not one.
_COMPANION = re.compile(
    # Beside a quant's label, "imatrix" only tells how that quant was made.
    r"mmproj|^(?!.*Q\d).*imatrix|^(mtp|eagle3|dflash|dspark)-",
    re.IGNORECASE,
)
# Best first. Q8_0 is as good as 16 bits to the eye, but not every projector has a sound one.
_PROJECTOR_QUANTS = ["F16", "BF16", "Q8_0", "F32"]


class Variant(Struct, frozen=True):
    """One model in a repository."""

    quant: str
    paths: list[str]
    # Whether the quant alone tells it from the others.
    unique: bool


def variants(paths: Iterable[str]) -> list[Variant]:
    weights = [path for path in _ggufs(paths) if not _COMPANION.search(PurePosixPath(path).name)]
    labels = {first: quants.label(first) for first in (shard_names(path)[0] for path in weights)}
    taken = list(labels.values())
    return [
        Variant(quant, shard_names(first), unique=bool(quant) and taken.count(quant) == 1)
        for first, quant in labels.items()
    ]


def projector(paths: Iterable[str], model: str) -> str | None:
    """The projector for the file `model`: the nearest to it, in the best quant."""
    folders = list(PurePosixPath(model).parents)

    def rank(path: str) -> tuple[int, int]:
        order = [*_PROJECTOR_QUANTS, quants.label(path)]
        return folders.index(PurePosixPath(path).parent), order.index(quants.label(path))

    found = [
        path
        for path in _ggufs(paths)
        if "mmproj" in PurePosixPath(path).name.lower() and PurePosixPath(path).parent in folders
    ]
    return min(found, key=rank, default=None)


def _ggufs(paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if path.lower().endswith(".gguf"))
