"""Sets up the bindings: tries each candidate build, best first, until one runs a model."""

import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import compile, prebuilt, probe, toolchains
from fireside.runtime.install.context import BuildContext
from fireside.runtime.install.probe import BindingsReport

Source = Literal["prebuilt", "compiled"]


class Candidate(NamedTuple):
    """A build of the bindings that set-up can try."""

    source: Source
    backend: str

    def __str__(self) -> str:
        return f"the {self.source} {self.backend} engine"

    def folder(self) -> Path:
        build_name = prebuilt.build_name if self.source == "prebuilt" else compile.build_name
        return bindings.install_root() / f"{self.source}-{build_name(self.backend)}"

    def needs_index(self) -> bool:
        return self.source == "prebuilt" and not self.folder().exists()


def candidates(backend: str, preferred: Source | None) -> list[Candidate]:
    """List the builds to try, in order: both sources for each backend, GPUs before the CPU."""
    fallbacks = ["vulkan"] if backend in ("cuda", "rocm") and gpu_driver.has_vulkan() else []
    found = []
    for each in dict.fromkeys([backend, *fallbacks, "cpu"]):
        sources: list[Source] = ["prebuilt", "compiled"]
        if preferred == "compiled" or (not preferred and compile.is_preferred(each)):
            sources.reverse()
        found += [Candidate(source, each) for source in sources]
    # With --compile, a prebuilt GPU build is a useful fallback, but a prebuilt CPU build is not.
    return found[:-1] if preferred == "compiled" else found


class Installer:
    def __init__(self, context: BuildContext) -> None:
        self.context = context

    def install(self, backend: str, preferred: Source | None = None) -> BindingsReport:
        """Select the best build that works. If none does, the previous selection stays."""
        with self.context.lock():
            return self._install(backend, preferred)

    def install_if_missing(self) -> None:
        with self.context.lock():
            # Another command may have done it, while this one waited for the lock.
            if not bindings.find():
                self._install(toolchains.choose_backend(None), None)

    def prepare(self, candidate: Candidate) -> Path:
        """Unpack and test a build, and return its folder. The caller holds the context's lock."""
        folder = candidate.folder()
        if folder.exists():
            try:
                self._test(folder, candidate)
                return folder
            except EngineError as error:
                self.context.notify(
                    f"{candidate} in the cache fails ({error.message}); getting it afresh"
                )
        staging = self.context.scratch / folder.name
        if candidate.source == "prebuilt":
            _unpack(prebuilt.fetch_wheel(self.context, candidate.backend), staging)
            prebuilt.add_cuda_libraries(self.context, candidate.backend, staging)
        else:
            _unpack(compile.build_wheel(self.context, candidate.backend), staging)
        self._test(staging, candidate)
        shutil.rmtree(folder, ignore_errors=True)
        return staging.rename(folder)

    def _test(self, folder: Path, candidate: Candidate) -> None:
        self.context.progress("Trying the engine on a tiny model")
        probe.self_test(folder, candidate.backend)

    def _install(self, backend: str, preferred: Source | None) -> BindingsReport:
        self.context.log.write_text("")
        remaining = candidates(backend, preferred)
        while True:
            candidate = remaining.pop(0)
            try:
                folder = self.prepare(candidate)
                self.context.progress("Preparing the CPU kernels")
                report = probe.report(folder, "--retry")
                break
            except EngineError as error:
                if isinstance(error, prebuilt.IndexUnreachable):
                    remaining = [each for each in remaining if not each.needs_index()]
                failure = f"{candidate} cannot be used: {error.message}"
                if not remaining:
                    next_step = "run this again"
                    hint = f"{error.hint}, then {next_step}" if error.hint else next_step
                    raise EngineError(failure, hint) from None
                self.context.notify("; ".join(filter(None, [failure, error.hint])), warning=True)
        bindings.select(folder)
        if candidate.backend == "cpu" and backend != "cpu":
            next_step = f"once that is mended, run: fireside setup --backend {backend}"
            self.context.notify(f"no engine works on this machine's GPU; {next_step}", warning=True)
        devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in report.gpus)
        self.context.notify(f"{candidate} is ready, and runs on {devices or 'the CPU'}")
        return report


def _unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error) as error:
        # A damaged wheel must not be taken from the cache of compiled wheels again.
        wheel.unlink()
        raise EngineError(f"its wheel is damaged ({error})") from None
    if not bindings.is_installed_in(folder):
        raise EngineError(f"its wheel does not hold {bindings.REQUIREMENT}")
