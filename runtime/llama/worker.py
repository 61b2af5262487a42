"""A worker: ggml's RPC server, behind a relay that can answer questions while it computes.

ggml's server takes one client, says nothing during a step, and calls all of a CPU's memory free.
So it listens on a private port, and the public one either relays to it or answers with an `Offer`.
"""

import contextlib
import os
import secrets
import shutil
import socket
import threading
import time
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from pathlib import Path

import msgspec

from fireside.runtime import VERSION
from fireside.runtime.core import hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.llama import devices, rpc
from fireside.runtime.llama.library import device_named, ggml
from fireside.runtime.placement.sizes import Device

LOOPBACK = "127.0.0.1"
# With less disk than this left, a write to the cache may have been cut short.
NEARLY_FULL = 10**8


class Worker:
    def __init__(self, cache: Path, threads: int, memory: int | None) -> None:
        devices.require_rpc()
        self._cache, self._memory = cache, memory
        self._run = secrets.token_hex(8)
        self._engine = threading.Lock()
        self._last_data = time.monotonic()
        cache.mkdir(parents=True, exist_ok=True)
        # ggml writes a tensor straight to its file, so a worker that was killed may have cut one.
        for newest in self._cached()[:1]:
            newest.unlink()
        self._address = _start_server([each.name for each in self.devices()], cache, threads)

    def devices(self) -> list[Device]:
        """The discrete GPUs, else the integrated one, else the CPU; each within the limit given."""
        gpus = devices.gpus()
        free = hardware.free_memory()
        room = max(free - hardware.total_memory() // 4, free // 2)
        shared = [msgspec.structs.replace(gpu, room=min(gpu.room, room)) for gpu in gpus]
        found = [gpu for gpu in gpus if gpu.kind == "discrete"] or shared
        found = found or [Device("CPU", "CPU", "integrated", room)]
        return [
            msgspec.structs.replace(device, room=min(device.room, self._memory or device.room))
            for device in found
        ]

    def serve(self, listener: socket.socket) -> None:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=self._handle, args=[client], daemon=True).start()

    def _handle(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.settimeout(rpc.PATIENCE)
            first = client.recv(1, socket.MSG_PEEK)
            if first == rpc.QUESTION:
                client.recv(1)
                client.sendall(msgspec.json.encode(self._offer()) + b"\n")
            # An engine connects several times in a row, and the last time may still be ending.
            elif first and self._engine.acquire(timeout=rpc.PATIENCE):
                try:
                    self._relay(client)
                finally:
                    self._engine.release()

    def _offer(self) -> rpc.Offer:
        quiet = time.monotonic() - self._last_data
        return rpc.Offer(VERSION, self._run, self.devices(), self._engine.locked(), quiet)

    def _relay(self, client: socket.socket) -> None:
        self._trim_cache()
        client.settimeout(None)
        _keep_alive(client)
        with socket.create_connection(self._address) as server:
            answers = threading.Thread(target=self._copy, args=[server, client], daemon=True)
            answers.start()
            self._copy(client, server)
            # The server hangs up once it has freed the layers.
            answers.join()

    def _copy(self, source: socket.socket, target: socket.socket) -> None:
        buffer = memoryview(bytearray(2**20))
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while count := source.recv_into(buffer):
                self._last_data = time.monotonic()
                # Read on when the target has gone, or the source could block as it writes.
                with contextlib.suppress(OSError):
                    target.sendall(buffer[:count])
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def _cached(self) -> list[Path]:
        return sorted(self._cache.iterdir(), key=lambda file: -file.stat().st_mtime_ns)

    def _trim_cache(self) -> None:
        """Keep the newest weights, up to twice what the devices can hold."""
        full = shutil.disk_usage(self._cache).free < NEARLY_FULL
        room = 0 if full else 2 * sum(device.room for device in self.devices())
        for file in self._cached():
            room -= file.stat().st_size
            if room < 0:
                file.unlink()


def _start_server(names: list[str], cache: Path, threads: int) -> tuple[str, int]:
    # RDMA would take the data past the relay.
    os.environ["GGML_RPC_NO_RDMA"] = "1"
    with socket.create_server((LOOPBACK, 0)) as unused:
        port = unused.getsockname()[1]
    handles = (c_void_p * len(names))(*(device_named(name.encode()) for name in names))
    types = (c_char_p, c_char_p, c_size_t, c_size_t, POINTER(c_void_p))
    arguments = (f"{LOOPBACK}:{port}".encode(), os.fsencode(cache), threads, len(names), handles)
    start = ggml("ggml_backend_rpc_start_server", None, *types)
    server = threading.Thread(target=start, args=arguments, daemon=True)
    server.start()
    while server.is_alive():
        with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, port)):
            return LOOPBACK, port
        time.sleep(0.01)
    raise EngineError("the worker's devices could not be started", "run: fireside doctor")


def _keep_alive(client: socket.socket) -> None:
    """Notice in about two minutes that the engine's machine has left, to be free for another."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS has its own name for the idle time.
    for name, seconds in {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10}.items():
        if hasattr(socket, name):
            client.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
