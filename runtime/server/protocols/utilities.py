"""Health, metrics, tokenization, and the route that shows a rendered prompt."""

from aiohttp import web
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fireside.runtime.core.requests import Token
from fireside.runtime.server.http.answer import render_prompt
from fireside.runtime.server.http.body import decode_body, read_body
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols.common import Name, warnings_field
from fireside.runtime.server.protocols.openai.chat import decode_chat
from fireside.templates.prompt import Rendered, Verbatim

routes = web.RouteTableDef()


class TokenizeBody(Struct):
    content: str
    model: Name = ""
    add_special: bool = False
    parse_special: bool = True


class DetokenizeBody(Struct):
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
    text = generate_latest(request[SERVICE].metrics.collectors)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    service, body = request[SERVICE], await read_body(request, TokenizeBody, {"with_pieces": False})
    part = Rendered(body.content) if body.parse_special else Verbatim(body.content)
    async with service.registry.acquire(await service.resolver.for_client(body.model)) as model:
        return json_response({"tokens": await model.tokenize([part], body.add_special)})


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    service, body = request[SERVICE], await read_body(request, DetokenizeBody)
    async with service.registry.acquire(await service.resolver.for_client(body.model)) as model:
        return json_response({"content": await model.detokenize(body.tokens)})


@routes.post("/apply-template")
async def apply_template(request: web.Request) -> web.Response:
    _, chats = await decode_body(request, decode_chat)
    prompt = await render_prompt(request, chats[0])
    fields = {"prompt": prompt.text, "tokens": prompt.tokens}
    return json_response(fields | warnings_field(prompt.warnings))
