"""An event loop for a server on Windows, which a client cannot harm by resetting its connection."""

import asyncio
import socket
import sys
from typing import Any

assert sys.platform == "win32"

# ERROR_NETNAME_DELETED, ERROR_CONNECTION_ABORTED, WSAECONNABORTED and WSAECONNRESET.
PEER_GONE = (64, 1236, 10053, 10054)


class ServerLoop(asyncio.ProactorEventLoop):
    def __init__(self) -> None:
        super().__init__(Proactor())

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        # asyncio would log a traceback as it closes such a connection.
        if not _is_peer_gone(context.get("exception")):
            super().default_exception_handler(context)


class Proactor(asyncio.IocpProactor):
    def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
        """Pass over a client that left before it was accepted, or asyncio closes the listener."""
        accept_once = super().accept

        async def accept() -> Any:
            while True:
                try:
                    return await accept_once(listener)
                except OSError as error:
                    if not _is_peer_gone(error):
                        raise

        return asyncio.ensure_future(accept())


def _is_peer_gone(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.winerror in PEER_GONE
