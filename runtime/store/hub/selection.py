"""Chooses a model or a quant that suits this machine's memory."""

from collections.abc import Callable

from fireside.runtime.core import gpu_driver, hardware
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.core.units import size
from fireside.runtime.store import catalogue
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.variants import Variant

# The shares of memory that weights may take. A quarter of RAM stays free, and the KV cache needs
# some of the rest.
RAM_SHARE, GPU_SHARE = 0.6, 0.8
# On a CPU, a larger model is too slow to suggest as a first one.
MAX_SUGGESTED_CPU_BYTES = 8e9
# Small models lose the most quality at four bits, and are fast enough at eight.
MAX_Q8_BYTES = 2.5e9
# The four-bit quants, in order of preference.
Q4_QUANTS = ["Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "MXFP4", "MXFP4_MOE", "Q4_K_S", "IQ4_XS", "Q4_0"]
UNQUANTIZED = {"F16", "FP16", "BF16", "F32", "FP32"}
NUM_SUGGESTIONS = 4

# Returns the bytes of VRAM. It loads llama.cpp in a child process, so it is called only if needed.
GpuMemory = Callable[[], int]


def select_variant(
    variants: list[Variant],
    ref: Reference,
    size_of: Callable[[Variant], int],
    gpu_memory: GpuMemory,
) -> tuple[Variant, str]:
    """Return the variant to pull, and the reason for it unless the user named one."""
    if ref.file or ref.quant:
        return _find_requested(variants, ref), ""
    ram_bytes, vram_bytes = hardware.total_memory(), gpu_memory()
    budget_bytes = ram_bytes * RAM_SHARE + vram_bytes * GPU_SHARE
    memory = f"this machine's {size(ram_bytes)} of memory"
    if vram_bytes:
        memory += f" and {size(vram_bytes)} on GPUs"
    # Where labels repeat, the plain file sorts before those with a longer name or a subfolder.
    by_quant = {each.quant: each for each in sorted(variants, key=lambda each: -len(each.paths[0]))}
    # Q8_0 must fit in half of the VRAM budget: its quality is not worth any layer on the CPU.
    max_q8_bytes = min(MAX_Q8_BYTES, (vram_bytes * GPU_SHARE or budget_bytes) / 2)
    if "Q8_0" in by_quant and size_of(by_quant["Q8_0"]) <= max_q8_bytes:
        return by_quant["Q8_0"], f"it is close to lossless, and small for {memory}"
    four_bit = [by_quant[quant] for quant in Q4_QUANTS if quant in by_quant]
    if four_bit and size_of(four_bit[0]) <= budget_bytes:
        return four_bit[0], f"it balances quality and speed, and fits {memory}"
    quantized = [each for quant, each in by_quant.items() if quant not in UNQUANTIZED]
    by_size = sorted(quantized or variants, key=size_of)
    if fitting := [each for each in by_size if size_of(each) <= budget_bytes]:
        return fitting[-1], f"it is the largest that fits {memory}"
    smallest = by_size[0]
    num_bytes = size_of(smallest)
    if num_bytes < ram_bytes + vram_bytes:
        return smallest, f"there is none smaller, and it is a tight fit for {memory}"
    raise FiresideError(
        f"even the smallest file of {ref.repo} ({size(num_bytes)}) is too large for {memory}",
        f"choose a smaller model, or for use with workers, pull {exact_reference(ref, smallest)}",
    )


def exact_reference(ref: Reference, variant: Variant) -> Reference:
    """Return the shortest reference that means only this variant."""
    if variant.unique:
        return Reference(ref.repo, quant=variant.quant, revision=ref.revision)
    return Reference(ref.repo, file=variant.paths[0], revision=ref.revision)


def suggest_models(gpu_memory: GpuMemory) -> dict[str, catalogue.CatalogueEntry]:
    """List a few models that fit this machine, the largest first."""
    budget_bytes = hardware.total_memory() * RAM_SHARE
    # Offer large models only where a GPU runs them: Apple's, which uses RAM, or a discrete one.
    if gpu_driver.gpu_backend() != "metal":
        budget_bytes = max(min(budget_bytes, MAX_SUGGESTED_CPU_BYTES), gpu_memory() * GPU_SHARE)
    entries = [item for item in catalogue.entries().items() if item[1].offer]
    entries.sort(key=lambda item: -item[1].gigabytes)
    # The smallest is suggested whether it fits or not.
    fitting = [item for item in entries[:-1] if item[1].gigabytes * 1e9 <= budget_bytes]
    return dict([*fitting[: NUM_SUGGESTIONS - 1], entries[-1]])


def _find_requested(variants: list[Variant], ref: Reference) -> Variant:
    matches = [each for each in variants if ref.accepts(each.quant, each.paths[0])]
    if len(matches) == 1:
        return matches[0]
    listed = matches or variants
    choices = ", ".join(each.quant if each.unique else each.paths[0] for each in listed)
    if matches:
        raise FiresideError(
            f"{ref.repo} has several {ref.quant} models",
            f"pull {ref.repo}/FILE with one of: {choices}",
        )
    raise NotFound(f"{ref.repo} has no {ref.file or ref.quant}", f"it has: {choices}")
