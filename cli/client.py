"""Requests to the shared server, over its socket.

This speaks HTTP/1.0 itself: a reply then simply ends when the connection does, and importing
`http.client` would add a quarter to the time that a piped call takes.
"""

import socket
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

from msgspec import DecodeError, Struct, json

from fireside.runtime.core.errors import EngineError, Failure, InvalidRequest, NotFound
from fireside.runtime.core.requests import (
    ChatRequest,
    Embeddings,
    EmbedRequest,
    RerankRequest,
    Scores,
    Target,
)
from fireside.runtime.core.status import Endpoint, ModelStatus
from fireside.runtime.ipc import background
from fireside.templates.events import Done, Event, Notice, Progress


class Count(Struct, frozen=True):
    """A prompt's length, and the room that there is for it."""

    tokens: int
    ctx: int


def chat(request: ChatRequest) -> Generator[Event | ModelStatus, None, None]:
    """The events of a reply, ending with `Done`. Closing the generator stops the work."""
    return _stream("chat", request, Event | ModelStatus, last=Done)


def end_thought(reply_id: str) -> None:
    """Have the model answer now, in the reply whose request had this `reply_id`."""
    if (connection := background.connect(start=False)) is not None:
        with _ask(connection, "end-thought", {"reply_id": reply_id}) as body:
            body.read()


def load(target: Target) -> Generator[Progress | Notice | ModelStatus, None, None]:
    """The progress of loading a model, ending with its status."""
    return _stream("load", target, Progress | Notice | ModelStatus, last=ModelStatus)


def embed(request: EmbedRequest) -> Generator[Progress | Notice | Embeddings, None, None]:
    """The progress of loading the model, ending with the vectors."""
    return _stream("embed", request, Progress | Notice | Embeddings, last=Embeddings)


def rerank(request: RerankRequest) -> Generator[Progress | Notice | Scores, None, None]:
    """The progress of loading the model, ending with the scores."""
    return _stream("rerank", request, Progress | Notice | Scores, last=Scores)


@contextmanager
def endpoint(target: Target) -> Iterator[Endpoint]:
    """A loopback port on which `target` is the default model, open while the block lasts."""
    with closing(_stream("endpoint", target, Endpoint, last=Endpoint)) as events:
        yield next(events)


def count(request: ChatRequest) -> Count:
    with _ask(_connect(), "count", request) as body:
        return json.decode(body.read(), type=Count)


def ps() -> list[ModelStatus]:
    """The loaded models. It starts no server."""
    if (connection := background.connect(start=False)) is None:
        return []
    with _ask(connection, "ps") as body:
        return json.decode(body.read(), type=list[ModelStatus])


def stop(model: str | None = None) -> list[str]:
    """Unload a model, or all of them and end a background server. Returns the names unloaded."""
    if (connection := background.connect(start=False)) is None:
        if model is not None:
            raise NotFound(f"{model} is not loaded", "`fireside ps` lists the models that are")
        return []
    with _ask(connection, "stop", {"model": model}) as body:
        return json.decode(body.read(), type=list[str])


def forget(chat_ids: list[str] | None) -> None:
    """Drop these chats' cached prompts, or everyone's, from disk and from memory."""
    from fireside.runtime.engine.cache import disk

    disk.clear(chat_ids)
    if (connection := background.connect(start=False)) is not None:
        with _ask(connection, "forget", {"chat_ids": chat_ids}) as body:
            body.read()


def _connect() -> socket.socket | None:
    """Only a command that has to start the server looks for the engine, so warm ones never pay."""
    if connection := background.connect(start=False):
        return connection
    from fireside.cli.engine import ensure_engine

    ensure_engine()
    return background.connect()


def _stream(route: str, request: Struct, kinds: Any, last: type) -> Generator[Any, None, None]:
    decode = json.Decoder(kinds | Failure).decode
    with _ask(_connect(), route, request) as body:
        for line in _lines(body):
            event = decode(line)
            if isinstance(event, Failure):
                raise event.error()
            yield event
            if isinstance(event, last):
                return
    raise _server_gone()


def _lines(body: BinaryIO) -> Iterator[bytes]:
    return (line for line in body if not line.isspace())


@contextmanager
def _ask(
    connection: socket.socket | None, route: str, payload: object = None
) -> Iterator[BinaryIO]:
    """Send a request (a GET if there is no payload), and give the body of a good answer."""
    assert connection is not None
    with connection, connection.makefile("rb") as answer:
        connection.settimeout(None)
        request = _encode(route, payload)
        try:
            # A server that refuses a large body stops reading it, and its answer says why.
            with suppress(BrokenPipeError):
                connection.sendall(request)
            status = answer.readline().split()[1:2]
            while answer.readline().strip():
                pass
            if status != [b"200"]:
                error = json.decode(answer.read(), type=Failure).error()
                # A body that is too large is the request's fault, like any other limit it passes.
                raise InvalidRequest(error.message, error.hint) if status == [b"413"] else error
            yield answer
        except (ConnectionError, DecodeError):
            raise _server_gone() from None


def _encode(route: str, payload: object) -> bytes:
    body = b"" if payload is None else json.encode(payload)
    head = (
        f"{'POST' if body else 'GET'} /fireside/{route} HTTP/1.0\r\n"
        "Host: localhost\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _server_gone() -> EngineError:
    return EngineError(
        "the server stopped before it had answered",
        "run the command again, which starts a new one; if it recurs, see `fireside logs`",
    )
