"""OpenAI's errors, model list and embeddings."""

import base64
import struct
from contextlib import suppress
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from fireside.runtime import chat
from fireside.runtime.errors import ContextOverflow, FiresideError, InvalidRequest, NotFound
from fireside.runtime.pool import choose
from fireside.runtime.request import Embeddings, EmbedRequest
from fireside.runtime.server.body import Json, read
from fireside.runtime.server.errors import status_of
from fireside.runtime.server.metrics import RECORD
from fireside.runtime.server.protocols.common import Name, Token
from fireside.runtime.server.service import SERVICE, Service
from fireside.runtime.server.stream import json_response

routes = web.RouteTableDef()

MAX_INPUTS = 2048

# One text, one list of tokens, or a list of either.
Inputs = str | list[str | Token | list[Token]]


class EmbedOptions(Struct, kw_only=True):
    model: Name = ""
    input: Inputs
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool = False


class EmbedBody(EmbedOptions, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"


def error_body(error: FiresideError) -> Json:
    status = status_of(error)
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    if isinstance(error, ContextOverflow):
        code = "context_length_exceeded"
    elif isinstance(error, NotFound):
        code = "model_not_found"
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def each_input(inputs: Inputs, field: str) -> list[str | list[int]]:
    if isinstance(inputs, str):
        return [inputs]
    tokens = [item for item in inputs if isinstance(item, int)]
    several = [item for item in inputs if not isinstance(item, int)]
    if bool(tokens) == bool(several):
        raise InvalidRequest(f"`{field}` must be a text, a list of tokens, or a list of those")
    return several or [tokens]


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    entries = [_entry(service, name) for name in service.names()]
    return json_response({"object": "list", "data": entries, "has_more": False})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    service, name = request.app[SERVICE], request.match_info["name"]
    service.target(name)
    return json_response(_entry(service, name))


def _entry(service: Service, name: str) -> Json:
    created = 0
    # A preset's model may not have been pulled yet.
    with suppress(FiresideError, OSError):
        created = int(choose(service.target(name).name).stored.path.stat().st_mtime)
    return {"id": name, "object": "model", "created": created, "owned_by": "fireside"}


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    body = await read(request, EmbedBody)
    result = await embed(request, body)
    packed = body.encoding_format == "base64"
    return json_response(
        {
            "object": "list",
            "model": body.model or request.app[SERVICE].default_name,
            "data": [
                {"object": "embedding", "index": index, "embedding": _pack(v) if packed else v}
                for index, v in enumerate(result.vectors)
            ],
            "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
        }
    )


async def embed(request: web.Request, body: EmbedOptions) -> Embeddings:
    service, inputs = request.app[SERVICE], each_input(body.input, "input")
    if len(inputs) > MAX_INPUTS:
        raise InvalidRequest(
            f"the request has {len(inputs):,} inputs", f"send at most {MAX_INPUTS:,} at once"
        )
    work = EmbedRequest(service.target(body.model), inputs, body.truncate)
    result = await chat.embed(service.pool, work)
    request[RECORD].model = choose(work.target.name).stored.name
    if body.dimensions:
        result.vectors = [_shorten(vector, body.dimensions) for vector in result.vectors]
    return result


def _shorten(vector: list[float], dimensions: int) -> list[float]:
    if dimensions > len(vector):
        raise InvalidRequest(f"`dimensions` is {dimensions}, but the model has {len(vector)}")
    length = sum(value * value for value in vector[:dimensions]) ** 0.5 or 1.0
    return [value / length for value in vector[:dimensions]]


def _pack(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
