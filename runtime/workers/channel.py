"""An authenticated connection between an engine and a worker. It is not encrypted.

Each end sends a random challenge. From both and the shared key, each derives one session key for
each direction. Every frame then carries an HMAC of its number and its data, so the first frame in
each direction proves the key, and nobody in between can add, change, replay or reflect one.
"""

import contextlib
import hmac
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from typing import Literal

GREETING = b"fireside worker 1\n"
CHALLENGE_BYTES = 32
# A frame's length and HMAC-SHA256.
HEADER = struct.Struct("!I32s")
MAX_FRAME_BYTES = 2**18


class Unauthenticated(ConnectionError):
    """The other end lacks the key, or a frame was changed on its way."""


class Channel:
    """One end of an authenticated connection. One thread may send while another receives."""

    def __init__(
        self, connection: socket.socket, key: str, role: Literal["engine", "worker"]
    ) -> None:
        self.connection = connection
        ours, theirs = greet(connection)
        challenges = ours + theirs if role == "engine" else theirs + ours
        other = "worker" if role == "engine" else "engine"
        self._send_key = hmac.digest(key.encode(), role.encode() + challenges, "sha256")
        self._receive_key = hmac.digest(key.encode(), other.encode() + challenges, "sha256")
        self._num_sent = self._num_received = 0

    def send(self, data: bytes) -> None:
        tag = _tag(self._send_key, self._num_sent, data)
        self._num_sent += 1
        self.connection.sendall(HEADER.pack(len(data), tag) + data)

    def receive(self) -> bytes:
        size, tag = HEADER.unpack(_read(self.connection, HEADER.size))
        if size > MAX_FRAME_BYTES:
            raise Unauthenticated
        data = _read(self.connection, size)
        if not hmac.compare_digest(tag, _tag(self._receive_key, self._num_received, data)):
            raise Unauthenticated
        self._num_received += 1
        return data

    def refuse(self) -> None:
        """Make the other end raise `Unauthenticated`, with nothing to test a guessed key on."""
        self.connection.sendall(bytes(HEADER.size))

    def relay(self, local: socket.socket, on_data: Callable[[], None] = lambda: None) -> None:
        """Relay between this channel and a plain connection of ggml's, until both ways end."""

        def read_local() -> bytes:
            return local.recv(MAX_FRAME_BYTES)

        self.connection.settimeout(None)
        arguments = (read_local, self.send, self.connection, on_data)
        outward = threading.Thread(target=_copy, args=arguments, daemon=True)
        outward.start()
        _copy(self.receive, local.sendall, local, on_data)
        outward.join()


def greet(connection: socket.socket) -> tuple[bytes, bytes]:
    """Exchange challenges, and return ours and theirs."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = secrets.token_bytes(CHALLENGE_BYTES)
    connection.sendall(GREETING + ours)
    if _read(connection, len(GREETING)) != GREETING:
        raise ConnectionError("the other end speaks another protocol")
    return ours, _read(connection, CHALLENGE_BYTES)


def _tag(key: bytes, number: int, data: bytes) -> bytes:
    mac = hmac.new(key, number.to_bytes(8), "sha256")
    mac.update(data)
    return mac.digest()


def _read(connection: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        if not (part := connection.recv(size)):
            raise ConnectionError("the other end has closed the connection")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def _copy(
    read: Callable[[], bytes],
    write: Callable[[bytes], None],
    target: socket.socket,
    on_data: Callable[[], None],
) -> None:
    with contextlib.suppress(OSError):
        while data := read():
            on_data()
            # Read on when the target has gone, or the source could block as it writes.
            with contextlib.suppress(OSError):
                write(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
