"""Find the server that a home's commands share.

Every server listens on a loopback port, and publishes a record of it in a folder that only its
user can read. Commands use the oldest server that answers.

Any local user can connect to that port, or take it once the server has died, so the record holds
two secrets. A command sends `token`, without which the server does nothing. The server answers
with `proof`, without which the command sends nothing more. Both end with the server, so a token
that reaches an impostor is of no use to it.
"""

import os
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, json

from fireside.runtime import VERSION
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.paths import data_dir
from fireside.runtime.core.system import runtime_dir

if TYPE_CHECKING:
    from filelock import BaseFileLock

HOST = "127.0.0.1"
HANDSHAKE_TIMEOUT_S = 30
MAX_HANDSHAKE_BYTES = 4096


class ServerRecord(Struct, frozen=True):
    pid: int
    port: int
    token: str
    proof: str
    # Where `fireside serve` offers the API, once it is ready.
    api_url: str | None = None

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


class Connection(Struct, frozen=True):
    """A socket whose other end has proved that it is `server`. It takes one more request."""

    server: ServerRecord
    socket: socket.socket

    def send(self, route: str, body: bytes = b"", *, keep_open: bool = False) -> None:
        """Send a POST, or a GET if there is no body.

        With HTTP/1.0 a reply simply ends when the connection does. Importing `http.client` would
        add a quarter to the time of a piped call.
        """
        head = (
            f"{'POST' if body else 'GET'} /fireside/{route} HTTP/1.0\r\n"
            f"Authorization: Bearer {self.server.token}\r\n"
            f"Connection: {'keep-alive' if keep_open else 'close'}\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        self.socket.sendall(head.encode() + body)


def connect() -> Connection | None:
    """Connect to the home's oldest server, if one runs."""
    for path, server in read_records().items():
        try:
            if connection := _handshake(server):
                return connection
        except TimeoutError:
            if _is_running(path):
                raise FiresideError(
                    f"the server, process {server.pid}, has not answered for "
                    f"{HANDSHAKE_TIMEOUT_S} s",
                    "if Ctrl-Z has suspended it, resume it; or else end that process",
                ) from None
    return None


def api_urls() -> dict[int, str]:
    """The address of each `fireside serve` of this home, by its process id."""
    running = [server for path, server in read_records().items() if _is_running(path)]
    return {server.pid: server.api_url for server in running if server.api_url}


@contextmanager
def reserve_record() -> Iterator[Path]:
    """Yield the path for this server's record, and delete the records of servers that died."""
    for path in read_records():
        if not _is_running(path):
            _delete(path)
    path = runtime_dir() / f"{record_prefix()}-{time.time_ns()}-{os.getpid()}.json"
    try:
        with _lock(path):
            yield path
    finally:
        _delete(path)


def publish(path: Path, server: ServerRecord) -> None:
    from fireside.runtime.core.files import atomic_write

    with atomic_write(path) as file:
        file.write(json.encode(server))


def record_prefix() -> str:
    """How the names of this home's records begin. Other versions' servers are never used."""
    # A CRC tells one user's homes apart, and `hashlib` takes 4 ms to import.
    return f"{zlib.crc32(os.fsencode(data_dir())):08x}-{VERSION}"


def read_records() -> dict[Path, ServerRecord]:
    """The home's records, oldest first. A server that was killed leaves its record behind."""
    records = {}
    for path in sorted(runtime_dir().glob(f"{record_prefix()}-*.json")):
        with suppress(FileNotFoundError):
            records[path] = json.decode(path.read_bytes(), type=ServerRecord)
    return records


def _handshake(server: ServerRecord) -> Connection | None:
    """None if the port is closed, or its listener is not that server, or is shutting down."""
    connection, reply = Connection(server, socket.socket()), b""
    try:
        connection.socket.settimeout(HANDSHAKE_TIMEOUT_S)
        connection.socket.connect((HOST, server.port))
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.send("handshake", keep_open=True)
        while b"\r\n\r\n" not in reply and len(reply) < MAX_HANDSHAKE_BYTES:
            if not (data := connection.socket.recv(MAX_HANDSHAKE_BYTES)):
                break
            reply += data
    except OSError as error:
        connection.socket.close()
        if isinstance(error, TimeoutError):
            raise
        return None
    if f": {server.proof}\r\n".encode() not in reply:
        connection.socket.close()
        return None
    connection.socket.settimeout(None)
    return connection


def _lock(record: Path) -> "BaseFileLock":
    """The lock that a server holds for as long as its process lives."""
    from filelock import FileLock

    return FileLock(record.with_suffix(".lock"), blocking=False)


def _is_running(record: Path) -> bool:
    try:
        with _lock(record):
            return False
    except TimeoutError:
        return True


def _delete(record: Path) -> None:
    record.unlink(missing_ok=True)
    record.with_suffix(".lock").unlink(missing_ok=True)
