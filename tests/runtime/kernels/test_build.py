"""Compiling the kernels: for which processor, against which engine, and what if it fails."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fireside.runtime.kernels import build
from fireside.runtime.kernels.build import KernelsUnavailable
from tests.runtime.kernels.builds import WITHOUT_VNNI, compile_kernels
from tests.support.sources import engine_source

pytestmark = pytest.mark.skipif(
    not build.supported_instruction_sets(), reason="the kernels are for x86-64 Linux"
)

# Notes its arguments, and makes its output unless they hold the word in FAIL.
COMPILER = """#!/bin/sh
echo "$*" >> "$CALLS"
case "$*" in *"$FAIL"*) echo "it broke" >&2; exit 1 ;; esac
for last; do :; done
: > "$last"
"""
# All that ggml_private.h says about ggml, as numbers.
LAYOUTS = {
    "ggml_backend_buffer_type_i": "get_name alloc_buffer get_alignment",
    "ggml_backend_buffer_type": "device context",
    "ggml_backend_buffer_i": "free_buffer get_base init_tensor set_tensor get_tensor clear",
    "ggml_backend_buffer": "buft context size usage",
    "ggml_backend_i": "graph_compute",
    "ggml_backend": "iface device",
    "ggml_backend_device_i": "init_backend get_buffer_type",
    "ggml_backend_device": "iface",
    "ggml_compute_params": "ith nth wdata threadpool",
}
METHODS = {
    "tensor_traits": "work_size compute_forward",
    "extra_buffer_type": "supports_op get_tensor_traits",
}
FUNCTIONS = "ggml_backend_buffer_init ggml_barrier ggml_threadpool_chunk_set "
FUNCTIONS += "ggml_threadpool_chunk_add ggml_backend_cpu_get_extra_buffer_types"


@pytest.fixture
def calls(home, tmp_path, monkeypatch):
    """An empty environment on a processor with everything, and a stand-in for the compiler."""
    (tmp_path / "lib/fireside").mkdir(parents=True)
    (tmp_path / "c++").write_text(COMPILER)
    (tmp_path / "c++").chmod(0o755)
    (tmp_path / "calls").touch()
    for name, value in {"PATH": tmp_path, "CALLS": tmp_path / "calls", "FAIL": "none"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(build, "supported_instruction_sets", lambda: list(build.INSTRUCTION_SETS))
    yield lambda: (tmp_path / "calls").read_text().splitlines()
    build.file_name.cache_clear()


def test_the_fastest_is_compiled_once_and_again_when_the_source_changes(
    calls, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "sources"))
    first = build.ensure_built()
    assert build.ensure_built() == first and first.instructions == "avx512-vnni"
    assert len(calls()) == 1 and "-mavx512vnni" in calls()[0]
    (build.SOURCES / "dot.h").write_text("")
    build.file_name.cache_clear()
    assert build.ensure_built().path.exists() and not first.path.exists()


def test_a_compiler_that_lacks_an_instruction_set_builds_the_next(calls, monkeypatch):
    monkeypatch.setenv("FAIL", "vnni ")
    assert build.ensure_built().instructions == "avx512"


def test_a_failure_names_its_log_and_is_tried_again_only_at_set_up(calls, monkeypatch):
    monkeypatch.setenv("FAIL", "plugin.cpp")
    for _ in range(2):
        with pytest.raises(KernelsUnavailable, match="could not be built") as failure:
            build.ensure_built()
    assert len(calls()) == len(build.INSTRUCTION_SETS)
    assert Path(re.search(r"see (.*), then", failure.value.hint)[1]).read_text() == "it broke\n"
    monkeypatch.setenv("FAIL", "none")
    assert build.ensure_built(retry=True).instructions == "avx512-vnni"


def test_builds_go_in_the_cache_if_the_environment_has_no_folder_for_them(calls, tmp_path, home):
    (tmp_path / "lib/fireside").rmdir()
    assert build.ensure_built().path.is_relative_to(home / "cache")


def test_a_missing_compiler_gives_no_warning(calls, tmp_path):
    (tmp_path / "c++").unlink()
    with pytest.raises(KernelsUnavailable, match=r"no C\+\+ compiler") as failure:
        build.ensure_built()
    assert not failure.value.hint


def test_the_setting_names_an_instruction_set_or_none(calls, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KERNELS", "AVX2")
    assert build.ensure_built().instructions == "avx2"
    for value, fault in [("off", False), ("neon", True)]:
        monkeypatch.setenv("FIRESIDE_KERNELS", value)
        with pytest.raises(KernelsUnavailable, match=value) as failure:
            build.ensure_built()
        assert ("off, avx512-vnni" in failure.value.hint) == fault
    assert len(calls()) == 1


def test_our_copy_of_the_private_interface_is_that_of_the_pinned_ggml(tmp_path):
    facts = [f"sizeof({name})" for name in LAYOUTS]
    for name, members in LAYOUTS.items():
        for member in members.split():
            facts += [f"offsetof({name}, {member})", f"TYPE({name}::{member})"]
    for name, methods in METHODS.items():
        for method in (f"&ggml::cpu::{name}::{each}" for each in methods.split()):
            facts += [f"slot({method})", f"TYPE({method})"]
    facts += [f"TYPE({function})" for function in FUNCTIONS.split()]
    (tmp_path / "facts.cpp").write_text(
        "#include <iostream>\n#include <typeinfo>\n"
        "template <class T> struct Of {};\n#define TYPE(x) typeid(Of<decltype(x)>).name()\n"
        "template <class Method> long slot(Method method) { return *(long *)&method; }\n"
        f"int main() {{ {''.join(f'std::cout << {fact} << std::endl;' for fact in facts)} }}"
    )
    ggml = engine_source() / "ggml"

    def evaluate_facts(header):
        paths = [f"-I{ggml / 'include'}", f"-I{ggml / 'src'}", "-include", header]
        # Optimising drops the headers' unused functions, which would need ggml to link.
        subprocess.run(["c++", "-std=c++17", "-O1", *paths, "facts.cpp"], cwd=tmp_path, check=True)
        return dict(zip(facts, subprocess.check_output(tmp_path / "a.out").split(), strict=True))

    assert evaluate_facts(build.SOURCES / "ggml_private.h") == evaluate_facts(
        ggml / "src/ggml-cpu/traits.h"
    )


@pytest.mark.parametrize("instructions", WITHOUT_VNNI)
def test_a_vnni_build_has_the_instruction_in_its_own_encoding(instructions):
    code = subprocess.check_output(["objdump", "-d", compile_kernels(instructions)], text=True)
    # An instruction's first byte is 62 if it needs AVX-512, which AVX-VNNI's processors lack.
    first_bytes = set(re.findall(r":\t(\w\w) [^\n]*vpdpbusd", code))
    assert first_bytes == ({"62"} if instructions == "avx512-vnni" else {"c4"})
    assert (":\t62 " in re.sub(r"(?m)^[^\t]*\t[^\t]*$", "", code)) == (
        instructions == "avx512-vnni"
    )


def test_the_address_sanitiser_finds_nothing():
    library = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(library).exists():
        pytest.skip("the compiler has no address sanitiser")
    variables = {"SANITISED_KERNELS": "1", "LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    names = ["products", "attention", "recurrent", "worker_device"]
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *files]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[:4000]
