"""A loopback proxy that simulates network latency."""

import asyncio
import time
from asyncio import Queue, StreamReader, StreamWriter
from collections.abc import Callable
from contextlib import closing, suppress


class DelayProxy:
    """Adds `delay_s` to each round trip to `port`, with no limit on bandwidth."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.delay_s = 0.0

    async def listen(self) -> asyncio.Server:
        return await asyncio.start_server(self._connect, "127.0.0.1", 0)

    async def _connect(self, reader: StreamReader, writer: StreamWriter) -> None:
        # asyncio prints a traceback for a handler that is still open when the run ends.
        with suppress(OSError, asyncio.CancelledError), closing(writer):
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self.port)
            requests: Queue[tuple[float, bytes]] = Queue()
            responses: Queue[tuple[float, bytes]] = Queue()
            # All of the delay is on the way back: two timers would each overshoot.
            await asyncio.gather(
                _receive(reader, requests, lambda: 0.0),
                _receive(upstream_reader, responses, lambda: self.delay_s),
                _deliver(requests, upstream_writer),
                _deliver(responses, writer),
            )


async def _receive(
    reader: StreamReader, queue: Queue[tuple[float, bytes]], delay_s: Callable[[], float]
) -> None:
    """Queue each chunk with the time at which it is due, and an empty one at the end."""
    with suppress(OSError):
        while data := await reader.read(2**20):
            queue.put_nowait((time.perf_counter() + delay_s(), data))
    queue.put_nowait((0, b""))


async def _deliver(queue: Queue[tuple[float, bytes]], writer: StreamWriter) -> None:
    with suppress(OSError), closing(writer):
        while (item := await queue.get())[1]:
            due, data = item
            await asyncio.sleep(due - time.perf_counter())
            writer.write(data)
            await writer.drain()
