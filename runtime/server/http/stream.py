"""Writes responses: one JSON body, or a stream of server-sent events (SSE) or NDJSON."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from fireside.runtime.core.errors import FiresideError

PING_INTERVAL_S = 5

encode = msgspec.json.Encoder().encode


class Framing(msgspec.Struct, frozen=True):
    content_type: str
    # A keep-alive that clients ignore, sent when the stream is otherwise idle.
    ping: bytes


SSE = Framing("text/event-stream; charset=utf-8", b": ping\n\n")
# Ollama's clients fail on a blank line, but any JSON may begin with spaces.
NDJSON = Framing("application/x-ndjson", b" ")


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def ndjson_line(body: object) -> bytes:
    return encode(body) + b"\n"


def sse_data(body: object) -> bytes:
    return b"data: %b\n\n" % encode(body)


def sse_event(kind: str, **fields: object) -> bytes:
    """A named SSE event, whose data repeats the name as its `type`."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


class Stream:
    """A streamed response. Once it is open, an error is sent as the bytes that `failure` makes."""

    def __init__(
        self, request: web.Request, framing: Framing, failure: Callable[[FiresideError], bytes]
    ) -> None:
        self.response = web.StreamResponse(
            headers={
                "Content-Type": framing.content_type,
                "Cache-Control": "no-cache",
                # Without this, nginx buffers the stream.
                "X-Accel-Buffering": "no",
            }
        )
        self.failure = failure
        self._request = request
        self._ping = framing.ping
        self._queued = b""
        self._wake = asyncio.Event()

    async def __aenter__(self) -> "Stream":
        await self.response.prepare(self._request)
        self._request[STREAM] = self
        self._writer = asyncio.create_task(self._write_queued_and_ping())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.cancel()

    async def send(self, chunk: bytes) -> None:
        chunk, self._queued = self._queued + chunk, b""
        if chunk:
            await self.response.write(chunk)

    def post(self, chunk: bytes) -> None:
        """Queue a chunk, in order, for callers that cannot await."""
        self._queued += chunk
        self._wake.set()

    async def _write_queued_and_ping(self) -> None:
        with suppress(ConnectionError):
            while True:
                try:
                    async with asyncio.timeout(PING_INTERVAL_S):
                        await self._wake.wait()
                except TimeoutError:
                    self.post(self._ping)
                self._wake.clear()
                await self.send(b"")


STREAM = web.RequestKey("stream", Stream)
