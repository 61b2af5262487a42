"""Running many requests side by side, with their results in order."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from queue import Queue
from threading import Semaphore, Thread
from typing import TypeVar

from fireside.cli import client
from fireside.cli.terminal import answer
from fireside.runtime.core.errors import Busy
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.core.status import ModelStatus
from fireside.templates.reply import Reply

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def try_out(request: ChatRequest) -> ModelStatus:
    """Load the model, and let a bad schema or template fail once instead of in every request."""
    with closing(client.chat(request)) as events:
        return next(event for event in answer.narrated(events) if isinstance(event, ModelStatus))


def patiently(request: ChatRequest) -> Reply:
    """The reply, however long other clients keep the queue full."""
    while True:
        try:
            return answer.whole(client.chat(request))
        except Busy:
            time.sleep(1)


def in_order(
    work: Callable[[Item], Outcome], items: Iterable[Item], width: int
) -> Iterator[Outcome]:
    """`map(work, items)`, `width` items at a time, reading only a bounded way ahead.

    The threads are daemons, unlike an executor's, so that Ctrl-C need not wait for replies.
    """
    running = Semaphore(width)
    # Results leave in order, so many short replies must be able to wait behind a long one.
    pending: Queue[Future[Outcome] | None] = Queue(32 * width)

    def run(item: Item, future: Future[Outcome]) -> None:
        try:
            future.set_result(work(item))
        except Exception as error:
            future.set_exception(error)
        running.release()

    def feed() -> None:
        try:
            for item in items:
                pending.put(future := Future[Outcome]())
                running.acquire()
                Thread(target=run, args=(item, future), daemon=True).start()
        except Exception as error:
            pending.put(future := Future[Outcome]())
            future.set_exception(error)
        pending.put(None)

    Thread(target=feed, daemon=True).start()
    while future := pending.get():
        yield future.result()
