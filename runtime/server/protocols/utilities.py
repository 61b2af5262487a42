"""Health, metrics, and the routes that show what a model is really sent."""

from aiohttp import web
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fireside.runtime.chat import prepare
from fireside.runtime.request import ChatRequest
from fireside.runtime.server.body import read
from fireside.runtime.server.protocols.common import Name, Token
from fireside.runtime.server.protocols.openai_chat import UNSUPPORTED, ChatBody
from fireside.runtime.server.service import SERVICE
from fireside.runtime.server.stream import json_response
from fireside.templates.prompt import Rendered, Verbatim

routes = web.RouteTableDef()


class Tokenize(Struct):
    content: str
    model: Name = ""
    add_special: bool = False
    parse_special: bool = True


class Detokenize(Struct):
    tokens: list[Token]
    model: Name = ""


@routes.get("/")
async def root(request: web.Request) -> web.Response:
    """Ollama's clients ask here whether the server is up."""
    return web.Response(text="fireside is running\n")


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return json_response({"status": "ok"})


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    text = generate_latest(request.app[SERVICE].metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, Tokenize, {"with_pieces": False})
    part = Rendered(body.content) if body.parse_special else Verbatim(body.content)
    async with service.pool.use(service.target(body.model)) as model:
        return json_response({"tokens": await model.tokenize([part], body.add_special)})


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, Detokenize)
    async with service.pool.use(service.target(body.model)) as model:
        return json_response({"content": await model.detokenize(body.tokens)})


@routes.post("/apply-template")
async def apply_template(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, ChatBody, UNSUPPORTED)
    chat = ChatRequest(service.target(body.model), body.conversation())
    prepared = await prepare(service.pool, service.with_template(chat))
    return json_response({"prompt": prepared.text, "tokens": prepared.tokens})
