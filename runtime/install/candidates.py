"""The builds of the bindings that set-up can try, and their order."""

from typing import Literal, NamedTuple

from fireside.runtime.core import gpu_driver
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import compile, prebuilt, toolchains, variants
from fireside.runtime.install.variants import Variant

Source = Literal["prebuilt", "compiled"]


class Candidate(NamedTuple):
    source: Source
    backend: str
    # A prebuilt one has either of these. An obstacle is why none of its variants can run here.
    variant: Variant | None = None
    obstacle: EngineError | None = None

    def __str__(self) -> str:
        name = f"the {self.source} {self.backend} engine"
        if self.variant and self.variant.name != self.backend:
            return f"{name} ({self.variant.name} wheel)"
        return name

    def folder_name(self) -> str:
        if self.variant:
            return f"prebuilt-{prebuilt.build_name(self.variant)}"
        return f"compiled-{compile.build_name(self.backend)}"


def candidates(backend: str, preferred: Source | None) -> list[Candidate]:
    """List the builds to try, in order: GPUs before the CPU, and downloads before compiles."""
    gpu_backends = [] if backend == "cpu" else [backend]
    if backend in ("cuda", "rocm") and gpu_driver.has_vulkan():
        gpu_backends.append("vulkan")
    # With --compile, a prebuilt GPU build is a useful fallback, but a prebuilt CPU build is not.
    on_cpu = _compiled("cpu") if preferred == "compiled" else _in_order(["cpu"], preferred)
    return _in_order(gpu_backends, preferred) + on_cpu


def _in_order(backends: list[str], preferred: Source | None) -> list[Candidate]:
    first, last = [], []
    for backend in backends:
        if preferred == "compiled" or (not preferred and compile.is_preferred(backend)):
            first += _compiled(backend)
        else:
            last += _compiled(backend)
        first += _prebuilt(backend)
    return first + last


def _compiled(backend: str) -> list[Candidate]:
    return [Candidate("compiled", backend)] if toolchains.can_compile() else []


def _prebuilt(backend: str) -> list[Candidate]:
    try:
        return [Candidate("prebuilt", backend, each) for each in variants.for_backend(backend)]
    except EngineError as obstacle:
        return [Candidate("prebuilt", backend, obstacle=obstacle)]
