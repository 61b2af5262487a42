"""Locates the bindings: a folder that holds the unpacked wheel of llama-cpp-python."""

import contextlib
import os
import platform
import re
import sys
from hashlib import blake2s
from pathlib import Path

from fireside.runtime.core import gpu_driver, hardware, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.paths import cache_dir

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
REQUIREMENT = f"{PACKAGE}=={VERSION}"
# The prefix of the names of its wheel, its source folder and its .dist-info.
DIST_NAME = f"llama_cpp_python-{VERSION}"
SDIST_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
LIBRARY_FOLDER = "llama_cpp/lib"
ENV_VAR, KERNELS_ENV_VAR = "FIRESIDE_ENGINE", "FIRESIDE_KERNELS"


def kernels_setting() -> str:
    """Return the user's choice of CPU kernels: "on", "off", or an instruction set."""
    return os.environ.get(KERNELS_ENV_VAR, "").strip().lower() or "on"


def install_root() -> Path:
    """Return the folder of all the builds that fireside has fetched or compiled."""
    return cache_dir() / "engine"


def find() -> Path | None:
    """Return the folder in FIRESIDE_ENGINE, else the one that set-up selected, else None."""
    if override := os.environ.get(ENV_VAR):
        return Path(override).expanduser().absolute()
    with contextlib.suppress(OSError, ValueError):
        folder = install_root() / _selection_file().read_text(encoding="utf-8")
        if is_installed_in(folder):
            return folder
    return None


def require() -> Path:
    folder = find()
    if folder is None:
        raise EngineError("the engine is not set up yet", "run: fireside setup")
    if not is_installed_in(folder):
        raise EngineError(
            f"{ENV_VAR} names a folder that does not hold {PACKAGE} {VERSION}",
            "unset it, or unpack that wheel there",
            private=str(folder),
        )
    return folder


def activate() -> None:
    """Make `import llama_cpp` find the bindings, if they are installed."""
    if not (folder := find()):
        return
    system.prepare_to_load_libraries(folder / LIBRARY_FOLDER)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def select(folder: Path) -> None:
    """Make one of the installed builds the one that this kind of machine uses."""
    from fireside.runtime.core.files import atomic_write

    with atomic_write(_selection_file(), 0o644) as file:
        file.write(folder.name.encode())


def is_installed_in(folder: Path) -> bool:
    return os.access(folder / f"{DIST_NAME}.dist-info", os.F_OK)


def _selection_file() -> Path:
    """Return the file that names the selected build. Machines that share a home each have one."""
    # Only SIMD flags count: the others in /proc/cpuinfo change with the version of Linux.
    simd_flag = re.compile("avx|amx|sse|fma|f16c|bmi|asimd|i8mm|sve|sme[^p]")
    features = sorted(filter(simd_flag.match, hardware.processor_features()))
    # On Windows, `platform` asks WMI, which is slow.
    abi = [] if system.IS_WINDOWS else [platform.machine(), platform.libc_ver()]
    machine = [abi, features, gpu_driver.signature()]
    digest = blake2s(ascii(machine).encode(), digest_size=6).hexdigest()
    return install_root() / f"selected-{VERSION}-{digest}.txt"
