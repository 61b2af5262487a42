"""What a command does about the CPU kernels before it starts a server."""

import subprocess
import sys

import pytest

from fireside.cli.bindings import ensure_bindings
from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.install import zig
from fireside.runtime.kernels import build


@pytest.mark.parametrize(
    ("library", "vram_sizes", "fetches"),
    [("cuda", [2**33], False), ("cpu", [2**33], True), ("vulkan", [], True)],
)
def test_zig_is_not_fetched_unasked_for_an_engine_on_a_card(
    home, tmp_path, monkeypatch, library, vram_sizes, fetches
):
    (tmp_path / bindings.LIBRARY_FOLDER).mkdir(parents=True)
    (tmp_path / bindings.LIBRARY_FOLDER / f"libggml-{library}.so").touch()
    started = []
    monkeypatch.setattr(bindings, "require", lambda: tmp_path)
    monkeypatch.setattr(gpu_driver, "vram_sizes_bytes", lambda: vram_sizes)
    monkeypatch.setattr(build, "missing_build", lambda: build.KernelBuild("avx2", tmp_path / "k"))
    monkeypatch.setattr(zig, "build_in_background", started.append)
    ensure_bindings()
    assert bool(started) == fetches


def test_with_nothing_to_build_the_set_up_code_is_not_imported(home, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KERNELS", "off")
    code = "import sys, fireside.cli.bindings as b; b.ensure_bindings(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fireside.cli.bindings" in modules and "fireside.runtime.install" not in modules
