"""Threads for work that is too slow for the event loop, where every stream would wait for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Lane:
    """One thread for one kind of work. More would only take the GIL from the loop more often."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work))


_bulk = Lane()


async def aside_if(large: bool, work: Callable[[], Result]) -> Result:
    """Decode or encode a body: a small one at once, and a large one on a thread."""
    return await _bulk.run(work) if large else work()
