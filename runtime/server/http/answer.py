"""Run chat requests and answer with their events, whole or streamed, for every protocol."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from aiohttp import web
from msgspec import structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.models.generate import Generation, Prepared, generate, prepare
from fireside.runtime.server.http.documents import read_documents
from fireside.runtime.server.http.guards import CALLER
from fireside.runtime.server.http.lanes import aside_if
from fireside.runtime.server.http.metrics import RECORD
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import EVENTS, Stream, json_response
from fireside.templates.events import Done, Event, Progress

# A whole reply of more events than this is encoded off the event loop.
LARGE_REPLY = 1000


class Encoder(ABC):
    """How a protocol spells a reply. `choice` counts the chats that one request asked for."""

    framing = EVENTS

    def start(self, prompt_tokens: int) -> bytes:
        return b""

    @abstractmethod
    def event(self, choice: int, event: Event) -> bytes: ...

    def end(self) -> bytes:
        return b""

    @abstractmethod
    def failure(self, error: FiresideError) -> bytes:
        """What ends a stream that fails midway."""

    @abstractmethod
    def whole(self, choices: list[list[Event]]) -> object:
        """The body of a reply that is not streamed."""


async def answer(
    request: web.Request,
    chats: list[ChatRequest],
    encoder: Encoder,
    streamed: bool,
    keep_alive: float | None = None,
) -> web.StreamResponse:
    service = request.app[SERVICE]
    async with AsyncExitStack() as stack:
        # Every refusal is raised here, while it can still be an HTTP status.
        resolved = await service.directory.for_client(chats[0].target.name, keep_alive)
        # The choices of a request share one conversation, and what reading it has left out.
        await read_documents(chats[0], request[CALLER])
        chats = [structs.replace(chat, warnings=chats[0].warnings) for chat in chats]
        generations = await stack.enter_async_context(
            generate(service.registry, resolved, chats, request[CALLER])
        )
        choices: list[list[Event]] = [[] for _ in chats]
        stream = None
        if streamed:
            stream = Stream(request, encoder.framing, encoder.failure)
            await stack.enter_async_context(stream)
            await stream.send(encoder.start(generations[0].prompt_tokens))

        async def relay(choice: int) -> None:
            async for events in recorded(request, generations[choice]):
                if stream:
                    await stream.send(b"".join([encoder.event(choice, e) for e in events]))
                else:
                    choices[choice] += events

        try:
            async with asyncio.TaskGroup() as tasks:
                for choice in range(len(chats)):
                    tasks.create_task(relay(choice))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if stream is None:
            large = sum(map(len, choices)) > LARGE_REPLY
            return await aside_if(large, lambda: json_response(encoder.whole(choices)))
        await stream.send(encoder.end())
        return stream.response


async def render_prompt(request: web.Request, chat: ChatRequest) -> Prepared:
    """Render and tokenize a chat as `answer` would, without generating."""
    service = request.app[SERVICE]
    await read_documents(chat, request[CALLER])
    resolved = await service.directory.for_client(chat.target.name)
    return await prepare(service.registry, resolved, chat)


async def recorded(request: web.Request, generation: Generation) -> AsyncIterator[list[Event]]:
    """The generation's events, batched as they are ready, and noted for the log and the metrics."""
    record = request[RECORD]
    record.model = generation.status.name
    async for events in generation.batches():
        if record.first_token is None and not isinstance(events[-1], Progress):
            record.first_token = time.monotonic()
        if isinstance(events[-1], Done):
            record.replies.append(events[-1])
        yield events
