"""A worker: ggml's RPC server, behind a relay that checks the key and answers while it computes.

ggml's server takes one client, says nothing during a step, and calls all of a CPU's memory free.
So the worker's port either relays to it or answers with an `Offer`.
"""

import contextlib
import secrets
import shutil
import socket
import threading
import time
from collections import deque
from pathlib import Path

import msgspec

from fireside.runtime import VERSION
from fireside.runtime.core import hardware
from fireside.runtime.llama import devices, rpc
from fireside.runtime.llama.channel import Frames, Unauthenticated
from fireside.runtime.llama.rpc_server import RpcServer
from fireside.runtime.placement.sizes import Device

# Beyond this many connections that have not proved the key, the oldest is dropped.
MAX_HANDSHAKES = 64
# With less disk than this left, a write to the cache may have been cut short.
NEARLY_FULL = 10**8


class Worker:
    def __init__(self, cache: Path, threads: int, memory: int | None, key: str) -> None:
        devices.require_rpc()
        self._cache, self._memory, self._key = cache, memory, key
        self._handshakes = deque[socket.socket]()
        self._run = secrets.token_hex(8)
        self._engine = threading.Lock()
        self._last_data = time.monotonic()
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        # ggml writes a tensor straight to its file, so a worker that was killed may have cut one.
        for newest in self._cached()[:1]:
            newest.unlink()
        self._server = RpcServer([each.name for each in self.devices()], cache, threads)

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
            # A caller may have left before it is accepted.
            with contextlib.suppress(ConnectionError):
                client, _ = listener.accept()
                self._handshakes.append(client)
                threading.Thread(target=self._handle, args=[client], daemon=True).start()
            if len(self._handshakes) > MAX_HANDSHAKES:
                with contextlib.suppress(IndexError, OSError):
                    self._handshakes.popleft().shutdown(socket.SHUT_RDWR)

    def _handle(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            frames, request = self._authenticate(client)
            if request == rpc.OFFER:
                frames.send(msgspec.json.encode(self._offer()))
            # An engine connects several times in a row, and the last time may still be ending.
            elif request == rpc.RELAY and self._engine.acquire(timeout=rpc.PATIENCE):
                try:
                    self._relay(frames)
                finally:
                    self._engine.release()

    def _authenticate(self, client: socket.socket) -> tuple[Frames, bytes]:
        """The connection and its request, once the caller has proved the key."""
        client.settimeout(rpc.PATIENCE)
        try:
            frames = Frames(client, self._key, "worker")
            return frames, frames.receive()
        except Unauthenticated:
            frames.refuse()
            raise
        finally:
            with contextlib.suppress(ValueError):
                self._handshakes.remove(client)

    def _offer(self) -> rpc.Offer:
        quiet = time.monotonic() - self._last_data
        return rpc.Offer(VERSION, self._run, self.devices(), self._engine.locked(), quiet)

    def _relay(self, frames: Frames) -> None:
        self._trim_cache()
        _keep_alive(frames.connection)
        frames.send(rpc.RELAY)
        with self._server.connect() as server:
            # This ends when the server hangs up, which it does once it has freed the layers.
            frames.relay(server, self._note_data)

    def _note_data(self) -> None:
        self._last_data = time.monotonic()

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


def _keep_alive(client: socket.socket) -> None:
    """Notice in about two minutes that the engine's machine has left, to be free for another."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS has its own name for the idle time.
    for name, seconds in {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10}.items():
        if hasattr(socket, name):
            client.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
