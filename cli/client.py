"""Requests to the home's server, which is started if none runs."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

from msgspec import DecodeError, Struct, json

from fireside.runtime.core.errors import EngineError, Failure, NotFound
from fireside.runtime.core.requests import (
    ChatRequest,
    Embeddings,
    EmbedRequest,
    LoadRequest,
    RerankRequest,
    Scores,
)
from fireside.runtime.core.status import Endpoint, ModelStatus
from fireside.runtime.ipc import discovery
from fireside.templates.events import Done, Event, Notice, Progress


class Count(Struct, frozen=True):
    """A prompt's length and the context's, in tokens."""

    tokens: int
    ctx: int


def chat(request: ChatRequest) -> Generator[Event | ModelStatus, None, None]:
    """The events of a reply, ending with `Done`. Closing the generator stops the work."""
    return _stream("chat", request, Event | ModelStatus, last=Done)


def end_thought(reply_id: str) -> None:
    """Have the model answer now, in the reply whose request had this `reply_id`."""
    if connection := discovery.connect():
        with _request(connection, "end-thought", {"reply_id": reply_id}) as body:
            body.read()


def load(request: LoadRequest) -> Generator[Progress | Notice | ModelStatus, None, None]:
    """The progress of loading a model, ending with its status."""
    return _stream("load", request, Progress | Notice | ModelStatus, last=ModelStatus)


def embed(request: EmbedRequest) -> Generator[Progress | Notice | Embeddings, None, None]:
    """The progress of loading the model, ending with the vectors."""
    return _stream("embed", request, Progress | Notice | Embeddings, last=Embeddings)


def rerank(request: RerankRequest) -> Generator[Progress | Notice | Scores, None, None]:
    """The progress of loading the model, ending with the scores."""
    return _stream("rerank", request, Progress | Notice | Scores, last=Scores)


@contextmanager
def endpoint(launch: LoadRequest) -> Iterator[Endpoint]:
    """An address and a key for an agent and its model, valid while the block lasts."""
    with closing(_stream("agent", launch, Endpoint, last=Endpoint)) as events:
        yield next(events)


def count(request: ChatRequest) -> Count:
    with _request(_connect(), "count", request) as body:
        return json.decode(body.read(), type=Count)


def count_if_loaded(request: ChatRequest) -> Count:
    """Like `count`, but raises `NotFound` where that would start a server or load the model."""
    if not (connection := discovery.connect()):
        raise NotFound("no server is running")
    with _request(connection, "count-if-loaded", request) as body:
        return json.decode(body.read(), type=Count)


def prefill(request: ChatRequest, wait: Callable[[], object]) -> None:
    """Have a loaded model cache the prompt before its question, until `wait` returns."""
    if connection := discovery.connect():
        with connection.socket:
            connection.send("prefill", json.encode(request))
            wait()


def ps() -> list[ModelStatus]:
    """The loaded models. It starts no server."""
    if not (connection := discovery.connect()):
        return []
    with _request(connection, "ps") as body:
        return json.decode(body.read(), type=list[ModelStatus])


def stop(model: str | None = None) -> list[str]:
    """Unload a model, or all of them and end a background server. Returns the names unloaded."""
    if not (connection := discovery.connect()):
        if model is not None:
            raise NotFound(f"{model} is not loaded", "`fireside ps` lists the models that are")
        return []
    with _request(connection, "stop", {"model": model}) as body:
        return json.decode(body.read(), type=list[str])


def forget(chat_ids: list[str] | None) -> None:
    """Drop these chats' cached prompts, or everyone's, from disk and from memory."""
    from fireside.runtime.engine.cache import disk

    disk.clear(chat_ids)
    if connection := discovery.connect():
        with _request(connection, "forget", {"chat_ids": chat_ids}) as body:
            body.read()


def _connect() -> discovery.Connection:
    if connection := discovery.connect():
        return connection
    # Imported late, so that a command that finds a server does not pay for these.
    from fireside.cli.bindings import ensure_bindings
    from fireside.runtime.ipc import background

    ensure_bindings()
    return background.start()


def _stream(
    route: str, request: Struct, event_types: Any, last: type
) -> Generator[Any, None, None]:
    decode = json.Decoder(event_types | Failure).decode
    with _request(_connect(), route, request) as body:
        for line in filter(bytes.strip, body):
            event = decode(line)
            if isinstance(event, Failure):
                raise event.error()
            yield event
            if isinstance(event, last):
                return
    raise _server_gone()


@contextmanager
def _request(
    connection: discovery.Connection, route: str, payload: object = None
) -> Iterator[BinaryIO]:
    """Send a request, and yield the response's body or raise its error."""
    with connection.socket, connection.socket.makefile("rb") as response:
        try:
            # A server that refuses a large body stops reading it, and its response says why.
            with suppress(ConnectionError):
                connection.send(route, b"" if payload is None else json.encode(payload))
            status = response.readline().split()[1:2]
            while response.readline().strip():
                pass
            if status != [b"200"]:
                raise json.decode(response.read(), type=Failure).error()
            yield response
        except (ConnectionError, DecodeError):
            raise _server_gone() from None


def _server_gone() -> EngineError:
    return EngineError(
        "the server stopped before it had answered",
        "run the command again, which starts a new one; if it recurs, see `fireside logs`",
    )
