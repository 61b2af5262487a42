"""Lists a repository's quants and the one that a pull would take, without fetching weights."""

from msgspec import Struct, structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.hub.plan import PullPlan, plan_pull
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.hub.selection import GpuMemory, exact_reference
from fireside.runtime.store.reference import Reference


class QuantOption(Struct):
    """One quant of a repository, with all of its shards."""

    # The argument to `fireside pull` that selects this quant.
    name: str
    quant: str
    size: int
    chosen: bool


class Preview(Struct):
    # The smallest first.
    options: list[QuantOption]
    # What a pull would do, or why it would fail: the smallest quant may be too large, for example.
    outcome: PullPlan | FiresideError


def preview(repository: Repository, ref: Reference, gpu_memory: GpuMemory) -> Preview:
    outcome: PullPlan | FiresideError
    try:
        outcome = plan_pull(repository, ref, gpu_memory)
    except FiresideError as error:
        if not repository.contents.variants:
            raise
        outcome = error
    plan = outcome if isinstance(outcome, PullPlan) else None
    options = []
    if plan and plan.conversions:
        for quant, num_bytes in plan.quant_sizes.items():
            name = str(structs.replace(ref, quant=quant))
            options.append(QuantOption(name, quant, num_bytes, quant == plan.manifest.quant))
    else:
        chosen = plan.manifest.files[0].path if plan else None
        for variant in filter(repository.has_all_shards, repository.contents.variants):
            name, num_bytes = str(exact_reference(ref, variant)), repository.variant_bytes(variant)
            options.append(QuantOption(name, variant.quant, num_bytes, variant.paths[0] == chosen))
    return Preview(sorted(options, key=lambda option: option.size), outcome)
