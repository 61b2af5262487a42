"""Indexes of prebuilt bindings on loopback, laid out as the bindings' author lays out theirs."""

import ctypes
import hashlib
import io
import threading
import zipfile
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from packaging.tags import sys_tags

from fireside.runtime.core import bindings, system
from tests.conftest import ENGINE

PLATFORM = next(iter(sys_tags())).platform
WHEEL = f"{bindings.DIST_NAME}-py3-none-{PLATFORM}.whl"


def make_wheel(files):
    """Return the bytes of a wheel that holds `files`."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in ({f"{bindings.DIST_NAME}.dist-info/WHEEL": ""} | files).items():
            archive.writestr(name, content)
    return data.getvalue()


def real_files(injected_code=""):
    """The bindings that the tests run on, with code to run at the end of their import."""
    root = Path(ENGINE)
    patterns = [
        "llama_cpp/*.py",
        "llama_cpp/lib/*",
        "include/*",
        f"{bindings.DIST_NAME}.dist-info/M*",
    ]
    paths = [path for pattern in patterns for path in root.glob(pattern)]
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    files["llama_cpp/__init__.py"] += f"\n{injected_code}\n".encode()
    return files


@cache
def real_wheel(injected_code=""):
    return make_wheel(real_files(injected_code))


def for_another_processor(files):
    """Make ggml-cpu run an illegal x86 instruction in its first graph, as a native build does."""
    pattern = "ggml-cpu.dll" if system.IS_WINDOWS else "libggml-cpu.so"
    import llama_cpp  # noqa: F401 (loads the libraries that ggml-cpu needs)

    function = ctypes.CDLL(str(Path(ENGINE, "llama_cpp/lib", pattern))).ggml_graph_compute
    code = ctypes.string_at(ctypes.cast(function, ctypes.c_void_p), 64)
    ud2 = b"\x0f\x0b"
    return {
        name: data.replace(code, ud2 + code[len(ud2) :]) if "ggml-cpu" in name else data
        for name, data in files.items()
    }


def with_own_library_names(files, digit):
    """Move ggml's libraries aside under names that no other wheel has, as auditwheel does."""
    files = dict(files)
    for library in ("libggml-base", "libggml-cpu"):
        # A name of the same length can be replaced without rewriting the ELF headers.
        old, new = f"{library}.so.1", f"{library}.so.{digit}"
        files = {
            name: data.replace(f"{old}\0".encode(), f"{new}\0".encode())
            for name, data in files.items()
        }
        files[f"llama_cpp_python.libs/{new}"] = files[f"llama_cpp/lib/{old}"]
    return files


def damaged(wheel):
    """Shorten the size that a wheel records for its last file, as two Metal releases did."""
    size_at = wheel.rindex(b"PK\x01\x02") + 24
    size = int.from_bytes(wheel[size_at : size_at + 4], "little")
    return wheel[:size_at] + (size - 1).to_bytes(4, "little") + wheel[size_at + 4 :]


def without_bindings(monkeypatch):
    """Make the current home that of a new user, who has no bindings yet."""
    monkeypatch.delenv("FIRESIDE_ENGINE")


class Indexes(ThreadingHTTPServer):
    """Serves `wheels`, a dict of wheels' bytes by file name for each index, such as `cpu`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/whl"
        self.wheels, self.paths = {}, []
        # Each request for a wheel, as its index and name, and the offset that it asks for.
        self.requests = []
        # The hash that links carry, and a digest to claim in place of the true one.
        self.algorithm, self.checksum = "sha256", None
        # The number of bytes after which each response's connection breaks.
        self.breaks_at = None
        self.gives_sizes = True
        # The status with which an index that is not in `wheels` answers.
        self.missing_status = 404
        # Each download gets no answer until `begin` is set, and stops halfway until `release` is.
        self.begin, self.release = threading.Event(), threading.Event()
        self.begin.set()
        self.release.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.begin.set()
        self.release.set()
        self.shutdown()
        self.server_close()

    def downloads(self):
        """List the wheels that were asked for. A set-up asks for a wheel's size, then its bytes."""
        return [name for name, _ in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        _, place, index, name = self.path.split("/")[:4]
        if index not in server.wheels:
            self.send_error(server.missing_status)
        elif place == "whl":
            self._list(index)
        else:
            with suppress(ConnectionError):
                self._send(server.wheels[index][name])

    def _list(self, index):
        server = self.server
        links = [
            f'<a href="/releases/{index}/{name}#{server.algorithm}='
            f'{server.checksum or hashlib.new(server.algorithm, data).hexdigest()}">{name}</a><br>'
            for name, data in server.wheels[index].items()
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write("\n".join(links).encode())

    def _send(self, data):
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        rest = data[start:]
        self.server.requests.append((self.path.removeprefix("/releases/"), start))
        self.server.begin.wait()
        self.send_response(206 if start else 200)
        if self.server.gives_sizes:
            self.send_header("Content-Length", str(len(rest)))
        self.end_headers()
        rest = rest[: self.server.breaks_at]
        self.wfile.write(rest[: len(rest) // 2])
        self.server.release.wait()
        self.wfile.write(rest[len(rest) // 2 :])
