"""Set up the engine: try each way of getting one, best first, until one runs a model."""

import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import compile, prebuilt, probe, toolchains
from fireside.runtime.install.probe import EngineReport
from fireside.runtime.install.site import Site

Origin = Literal["prebuilt", "compiled"]


class Route(NamedTuple):
    origin: Origin
    backend: str

    def __str__(self) -> str:
        return f"the {self.origin} {self.backend} engine"

    def folder(self) -> Path:
        name = prebuilt.name if self.origin == "prebuilt" else compile.name
        return bindings.store() / f"{self.origin}-{name(self.backend)}"

    def needs_index(self) -> bool:
        return self.origin == "prebuilt" and not self.folder().exists()


def routes(backend: str, asked: Origin | None) -> list[Route]:
    """Both origins for each back end, and every back end of the GPU before the CPU."""
    spare = ["vulkan"] if backend in ("cuda", "rocm") and hardware.has_vulkan() else []
    found = []
    for each in dict.fromkeys([backend, *spare, "cpu"]):
        origins: list[Origin] = ["prebuilt", "compiled"]
        if asked == "compiled" or (not asked and compile.is_preferred(each)):
            origins.reverse()
        found += [Route(origin, each) for origin in origins]
    # To someone who asked for a compiler's work, a prebuilt engine is worth only its GPU.
    return found[:-1] if asked == "compiled" else found


class Installer:
    def __init__(self, site: Site) -> None:
        self.site = site

    def install(self, backend: str, asked: Origin | None = None) -> EngineReport:
        """Make the best engine that works the one in use. A failure leaves the last one in use."""
        with self.site.locked():
            return self._install(backend, asked)

    def install_if_missing(self) -> None:
        with self.site.locked():
            # Another command may have done it, while this one waited for the lock.
            if not bindings.find():
                self._install(toolchains.choose(None), None)

    def unpacked(self, route: Route) -> Path:
        """The folder of a route's engine, which has passed its trial. The site must be locked."""
        folder = route.folder()
        if folder.exists():
            try:
                return self._tried(folder, route)
            except EngineError as error:
                self.site.notify(f"{route} in the cache fails ({error.message}); getting it afresh")
        fresh = self.site.scratch / folder.name
        if route.origin == "prebuilt":
            _unpack(prebuilt.wheel(self.site, route.backend), fresh)
            prebuilt.add_libraries(self.site, route.backend, fresh)
        else:
            _unpack(compile.wheel(self.site, route.backend), fresh)
        self._tried(fresh, route)
        shutil.rmtree(folder, ignore_errors=True)
        return fresh.rename(folder)

    def _tried(self, folder: Path, route: Route) -> Path:
        self.site.progress("Trying the engine on a tiny model")
        probe.try_out(folder, route.backend)
        return folder

    def _install(self, backend: str, asked: Origin | None) -> EngineReport:
        self.site.log.write_text("")
        left = routes(backend, asked)
        while True:
            route = left.pop(0)
            try:
                folder = self.unpacked(route)
                self.site.progress("Preparing the CPU kernels")
                report = probe.report(folder, "--retry")
                break
            except EngineError as error:
                if isinstance(error, prebuilt.Unreachable):
                    left = [each for each in left if not each.needs_index()]
                failure = f"{route} cannot be used: {error.message}"
                if not left:
                    again = "run this again"
                    hint = f"{error.hint}, then {again}" if error.hint else again
                    raise EngineError(failure, hint) from None
                self.site.notify("; ".join(filter(None, [failure, error.hint])), warning=True)
        bindings.choose(folder)
        if route.backend == "cpu" != backend:
            again = f"once that is mended, run: fireside setup --backend {backend}"
            self.site.notify(f"no engine works on this machine's GPU; {again}", warning=True)
        devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in report.gpus)
        self.site.notify(f"{route} is ready, and runs on {devices or 'the CPU'}")
        return report


def _unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error) as error:
        # So that a compiled one is not taken from the cache again.
        wheel.unlink()
        raise EngineError(f"its wheel is damaged ({error})") from None
    if not bindings.is_engine(folder):
        raise EngineError(f"its wheel does not hold {bindings.REQUIREMENT}")
