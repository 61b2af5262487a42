"""Unpacks the bindings' wheel, with one file for each shared library, all in one folder.

A wheel cannot hold links, so it has up to seven copies of a library: under three names in both
`lib/` and `llama_cpp/lib/`, and under a hashed name where auditwheel has put it. Every library
looks for the others in its own folder, and the loader takes links to one file for one library.
"""

import contextlib
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from fireside.runtime.core import bindings
from fireside.runtime.core.errors import EngineError
from fireside.runtime.store.reporter import Reporter

AUDITWHEEL_FOLDER = "llama_cpp_python.libs"
LIBRARY_FILE = re.compile(r"\.(dll|dylib|so(\.\d+)*)$")
# Finds ggml-cpu in ggml-cpu.dll, libggml-cpu.1.dylib and libggml-cpu-0a1b2c3d.so.1.0.0.
LLAMA_CPP_LIBRARY = re.compile(r"(?:lib)?((?:ggml|llama|mtmd)(?:-[a-z]+)*?)(?:-[0-9a-f]{8})?\.")


class DamagedWheel(EngineError):
    """A wheel cannot be read, so it must not be kept."""


class Library(NamedTuple):
    """A shared library in a wheel."""

    archive: ZipFile
    member: str

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.member).name

    @property
    def identity(self) -> str:
        """The name that all its copies share."""
        found = LLAMA_CPP_LIBRARY.match(self.file_name)
        return found[1] if found else self.file_name


def unpack(
    wheel: Path,
    folder: Path,
    reporter: Reporter,
    cpu_wheel: Path | None = None,
    runtime_wheels: Sequence[Path] = (),
) -> None:
    """Unpack `wheel`, with the ggml-cpu of `cpu_wheel` and every library of `runtime_wheels`."""
    with _translate_errors(), contextlib.ExitStack() as stack:
        archive = stack.enter_context(ZipFile(wheel))
        metadata = _members(archive, f"{bindings.DIST_NAME}.dist-info/")
        if not metadata:
            raise DamagedWheel(f"its wheel does not hold {bindings.REQUIREMENT}")
        libraries = _bindings_libraries(archive)
        if cpu_wheel:
            libraries = _with_cpu_library(libraries, stack.enter_context(ZipFile(cpu_wheel)))
        for path in runtime_wheels:
            libraries += _libraries(stack.enter_context(ZipFile(path)), "")
        _extract_libraries(libraries, folder / bindings.LIBRARY_FOLDER, reporter)
        others = _members(archive, "llama_cpp/") + _members(archive, "include/")
        # The metadata comes last, since it marks the folder as complete.
        archive.extractall(folder, [name for name in others if not LIBRARY_FILE.search(name)])
        archive.extractall(folder, metadata)


def _members(archive: ZipFile, prefix: str) -> list[str]:
    return [name for name in archive.namelist() if name.startswith(prefix)]


def _libraries(archive: ZipFile, prefix: str) -> list[Library]:
    return [
        Library(archive, name) for name in _members(archive, prefix) if LIBRARY_FILE.search(name)
    ]


def _bindings_libraries(archive: ZipFile) -> list[Library]:
    # auditwheel's copies come first, since they are the ones that an installed wheel loads.
    return _libraries(archive, AUDITWHEEL_FOLDER) + _libraries(archive, bindings.LIBRARY_FOLDER)


def _with_cpu_library(libraries: list[Library], cpu_archive: ZipFile) -> list[Library]:
    """Put another wheel's ggml-cpu first, and add what it links to: ggml-base and OpenMP."""
    offered = _bindings_libraries(cpu_archive)
    ggml_cpu = [each for each in offered if each.identity == "ggml-cpu"]
    dependencies = [
        each
        for each in offered
        if each.identity == "ggml-base" or not LLAMA_CPP_LIBRARY.match(each.file_name)
    ]
    return ggml_cpu + libraries + dependencies


def _extract_libraries(libraries: list[Library], folder: Path, reporter: Reporter) -> None:
    """Extract the first copy of each library, and make its other names links to that one."""
    folder.mkdir(parents=True)
    extracted: dict[str, str] = {}
    for library in libraries:
        reporter.progress("Unpacking the engine")
        path = folder / library.file_name
        if library.identity not in extracted:
            with library.archive.open(library.member) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
            extracted[library.identity] = path.name
        elif not path.exists():
            # A DLL has only one name, so Windows needs no links.
            path.symlink_to(extracted[library.identity])


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (BadZipFile, EOFError, NotImplementedError, zlib.error) as error:
        raise DamagedWheel(f"its wheel is damaged ({error})") from None
