"""A worker: ggml's RPC server, behind a relay that checks the key and answers while it computes.

ggml's server takes one client, says nothing during a step, and calls all of a CPU's memory free.
So the worker's port either relays to it or answers with an `Offer`.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections import deque
from typing import Protocol

import msgspec

from fireside.runtime import VERSION
from fireside.runtime.placement.sizes import Device
from fireside.runtime.workers.channel import Frames, Unauthenticated
from fireside.runtime.workers.protocol import OFFER, RELAY, TIMEOUT_S, Offer
from fireside.runtime.workers.weight_cache import WeightCache

# Beyond this many connections that have not proved the key, the oldest is dropped.
MAX_HANDSHAKES = 64


class ComputeServer(Protocol):
    """What a worker needs of ggml's RPC server."""

    def devices(self) -> list[Device]:
        """The devices that it computes on, with the memory that is usable now."""

    def connect(self) -> socket.socket:
        """Open a plain connection to it."""


class Worker:
    def __init__(self, server: ComputeServer, cache: WeightCache, key: str) -> None:
        self._server, self._cache, self._key = server, cache, key
        self._handshakes = deque[socket.socket]()
        self._run = secrets.token_hex(8)
        self._engine = threading.Lock()
        self._last_data = time.monotonic()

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
            if request == OFFER:
                frames.send(msgspec.json.encode(self._offer()))
            # An engine connects several times in a row, and the last time may still be ending.
            elif request == RELAY and self._engine.acquire(timeout=TIMEOUT_S):
                try:
                    self._relay(frames)
                finally:
                    self._engine.release()

    def _authenticate(self, client: socket.socket) -> tuple[Frames, bytes]:
        """The connection and its request, once the caller has proved the key."""
        client.settimeout(TIMEOUT_S)
        try:
            frames = Frames(client, self._key, "worker")
            return frames, frames.receive()
        except Unauthenticated:
            frames.refuse()
            raise
        finally:
            with contextlib.suppress(ValueError):
                self._handshakes.remove(client)

    def _offer(self) -> Offer:
        quiet = time.monotonic() - self._last_data
        return Offer(VERSION, self._run, self._server.devices(), self._engine.locked(), quiet)

    def _relay(self, frames: Frames) -> None:
        self._cache.trim(2 * sum(device.room for device in self._server.devices()))
        _keep_alive(frames.connection)
        frames.send(RELAY)
        with self._server.connect() as server:
            # This ends when the server hangs up, which it does once it has freed the layers.
            frames.relay(server, self._note_data)

    def _note_data(self) -> None:
        self._last_data = time.monotonic()


def _keep_alive(client: socket.socket) -> None:
    """Notice in about two minutes that the engine's machine has left, to be free for another."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS has its own name for the idle time.
    for name, seconds in {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10}.items():
        if hasattr(socket, name):
            client.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
