"""Build or fetch the engine for this machine, install it, and check that it loads."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from filelock import FileLock

from fireside.runtime import machine
from fireside.runtime.errors import EngineError, InvalidRequest
from fireside.runtime.llama.placement import Device
from fireside.runtime.paths import cache_dir
from fireside.templates.events import Notice

ENGINE = "llama-cpp-python"
# Where the author of the bindings publishes wheels.
PREBUILT = "https://abetlen.github.io/llama-cpp-python/whl"
CUDA_WHEELS = (132, 130, 125, 124, 123, 122, 121, 118)
CUDA_LIBRARIES = "cuda-toolkit[cudart,cublas]"
CUDA_GPUS = ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
# The memory to allow each compiler that runs at once.
JOB_MEMORY = 1_500_000_000


class Backend(msgspec.Struct, frozen=True):
    flags: list[str]
    compiler: str
    # What to install to get that compiler.
    toolchain: str


BACKENDS = {
    "cuda": Backend(["-DGGML_CUDA=ON"], "nvcc", "the CUDA toolkit"),
    "rocm": Backend(["-DGGML_HIP=ON"], "hipcc", "the ROCm HIP SDK"),
    "vulkan": Backend(["-DGGML_VULKAN=ON"], "glslc", "the Vulkan SDK"),
    "metal": Backend(["-DGGML_METAL=ON"], "c++", "Xcode's command line tools"),
    "cpu": Backend([], "c++", "a C++ compiler"),
}


class Engine(msgspec.Struct, frozen=True):
    """What the installed engine reports, by way of llama/devices.py."""

    gpus: list[Device]
    rpc: bool
    features: str


def requirement() -> str:
    needs = importlib.metadata.requires("fireside") or []
    return next(need for need in needs if need.startswith(ENGINE))


def probe() -> Engine:
    """Load the engine in a child process, since a bad build kills the process that loads it."""
    command = [sys.executable, "-P", "-m", "fireside.runtime.llama.devices"]
    child = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if child.returncode == 0:
        return msgspec.json.decode(child.stdout.splitlines()[-1], type=Engine)
    last = child.stderr.strip().rpartition("\n")[2]
    if child.returncode == -signal.SIGILL:
        cause = "was built for another processor (it died of an illegal instruction)"
    elif child.returncode < 0:
        cause = f"crashed as it loaded ({signal.Signals(-child.returncode).name})"
    elif "No module named 'llama_cpp'" in last:
        cause = f"is not installed (the package {ENGINE})"
    else:
        cause = f"cannot load its library: {last.partition(': ')[2] or last}"
    raise EngineError(f"the engine {cause}", "build it for this machine: fireside setup")


def choose(asked: str | None) -> str:
    backend = (asked or os.environ.get("FIRESIDE_BACKEND") or machine.gpu_backend()).strip().lower()
    if backend not in BACKENDS:
        raise InvalidRequest(
            f"there is no back end {backend!r}",
            f"set --backend or FIRESIDE_BACKEND to one of {', '.join(BACKENDS)}",
        )
    return backend


class Installer:
    def __init__(self, tell: Callable[[Notice], None], progress: Callable[[int], None]) -> None:
        self.tell = tell
        # Called with the percentage compiled.
        self.progress = progress
        self.folder = cache_dir() / "engine"
        self.log = self.folder / "setup.log"

    def install(self, backend: str, prebuilt: bool = False) -> Engine:
        """Install the engine for `backend`, or else the CPU build with a warning."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            self.log.write_text("")
            if not importlib.util.find_spec("pip"):
                # uv makes environments without it.
                self._run("ensurepip")
            try:
                return self._install(backend, prebuilt)
            except EngineError as error:
                if backend == "cpu" and (not prebuilt or missing_toolchain("cpu")):
                    raise
                text = f"{error.message}, so the CPU build takes its place; {error.hint}"
                self.tell(Notice(text, warning=True))
                return self._install("cpu", False)

    def _install(self, backend: str, prebuilt: bool) -> Engine:
        missing = missing_toolchain(backend)
        fetched = prebuilt or missing
        again = f"fireside setup --backend {backend}"
        try:
            wheel, libraries = self._fetch(backend) if fetched else (self._build(backend), [])
            # Builds for different back ends have the same version, so pip must be made to replace.
            self._run("pip", "install", "--force-reinstall", "--no-deps", str(wheel))
            _place(libraries)
            return probe()
        except EngineError as error:
            if missing:
                raise EngineError(
                    f"{missing} is missing, and no prebuilt {backend} engine works here",
                    f"install it, then run: {again}",
                ) from None
            raise EngineError(
                f"the {backend} engine could not be set up: {error.message}",
                f"see {self.log}, then run: {again}{'' if fetched else ' (or add --prebuilt)'}",
            ) from None

    def _build(self, backend: str) -> Path:
        flags = ["-DGGML_RPC=ON", "-DGGML_NATIVE=ON", *BACKENDS[backend].flags]
        flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # Machines may share a home folder, and a build runs only on its own kind of processor.
        key = repr([requirement(), flags, _processor(), platform.libc_ver(), *_gpu_traits(backend)])
        folder = self.folder / f"{backend}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        if not folder.exists():
            self.tell(Notice(f"compiling the {backend} engine, once; this can take many minutes"))
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                # The bindings force on a library that they never load. A plain variable hides that.
                include, wheels = Path(scratch, "no-common.cmake"), Path(scratch, "wheels")
                include.write_text("set(LLAMA_BUILD_COMMON OFF)\n")
                # pip's own cache knows nothing of flags, and would hand back another build.
                options = ["--verbose", "--no-deps", "--no-cache-dir", "--no-binary", ENGINE]
                jobs = max(1, min(machine.cores(), machine.free_memory() // JOB_MEMORY))
                self._run(
                    *["pip", "wheel", *options, "--wheel-dir", str(wheels), requirement()],
                    CMAKE_ARGS=shlex.join([*flags, f"-DCMAKE_PROJECT_INCLUDE={include}"]),
                    CMAKE_BUILD_PARALLEL_LEVEL=str(jobs),
                )
                wheels.rename(folder)
        return next(folder.glob("*.whl"))

    def _fetch(self, backend: str) -> tuple[Path, list[Path]]:
        """A prebuilt wheel, and the libraries that it needs beside it."""
        self.tell(Notice(f"fetching the prebuilt {backend} engine"))
        name = _cuda_wheel() if backend == "cuda" else {"rocm": "rocm72"}.get(backend, backend)
        folder = self.folder / f"prebuilt-{name}"
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--no-deps", "--only-binary", ENGINE, "--index-url", f"{PREBUILT}/{name}"]
        self._run("pip", "download", *options, "--dest", str(folder), requirement())
        if backend == "cuda":
            # The wheel leaves these to the toolkit, and a machine with only a driver has none.
            self._run("pip", "install", "--target", str(folder), f"{CUDA_LIBRARIES}=={name[2:4]}.*")
        return next(folder.glob("*.whl")), list(folder.glob("nvidia/*/lib/lib*.so.*"))

    def _run(self, *module: str, **variables: str) -> None:
        with (
            self.log.open("a") as log,
            subprocess.Popen(
                [sys.executable, "-P", "-m", *module],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                env=os.environ | {"PATH": _search_path()} | variables,
            ) as child,
        ):
            for line in child.stdout or ():
                log.write(line)
                # Ninja counts steps, and make gives a percentage.
                if step := re.match(r"\s*\[ *(\d+)(?:/(\d+)|%)\]", line):
                    self.progress(100 * int(step[1]) // int(step[2] or 100))
        if child.returncode:
            raise EngineError(f"`{' '.join(module[:2])}` failed", f"see {self.log}")


def missing_toolchain(backend: str) -> str | None:
    for needed in (BACKENDS["cpu"], BACKENDS[backend]):
        if not shutil.which(needed.compiler, path=_search_path()):
            return needed.toolchain
    return None


def _place(libraries: list[Path]) -> None:
    """Put `libraries` where the engine looks first, in place of those of an earlier set-up."""
    folder = Path(sysconfig.get_path("platlib"), "llama_cpp/lib")
    for earlier in [*folder.glob("libcu*"), *folder.glob("libnv*")]:
        earlier.unlink()
    for library in libraries:
        shutil.move(library, folder)


def _search_path() -> str:
    """The GPU toolkits do not put themselves on the PATH."""
    toolkits = ["/usr/local/cuda/bin", "/opt/cuda/bin", "/opt/rocm/bin", "/usr/lib/wsl/lib"]
    return os.pathsep.join([*os.get_exec_path(), *toolkits])


def _cuda_wheel() -> str:
    """The newest that the driver and the GPUs can run."""
    banner = _output("nvidia-smi")
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d)", banner)
    driver = int(found[1] + found[2]) if found else 0
    capabilities = re.findall(r"(?m)^\d+\.\d$", _output(*CUDA_GPUS))
    # CUDA 13 dropped the GPUs before Turing, though their driver offers it.
    if any(float(capability) < 7.5 for capability in capabilities):
        driver = min(driver, 129)
    return f"cu{next((wheel for wheel in CUDA_WHEELS if wheel <= driver), CUDA_WHEELS[-1])}"


def _gpu_traits(backend: str) -> list[str]:
    """A CUDA or ROCm build has kernels only for the GPUs at hand, and needs its own toolkit."""
    gpus = {"cuda": CUDA_GPUS, "rocm": ("rocm_agent_enumerator",)}.get(backend)
    return [_output(*gpus), _output(BACKENDS[backend].compiler, "--version")] if gpus else []


def _output(program: str, *arguments: str) -> str:
    """What a program prints, or nothing if it is not installed."""
    found = shutil.which(program, path=_search_path())
    if not found:
        return ""
    return subprocess.run([found, *arguments], capture_output=True, text=True).stdout


def _processor() -> str:
    if sys.platform == "darwin":
        return _output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    features = re.search(r"(?m)^(flags|Features).*", Path("/proc/cpuinfo").read_text())
    return features[0] if features else platform.machine()
