"""Runs chat requests and sends their events as one JSON body or as a stream, on any protocol."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from aiohttp import web
from msgspec import structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.documents.attachments import read_documents
from fireside.runtime.generation.generate import (
    Generation,
    TokenizedPrompt,
    generate,
    tokenize_prompt,
)
from fireside.runtime.server.http.body import offload_if
from fireside.runtime.server.http.guards import CALLER
from fireside.runtime.server.http.metrics import REQUEST_STATS
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import SSE, Stream, json_response
from fireside.templates.events import Done, Event, Progress

# A non-streamed reply with more events than this is encoded off the event loop.
LARGE_REPLY_EVENTS = 1000


class Encoder(ABC):
    """Encodes a reply in one protocol. `choice` indexes the request's `n` completions."""

    framing = SSE

    def start(self, prompt_tokens: int) -> bytes:
        """The bytes that open a stream."""
        return b""

    @abstractmethod
    def event(self, choice: int, event: Event) -> bytes:
        """The bytes that stream one event, which may be none."""

    def end(self) -> bytes:
        """The bytes that close a stream."""
        return b""

    @abstractmethod
    def failure(self, error: FiresideError) -> bytes:
        """The bytes that end a stream which fails midway."""

    @abstractmethod
    def encode_whole(self, choices: list[list[Event]]) -> object:
        """The body of a reply that is not streamed."""


async def answer(
    request: web.Request,
    chats: list[ChatRequest],
    encoder: Encoder,
    streamed: bool,
    keep_alive_s: float | None = None,
) -> web.StreamResponse:
    """Generate a completion for each of `chats`, and send them through `encoder`."""
    service = request[SERVICE]
    async with AsyncExitStack() as stack:
        # Everything that can reject the request comes before the stream opens, while the error can
        # still be an HTTP status.
        resolved = await service.resolver.for_client(chats[0].target.name, keep_alive_s)
        # The choices share one conversation, so they share the warnings about its documents too.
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
            async for events in record_batches(request, generations[choice]):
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
            large = sum(map(len, choices)) > LARGE_REPLY_EVENTS
            return await offload_if(large, lambda: json_response(encoder.encode_whole(choices)))
        await stream.send(encoder.end())
        return stream.response


async def render_prompt(request: web.Request, chat: ChatRequest) -> TokenizedPrompt:
    """Render and tokenize a chat as `answer` would, without generating."""
    service = request[SERVICE]
    await read_documents(chat, request[CALLER])
    resolved = await service.resolver.for_client(chat.target.name)
    return await tokenize_prompt(service.registry, resolved, chat)


async def record_batches(
    request: web.Request, generation: Generation
) -> AsyncIterator[list[Event]]:
    """Yield a generation's batches of events, recording its figures for the log and metrics."""
    stats = request[REQUEST_STATS]
    stats.model = generation.status.name
    async for events in generation.batches():
        if stats.first_token_at is None and not isinstance(events[-1], Progress):
            stats.first_token_at = time.perf_counter()
        if isinstance(events[-1], Done):
            stats.replies.append(events[-1])
        yield events
