"""A loopback proxy that stands in for a network, by holding back what passes through it."""

import asyncio
import time
from asyncio import Queue, StreamReader, StreamWriter
from contextlib import closing, suppress


class Link:
    """Adds `delay` seconds to each round trip to `port`, with no limit on bandwidth."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.delay = 0.0

    async def listen(self) -> asyncio.Server:
        return await asyncio.start_server(self._connect, "127.0.0.1", 0)

    async def _connect(self, reader: StreamReader, writer: StreamWriter) -> None:
        # asyncio prints a traceback for a handler that is still open when the run ends.
        with suppress(OSError, asyncio.CancelledError), closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            outward: Queue[tuple[float, bytes]] = Queue()
            back: Queue[tuple[float, bytes]] = Queue()
            # All of the delay is on the way back: two timers would each overshoot.
            await asyncio.gather(
                self._take(reader, outward, delayed=False),
                self._take(far_reader, back, delayed=True),
                _deliver(outward, far_writer),
                _deliver(back, writer),
            )

    async def _take(
        self, reader: StreamReader, queue: Queue[tuple[float, bytes]], delayed: bool
    ) -> None:
        with suppress(OSError):
            while data := await reader.read(2**20):
                queue.put_nowait((time.monotonic() + self.delay * delayed, data))
        queue.put_nowait((0, b""))


async def _deliver(queue: Queue[tuple[float, bytes]], writer: StreamWriter) -> None:
    with suppress(OSError), closing(writer):
        while (item := await queue.get())[1]:
            due, data = item
            await asyncio.sleep(due - time.monotonic())
            writer.write(data)
            await writer.drain()
