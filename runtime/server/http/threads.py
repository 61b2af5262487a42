"""Threads for work that would block the event loop, and with it every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class WorkerThread:
    """One thread for one kind of work. More would only compete with the loop for the GIL."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._executor.submit(work))


_body_thread = WorkerThread()


async def offload_if(large: bool, work: Callable[[], Result]) -> Result:
    """Decode or encode a body: inline if it is small, and on a thread if it is large."""
    return await _body_thread.run(work) if large else work()
