"""Unpacking wheels that are laid out as the author's are."""

import pytest

from fireside.runtime.core import bindings
from fireside.runtime.install.unpack import DamagedWheel, unpack
from tests.support.indexes import damaged, make_wheel

needs_symlinks = pytest.mark.posix("a DLL has only one name")


def linux_wheel(text, digest, *libraries):
    """Seven copies of each library, as CMake and then auditwheel leave them."""
    files = {}
    for library in libraries:
        files[f"llama_cpp_python.libs/{library}-{digest}.so.1.0.0"] = text
        for folder in ("lib", "llama_cpp/lib"):
            files |= {f"{folder}/{library}.so{suffix}": text for suffix in ("", ".1", ".1.0.0")}
    return files


@pytest.fixture
def unpack_files(machine, tmp_path):
    def run(*wheels):
        paths = [tmp_path / f"{index}.zip" for index in range(len(wheels))]
        for path, wheel in zip(paths, wheels, strict=True):
            path.write_bytes(wheel if isinstance(wheel, bytes) else make_wheel(wheel))
        unpack(paths[0], tmp_path / "out", machine, *paths[1:])
        return tmp_path / "out/llama_cpp/lib"

    return run


def real_files(folder):
    return sorted(path.name for path in folder.rglob("*ggml*") if not path.is_symlink())


@needs_symlinks
def test_each_library_is_unpacked_once_and_keeps_all_its_names(unpack_files, tmp_path):
    cuda = linux_wheel("cuda", "deadbeef", "libggml", "libggml-base", "libggml-cpu", "libggml-cuda")
    cpu = linux_wheel("cpu", "0a1b2c3d", "libggml", "libggml-base", "libggml-cpu")
    folder = unpack_files(cuda, cpu | {"llama_cpp_python.libs/libgomp-f9a9ad78.so.1.0.0": "cpu"})
    assert len(real_files(tmp_path / "out")) == 4
    for name in (name.rpartition("/")[2] for name in cuda):
        assert (folder / name).read_text() == ("cpu" if "ggml-cpu" in name else "cuda")
    # The names under which the other wheel's ggml-cpu looks for its dependencies.
    assert (folder / "libggml-base-0a1b2c3d.so.1.0.0").samefile(folder / "libggml-base.so")
    assert (folder / "libgomp-f9a9ad78.so.1.0.0").exists()


@needs_symlinks
def test_a_macs_copies_are_links_too(unpack_files):
    names = [f"libggml-base{version}.dylib" for version in ("", ".1", ".1.0.0")]
    folder = unpack_files({f"llama_cpp/lib/{name}": "" for name in names})
    assert real_files(folder) == names[:1] and all((folder / name).exists() for name in names)


def test_windows_copies_are_left_out(unpack_files, tmp_path):
    unpack_files({f"{folder}/ggml-cuda.dll": "" for folder in ("bin", "llama_cpp/lib")})
    assert real_files(tmp_path / "out") == ["ggml-cuda.dll"]


def test_a_folder_that_was_half_unpacked_holds_no_bindings(unpack_files, tmp_path):
    with pytest.raises(DamagedWheel, match="Bad CRC-32"):
        unpack_files(damaged(make_wheel({"llama_cpp/llama.py": "pass"})))
    assert not bindings.is_installed_in(tmp_path / "out")
