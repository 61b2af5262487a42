"""A worker's port, which checks the key and stands in front of ggml's RPC server.

ggml's server takes one client, says nothing during a step, and calls all of a CPU's memory free.
So a connection either is relayed to that server, or is answered here with an `Offer`.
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
from fireside.runtime.workers.channel import Channel, Unauthenticated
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
        self._run_id = secrets.token_hex(8)
        # Held while an engine is being served.
        self._engine_lock = threading.Lock()
        self._last_data_at = time.perf_counter()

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
            channel, request = self._authenticate(client)
            if request == OFFER:
                channel.send(msgspec.json.encode(self._offer()))
            # An engine connects several times in a row, and the last time may still be ending.
            elif request == RELAY and self._engine_lock.acquire(timeout=TIMEOUT_S):
                try:
                    self._relay(channel)
                finally:
                    self._engine_lock.release()

    def _authenticate(self, client: socket.socket) -> tuple[Channel, bytes]:
        """Return the channel and its request, once the caller has proved the key."""
        client.settimeout(TIMEOUT_S)
        try:
            channel = Channel(client, self._key, "worker")
            return channel, channel.receive()
        except Unauthenticated:
            channel.refuse()
            raise
        finally:
            with contextlib.suppress(ValueError):
                self._handshakes.remove(client)

    def _offer(self) -> Offer:
        idle_s = time.perf_counter() - self._last_data_at
        return Offer(
            VERSION, self._run_id, self._server.devices(), self._engine_lock.locked(), idle_s
        )

    def _relay(self, channel: Channel) -> None:
        # Keep twice the weights that the devices can hold.
        self._cache.trim(2 * sum(device.usable_bytes for device in self._server.devices()))
        _enable_keepalive(channel.connection)
        channel.send(RELAY)
        with self._server.connect() as server:
            # This ends when ggml's server hangs up, which it does once it has freed the layers.
            channel.relay(server, self._record_activity)

    def _record_activity(self) -> None:
        self._last_data_at = time.perf_counter()


def _enable_keepalive(client: socket.socket) -> None:
    """Notice in about two minutes that the engine's machine has left, to be free for another."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS has its own name for the idle time.
    for name, seconds in {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10}.items():
        if hasattr(socket, name):
            client.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
