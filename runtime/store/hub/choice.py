"""Chooses a model or a quant that suits this machine's memory."""

from collections.abc import Callable

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.core.units import size
from fireside.runtime.store import catalogue
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.variants import Variant

# What the weights may take. A quarter of RAM stays free, and the context needs some of the rest.
RAM_SHARE, GPU_SHARE = 0.6, 0.8
# On a CPU, anything larger is too slow for a first try.
QUICK_ON_A_CPU = 8e9
# Small models lose the most at four bits, and are quick enough at eight.
SMALL = 2.5e9
USUAL = ["Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "MXFP4", "MXFP4_MOE", "Q4_K_S", "IQ4_XS", "Q4_0"]
UNQUANTISED = {"F16", "FP16", "BF16", "F32", "FP32"}
OFFERED = 4

# Gives the bytes on this machine's GPUs. It starts the engine, so it is called only when needed.
GpuMemory = Callable[[], int]


def choose(
    found: list[Variant],
    wanted: Reference,
    size_of: Callable[[Variant], int],
    gpu_memory: GpuMemory,
) -> tuple[Variant, str]:
    """The variant to pull, and why, where the user left it open."""
    if wanted.file or wanted.quant:
        return _named(found, wanted), ""
    ram, gpu = hardware.total_memory(), gpu_memory()
    room = ram * RAM_SHARE + gpu * GPU_SHARE
    ours = f"this machine's {size(ram)} of memory" + (f" and {size(gpu)} on GPUs" if gpu else "")
    # Where labels repeat, the plain file sorts before those with a longer name or a subfolder.
    by_quant = {each.quant: each for each in sorted(found, key=lambda each: -len(each.paths[0]))}
    # Q8_0 must fit a GPU with room to spare: its quality is not worth any layer on the CPU.
    small = min(SMALL, (gpu * GPU_SHARE or room) / 2)
    if "Q8_0" in by_quant and size_of(by_quant["Q8_0"]) <= small:
        return by_quant["Q8_0"], f"it is close to lossless, and small for {ours}"
    usual = [by_quant[quant] for quant in USUAL if quant in by_quant]
    if usual and size_of(usual[0]) <= room:
        return usual[0], f"it balances quality and speed, and fits {ours}"
    quantised = [each for quant, each in by_quant.items() if quant not in UNQUANTISED]
    sized = sorted(((size_of(each), each) for each in quantised or found), key=lambda pair: pair[0])
    if fitting := [each for length, each in sized if length <= room]:
        return fitting[-1], f"it is the largest that fits {ours}"
    length, smallest = sized[0]
    if length < ram + gpu:
        return smallest, f"there is none smaller, and it is a tight fit for {ours}"
    raise FiresideError(
        f"even the smallest file of {wanted.repo} ({size(length)}) is too large for {ours}",
        f"choose a smaller model, or for use with workers, pull {name_of(wanted, smallest)}",
    )


def name_of(wanted: Reference, variant: Variant) -> Reference:
    """The shortest reference to just this variant."""
    if variant.unique:
        return Reference(wanted.repo, quant=variant.quant, revision=wanted.revision)
    return Reference(wanted.repo, file=variant.paths[0], revision=wanted.revision)


def suggestions(gpu_memory: GpuMemory) -> dict[str, catalogue.ShortName]:
    """A few models that fit, the largest first."""
    room = hardware.total_memory() * RAM_SHARE
    # Offer large models only where a GPU runs them: Apple's, which uses RAM, or a discrete one.
    if hardware.gpu_backend() != "metal":
        room = max(min(room, QUICK_ON_A_CPU), gpu_memory() * GPU_SHARE)
    offered = [item for item in catalogue.entries().items() if item[1].offer]
    offered.sort(key=lambda item: -item[1].gigabytes)
    fitting = [item for item in offered[:-1] if item[1].gigabytes * 1e9 <= room]
    return dict([*fitting[: OFFERED - 1], offered[-1]])


def _named(found: list[Variant], wanted: Reference) -> Variant:
    matches = [
        each
        for each in found
        if wanted.quant in ("", each.quant) and wanted.file.lower() in ("", each.paths[0].lower())
    ]
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(each.quant if each.unique else each.paths[0] for each in matches or found)
    if matches:
        raise FiresideError(
            f"{wanted.repo} has several {wanted.quant} models",
            f"pull {wanted.repo}/FILE with one of: {choices}",
        )
    raise NotFound(f"{wanted.repo} has no {wanted.file or wanted.quant}", f"it has: {choices}")
