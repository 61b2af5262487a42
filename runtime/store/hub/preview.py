"""What a repository offers and what a pull would take of it, with no weight downloaded."""

from msgspec import Struct, structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.hub.choice import GpuMemory, name_of
from fireside.runtime.store.hub.order import Order, order_for
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.reference import Reference


class OfferedFile(Struct):
    """One model file of a repository, in however many parts."""

    # What to give to `pull` for just this one.
    name: str
    quant: str
    size: int
    chosen: bool


class Preview(Struct):
    # The smallest first.
    offers: list[OfferedFile]
    # What a pull would do, or why it would fail, as where even the smallest quant is too large.
    outcome: Order | FiresideError


def preview(repository: Repository, wanted: Reference, gpu_memory: GpuMemory) -> Preview:
    outcome: Order | FiresideError
    try:
        outcome = order_for(repository, wanted, gpu_memory)
    except FiresideError as error:
        if not repository.contents.variants:
            raise
        outcome = error
    if isinstance(outcome, Order) and outcome.jobs:
        chosen = outcome.manifest.quant
        offers = [
            OfferedFile(str(structs.replace(wanted, quant=quant)), quant, length, quant == chosen)
            for quant, length in outcome.quant_sizes.items()
        ]
        return Preview(sorted(offers, key=lambda offer: offer.size), outcome)
    first = outcome.manifest.files[0].path if isinstance(outcome, Order) else None
    offers = [
        OfferedFile(
            str(name_of(wanted, each)), each.quant, repository.length(each), each.paths[0] == first
        )
        for each in repository.contents.variants
        if repository.has(each)
    ]
    return Preview(sorted(offers, key=lambda offer: offer.size), outcome)
