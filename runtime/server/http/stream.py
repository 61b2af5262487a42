"""Write responses: whole JSON, or a stream that is kept alive while nothing else is sent."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from fireside.runtime.core.errors import FiresideError

PING_SECONDS = 5

encode = msgspec.json.Encoder().encode


class Framing(msgspec.Struct, frozen=True):
    content_type: str
    # What a client skips, sent to show that the server is alive.
    ping: bytes


EVENTS = Framing("text/event-stream; charset=utf-8", b": ping\n\n")
# Ollama's clients fail on a blank line, but any JSON may begin with spaces.
LINES = Framing("application/x-ndjson", b" ")


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def line(body: object) -> bytes:
    return encode(body) + b"\n"


def data(body: object) -> bytes:
    return b"data: %b\n\n" % encode(body)


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


class Stream:
    """A streamed response. Once it is open, an error can only be told by `failure`'s bytes."""

    def __init__(
        self, request: web.Request, framing: Framing, failure: Callable[[FiresideError], bytes]
    ) -> None:
        self.response = web.StreamResponse(
            headers={
                "Content-Type": framing.content_type,
                "Cache-Control": "no-cache",
                # Or nginx holds the stream back.
                "X-Accel-Buffering": "no",
            }
        )
        self.failure = failure
        self._request = request
        self._ping = framing.ping
        self._posted = b""
        self._wake = asyncio.Event()

    async def __aenter__(self) -> "Stream":
        await self.response.prepare(self._request)
        self._request[STREAM] = self
        self._tending = asyncio.create_task(self._tend())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tending.cancel()

    async def send(self, chunk: bytes) -> None:
        chunk, self._posted = self._posted + chunk, b""
        if chunk:
            await self.response.write(chunk)

    def post(self, chunk: bytes) -> None:
        """Send soon and in order, for callers that cannot wait."""
        self._posted += chunk
        self._wake.set()

    async def _tend(self) -> None:
        with suppress(ConnectionError):
            while True:
                try:
                    async with asyncio.timeout(PING_SECONDS):
                        await self._wake.wait()
                except TimeoutError:
                    self.post(self._ping)
                self._wake.clear()
                await self.send(b"")


STREAM = web.RequestKey("stream", Stream)
