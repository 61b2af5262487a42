"""Run many independent turns side by side, with their results in order."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from queue import Queue
from threading import Semaphore, Thread
from typing import TypeVar

from fireside.cli import client
from fireside.cli.history.chats import Chat
from fireside.cli.terminal.plain import report_progress, wait_for_model
from fireside.cli.turn import loading
from fireside.cli.turn.result import TurnResult
from fireside.cli.turn.runner import Turn
from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core import waiting
from fireside.runtime.core.status import ModelStatus
from fireside.templates.conversation import Message

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def ask(settings: ChatSettings, messages: list[Message]) -> TurnResult:
    """Answer the last message, however long other clients keep the queue full."""
    chat = _unsaved_chat(settings, messages)
    question = chat.messages.pop()
    return Turn(chat, settings, retry_when_busy=True).run(question)


def count_tokens(settings: ChatSettings, messages: list[Message]) -> int:
    return client.count(settings.request(_unsaved_chat(settings, messages))).tokens


def preflight(settings: ChatSettings, messages: list[Message]) -> ModelStatus:
    """Load the model and have it accept a request, so that a bad schema or template fails once."""
    list(report_progress(loading.apply_flags(settings.model, settings.flags.load)))
    with closing(client.chat(settings.request(_unsaved_chat(settings, messages)))) as events:
        return wait_for_model(events)


def _unsaved_chat(settings: ChatSettings, messages: list[Message]) -> Chat:
    # A row's own system prompt beats --system.
    system = None if messages[0].role == "system" else settings.flags.system
    return Chat(settings.model, system, list(messages), id="", save_history=False)


def map_in_order(
    work: Callable[[Item], Outcome], items: Iterable[Item], concurrency: int
) -> Iterator[Outcome]:
    """Run `map(work, items)` on `concurrency` threads, reading only a bounded way ahead.

    The threads are daemons, unlike an executor's, so that Ctrl-C need not wait for replies.
    """
    slots = Semaphore(concurrency)
    # Results leave in order, so many short replies must be able to wait behind a long one.
    pending: Queue[Future[Outcome] | None] = Queue(32 * concurrency)

    def run(item: Item, future: Future[Outcome]) -> None:
        try:
            future.set_result(work(item))
        except Exception as error:
            future.set_exception(error)
        slots.release()

    def feed() -> None:
        try:
            for item in items:
                pending.put(future := Future[Outcome]())
                slots.acquire()
                Thread(target=run, args=(item, future), daemon=True).start()
        except Exception as error:
            pending.put(future := Future[Outcome]())
            future.set_exception(error)
        pending.put(None)

    Thread(target=feed, daemon=True).start()
    while future := waiting.get(pending):
        yield waiting.result(future)
