"""Buffers the events that clients have not read yet, under one limit for all replies."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from fireside.runtime.core.errors import Busy
from fireside.templates.events import Done, Event, Logprob

# About 100 MB. An event is a token's text, or one of its log-probabilities.
MAX_UNREAD_EVENTS = 1_000_000
# A reader that catches up takes this many at a time, so that other streams are not starved.
MAX_EVENTS_PER_READ = 128


class Backlog:
    """One reply's unread events. Writing never waits, so a slow reader holds nobody up."""

    def __init__(self, on_resize: Callable[[int], None]) -> None:
        """`on_resize` is called with each change in `size`."""
        self.size = 0
        # Set once nothing more may be added; the reader gets it after the buffered events.
        self.error: Exception | None = None
        self._on_resize = on_resize
        self._events: deque[Event] = deque()
        self._ready = asyncio.Event()

    def add(self, events: list[Event]) -> None:
        if events and not self.error:
            self._events += events
            self._ready.set()
            self._resize(_size(events))

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self._ready.set()

    def clear(self) -> None:
        self._events.clear()
        self._resize(-self.size)

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Yield the unread events whenever there are some, until `Done`."""
        while True:
            while not self._events:
                if self.error:
                    raise self.error
                self._ready.clear()
                await self._ready.wait()
            events = [
                self._events.popleft() for _ in range(min(len(self._events), MAX_EVENTS_PER_READ))
            ]
            self._resize(-_size(events))
            yield events
            if isinstance(events[-1], Done):
                return
            if self._events:
                await asyncio.sleep(0)

    def _resize(self, change: int) -> None:
        self.size += change
        self._on_resize(change)


class Backlogs:
    """All open backlogs. Past the limit the largest is dropped, sparing clients that keep up."""

    def __init__(self) -> None:
        self.size = 0
        self._open: set[Backlog] = set()

    @contextlib.contextmanager
    def open(self) -> Iterator[Backlog]:
        backlog = Backlog(self._on_resize)
        self._open.add(backlog)
        try:
            yield backlog
        finally:
            self._open.remove(backlog)
            backlog.clear()

    def _on_resize(self, change: int) -> None:
        self.size += change
        if change > 0 and self.size > MAX_UNREAD_EVENTS:
            largest = max(self._open, key=lambda backlog: backlog.size)
            largest.clear()
            largest.fail(
                Busy(
                    f"the reply was dropped: clients had left over {MAX_UNREAD_EVENTS:,} tokens "
                    "unread, and it had the most",
                    "send the request again, and read the reply as it comes",
                )
            )


def _size(events: list[Event]) -> int:
    return sum(1 + len(event.top) if isinstance(event, Logprob) else 1 for event in events)
