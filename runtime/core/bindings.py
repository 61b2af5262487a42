"""Where the engine is: a folder that holds the unpacked wheel of llama-cpp-python."""

import os
import platform
import re
import sys
from hashlib import blake2s
from pathlib import Path

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.paths import cache_dir

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
REQUIREMENT = f"{PACKAGE}=={VERSION}"
# What the names of its wheels and of its metadata begin with.
STEM = f"llama_cpp_python-{VERSION}"
SETTING = "FIRESIDE_ENGINE"


def store() -> Path:
    """The folder of the engines that fireside has fetched or compiled."""
    return cache_dir() / "engine"


def find() -> Path | None:
    """The engine that the user named, else the one that was set up."""
    if named := os.environ.get(SETTING):
        return Path(named).expanduser().absolute()
    return _chosen().resolve() if is_engine(_chosen()) else None


def require() -> Path:
    folder = find()
    if folder is None:
        raise EngineError("the engine is not set up yet", "run: fireside setup")
    if not is_engine(folder):
        raise EngineError(
            f"{SETTING} names a folder that does not hold {PACKAGE} {VERSION}",
            "unset it, or unpack that wheel there",
            private=str(folder),
        )
    return folder


def activate() -> None:
    """Make `import llama_cpp` find the engine, if there is one."""
    if (folder := find()) and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def choose(folder: Path) -> None:
    """Make a folder of the store the engine of this kind of machine."""
    link = _chosen().with_name("choosing")
    link.unlink(missing_ok=True)
    link.symlink_to(folder.name)
    link.replace(_chosen())


def is_engine(folder: Path) -> bool:
    return os.access(folder / f"{STEM}.dist-info", os.F_OK)


def _chosen() -> Path:
    """A link for each kind of machine, since several may share a home folder."""
    # Only the instructions that kernels use: the other flags come and go with Linux's version.
    vector = re.compile("avx|amx|sse|fma|f16c|bmi|asimd|i8mm|sve|sme[^p]")
    features = sorted(filter(vector.match, hardware.processor_features()))
    machine = [platform.machine(), platform.libc_ver(), features, hardware.gpu_backend()]
    digest = blake2s(ascii(machine).encode(), digest_size=6).hexdigest()
    return store() / f"chosen-{VERSION}-{digest}"
