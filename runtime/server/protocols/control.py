"""The routes that fireside's own commands use. They are served on the socket only."""

from collections.abc import Callable

from aiohttp import web
from msgspec import Struct, structs

from fireside.runtime import chat
from fireside.runtime.errors import Failure
from fireside.runtime.request import ChatRequest, EmbedRequest, Target
from fireside.runtime.server.answer import recorded
from fireside.runtime.server.body import read
from fireside.runtime.server.service import SERVICE
from fireside.runtime.server.stream import Framing, Stream, json_response, line
from fireside.templates.events import Notice, Progress

routes = web.RouteTableDef()

FRAMING = Framing("application/x-ndjson", b"\n")


class Stop(Struct):
    model: str | None = None


class Forget(Struct):
    chat_id: str | None = None


@routes.post("/fireside/chat")
async def generate(request: web.Request) -> web.StreamResponse:
    pool, body = request.app[SERVICE].pool, await _read_chat(request)
    async with _stream(request) as stream, chat.generate(pool, body, _notify(stream)) as generation:
        await stream.send(line(generation.model.status()))
        async for events in recorded(request, generation):
            await stream.send(b"".join(map(line, events)))
    return stream.response


@routes.post("/fireside/load")
async def load(request: web.Request) -> web.StreamResponse:
    service = request.app[SERVICE]
    target = service.with_options(await read(request, Target))
    async with _stream(request) as stream, service.pool.use(target, _notify(stream)) as model:
        await stream.send(line(model.status()))
    return stream.response


@routes.post("/fireside/embed")
async def embed(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read(request, EmbedRequest)
    body.target = service.with_options(body.target)
    async with _stream(request) as stream:
        await stream.send(line(await chat.embed(service.pool, body, _notify(stream))))
    return stream.response


@routes.post("/fireside/count")
async def count(request: web.Request) -> web.Response:
    prepared = await chat.prepare(request.app[SERVICE].pool, await _read_chat(request))
    return json_response({"tokens": len(prepared.tokens), "ctx": prepared.ctx})


@routes.get("/fireside/ps")
async def ps(request: web.Request) -> web.Response:
    return json_response(request.app[SERVICE].pool.status())


@routes.post("/fireside/stop")
async def stop(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, Stop)
    if body.model is None and service.in_background:
        service.close()
    return json_response(await service.pool.unload(body.model))


@routes.post("/fireside/forget")
async def forget(request: web.Request) -> web.Response:
    request.app[SERVICE].pool.forget((await read(request, Forget)).chat_id)
    return json_response({})


@routes.post("/fireside/leave")
async def leave(request: web.Request) -> web.Response:
    """Give the socket up: `always` to another version, `if-idle` to `fireside serve`."""
    service = request.app[SERVICE]
    idle = service.in_background and len(service.running) == 1
    if idle or request.query.get("when") == "always":
        service.release_socket()
        if service.in_background:
            service.close()
    if idle:
        # The next server must find the memory free when it fits its model.
        await service.pool.unload()
    return json_response({})


async def _read_chat(request: web.Request) -> ChatRequest:
    service, body = request.app[SERVICE], await read(request, ChatRequest)
    return service.with_template(structs.replace(body, target=service.with_options(body.target)))


def _stream(request: web.Request) -> Stream:
    return Stream(request, FRAMING, lambda error: line(Failure.of(error)))


def _notify(stream: Stream) -> Callable[[Progress | Notice], None]:
    return lambda event: stream.post(line(event))
