"""`scripts/test --gpu`: build the bindings for a GPU, and run the tests marked `gpu` on it.

With no GPU at hand that is Vulkan on Mesa's software device, which proves logic and never speed.
The build is kept beside the one that is in use, and replaces nothing.
"""

import os
import shutil
import subprocess
import sys

from fireside.runtime.core import gpu_driver
from fireside.runtime.core.errors import FiresideError
from tests.support.bindings import compile_bindings
from tests.support.sources import CACHE

PACKAGES = ["mesa-lavapipe", "libvulkan-headers", "libvulkan-loader", "spirv-headers"]


def software_device():
    """Fetch Mesa's Vulkan driver once, and return the variables that make ggml use it."""
    prefix = CACHE / "lavapipe"
    if not shutil.which("glslc"):
        # conda-forge's build fails on one of ggml's shaders.
        sys.exit("error: glslc is missing; on Debian or Ubuntu: apt install glslc")
    if not (prefix / "share/vulkan").exists():
        if not shutil.which("micromamba"):
            sys.exit("error: there is no GPU, and no micromamba to fetch a software one with")
        create = ["micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*create, *PACKAGES], check=True)
    return {
        "CMAKE_PREFIX_PATH": str(prefix),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "VK_ICD_FILENAMES": str(next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        # ggml passes over a device that is really the CPU, unless it is named.
        "GGML_VK_VISIBLE_DEVICES": "0",
    }


def main():
    backend = gpu_driver.gpu_backend()
    if backend == "cpu":
        backend = "vulkan"
        os.environ.update(software_device())
    engine = str(compile_bindings(backend))
    os.environ.update(FIRESIDE_ENGINE=engine, PYTHONPATH=engine)
    sys.exit(
        subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", *sys.argv[1:]]).returncode
    )


if __name__ == "__main__":
    try:
        main()
    except FiresideError as error:
        sys.exit(f"error: {error}")
