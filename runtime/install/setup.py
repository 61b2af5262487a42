"""Sets up the bindings: tries each candidate build, best first, until one runs a model."""

import errno
import itertools
import shutil
from pathlib import Path

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.core.errors import EngineError, FiresideError
from fireside.runtime.install import compile, index, prebuilt, probe, toolchains
from fireside.runtime.install.candidates import Candidate, Source, candidates
from fireside.runtime.install.context import BuildContext, WouldRecur
from fireside.runtime.install.probe import BindingsReport
from fireside.runtime.install.unpack import DamagedWheel, unpack

# With less than this free, a failed download makes way for a smaller engine and a model.
MIN_FREE_BYTES = 10**9
# The backends that fall back to Vulkan, and how a GPU's description names their maker.
VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}


class Installer:
    def __init__(self, context: BuildContext) -> None:
        self.context = context
        # Unlike the scratch folder, this outlasts an interrupted set-up.
        self._downloads = context.root / "downloads"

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
        if candidate.obstacle:
            raise candidate.obstacle
        cached, variant = self._cached(candidate), candidate.variant
        if cached and not (variant and prebuilt.can_improve(variant, cached)):
            try:
                self._test(cached, candidate)
                return cached
            except EngineError as error:
                self.context.notify(
                    f"{candidate} in the cache fails ({error.message}); getting it afresh"
                )
        # Windows cannot delete or rename a folder with a loaded DLL, so each try has a new one.
        self._remove_folders(candidate, but=cached)
        name = candidate.folder_name()
        names = (f"{name}.{count}" if count else name for count in itertools.count())
        folder = next(path for name in names if not (path := self.context.root / name).exists())
        try:
            self._build(candidate, folder)
        except (FiresideError, OSError):
            # After Ctrl-C it stays, since a complete one need only be tested again.
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._remove_folders(candidate, but=folder)
        return folder

    def _build(self, candidate: Candidate, folder: Path) -> None:
        if not candidate.variant:
            wheel = compile.build_wheel(self.context, candidate.backend)
            try:
                unpack(wheel, folder, self.context)
            except DamagedWheel:
                wheel.unlink()
                raise
            self._test(folder, candidate)
            return
        downloads = self._downloads / candidate.variant.name
        try:
            prebuilt.install(self.context, candidate.variant, downloads, folder)
        except (FiresideError, OSError) as error:
            is_disk_full = shutil.disk_usage(self.context.root).free < MIN_FREE_BYTES
            if is_disk_full or isinstance(error, DamagedWheel):
                shutil.rmtree(downloads, ignore_errors=True)
            raise
        shutil.rmtree(downloads, ignore_errors=True)
        self._test(folder, candidate)

    def _test(self, folder: Path, candidate: Candidate) -> None:
        self.context.progress("Trying the engine on a tiny model")
        try:
            probe.self_test(folder, candidate.backend)
        except EngineError as error:
            raise WouldRecur(error.message, error.hint) from None

    def _folders(self, candidate: Candidate) -> list[Path]:
        name = candidate.folder_name()
        return [*self.context.root.glob(name), *self.context.root.glob(f"{name}.*")]

    def _cached(self, candidate: Candidate) -> Path | None:
        return next(filter(bindings.is_installed_in, self._folders(candidate)), None)

    def _remove_folders(self, candidate: Candidate, but: Path | None) -> None:
        """What a running engine holds open on Windows is left for a later set-up."""
        for folder in self._folders(candidate):
            if folder != but:
                shutil.rmtree(folder, ignore_errors=True)

    def _install(self, backend: str, preferred: Source | None) -> BindingsReport:
        self.context.log.write_bytes(b"")
        if driver_failure := gpu_driver.nvidia().failure:
            self.context.notify(
                f"NVIDIA's driver does not answer ({driver_failure}); "
                "restart the machine or mend the driver, then run: fireside setup",
                warning=True,
            )
        ranked = candidates(backend, preferred)
        candidate, folder, report = self._first_that_works(ranked, backend)
        bindings.select(folder)
        if candidate == ranked[0]:
            shutil.rmtree(self._downloads, ignore_errors=True)
        if candidate.backend != backend and (
            candidate.backend == "cpu" or _misses_card(backend, report)
        ):
            unused = "GPU" if candidate.backend == "cpu" else f"{VENDORS[backend]} card"
            next_step = f"once that is mended, run: fireside setup --backend {backend}"
            text = f"no engine works on this machine's {unused}, so it is unused; {next_step}"
            self.context.notify(text, warning=True)
        devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in report.gpus)
        self.context.notify(f"{candidate} is ready, and runs on {devices or 'the CPU'}")
        return report

    def _first_that_works(
        self, remaining: list[Candidate], backend: str
    ) -> tuple[Candidate, Path, BindingsReport]:
        # The backends of which a variant has had no wheel. Only the first is worth a warning.
        lacking_wheel = set()
        native = Candidate("compiled", backend)
        while True:
            candidate, *remaining = remaining
            try:
                folder, report = self._prepare_and_probe(candidate)
            except FiresideError as failure:
                remaining = [each for each in remaining if self._may_work(each, candidate, failure)]
                message = f"{candidate} cannot be used: {failure.message}"
                if not remaining:
                    hint = ", then ".join(filter(None, [failure.hint, "run this again"]))
                    raise EngineError(message, hint) from None
                if isinstance(failure, index.NoWheel):
                    if candidate.backend in lacking_wheel:
                        continue
                    lacking_wheel.add(candidate.backend)
                self.context.notify("; ".join(filter(None, [message, failure.hint])), warning=True)
                continue
            is_fallback = candidate.backend != backend and native in remaining
            if not (is_fallback and _misses_card(backend, report)):
                return candidate, folder, report
            self.context.notify(f"{candidate} finds only an integrated GPU; trying {native}")
            remaining.remove(native)
            remaining = [native, candidate, *remaining]

    def _prepare_and_probe(self, candidate: Candidate) -> tuple[Path, BindingsReport]:
        """Return a working build's folder and what it supports. Any failure is a FiresideError."""
        try:
            folder = self.prepare(candidate)
            self.context.progress("Preparing the CPU kernels")
            return folder, probe.report(folder, "--retry")
        except OSError as error:
            error_type = WouldRecur if error.errno == errno.ENOSPC else EngineError
            raise error_type(error.strerror or str(error), f"check {self.context.root}") from None

    def _may_work(self, candidate: Candidate, failed: Candidate, failure: FiresideError) -> bool:
        """Whether a candidate is still worth trying, after another has failed."""
        if not candidate.variant or self._cached(candidate):
            return True
        if isinstance(failure, index.IndexUnreachable):
            return False
        # Another CUDA wheel would take gigabytes more.
        if failed.variant and failed.backend == candidate.backend == "cuda":
            return not isinstance(failure, WouldRecur)
        return True


def _misses_card(backend: str, report: BindingsReport) -> bool:
    """Whether a fallback for `backend` has found only another maker's integrated GPU."""
    return bool(report.gpus) and all(
        gpu.kind == "integrated" and VENDORS[backend] not in gpu.description for gpu in report.gpus
    )
