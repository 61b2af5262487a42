"""Ollama's embeddings: /api/embed, and the older /api/embeddings."""

import time

from aiohttp import web
from msgspec import Struct

from fireside.runtime.server.http.metrics import REQUEST_STATS
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols import embedding
from fireside.runtime.server.protocols.common import Inputs, Name, reply_model_name, warnings_field
from fireside.runtime.server.protocols.ollama.encoder import nanoseconds
from fireside.runtime.server.protocols.ollama.keep_alive import (
    KeepAlive,
    load_or_unload,
    parse_keep_alive,
)

routes = web.RouteTableDef()


class OllamaEmbedBody(embedding.EmbedOptions, kw_only=True):
    input: Inputs = ""
    truncate: bool = True
    keep_alive: KeepAlive = None


class OnePromptBody(Struct):
    model: Name = ""
    prompt: str = ""
    keep_alive: KeepAlive = None


@routes.post("/api/embed")
async def embed(request: web.Request) -> web.StreamResponse:
    body, warnings = await embedding.read_with_warnings(request, OllamaEmbedBody)
    name = reply_model_name(request, body.model)
    if not body.input:
        await load_or_unload(request, body.model, parse_keep_alive(body.keep_alive))
        return json_response({"model": name, "embeddings": []} | warnings_field(warnings))
    result = await embedding.embed(request, body, parse_keep_alive(body.keep_alive))
    fields = {
        "model": name,
        "total_duration": nanoseconds(time.monotonic() - request[REQUEST_STATS].started),
        "prompt_eval_count": result.tokens,
        **embedding.truncation_warnings(warnings, result),
    }
    return await embedding.send_vectors(request, fields, "embeddings", result, result.vector)


@routes.post("/api/embeddings")
async def embed_one(request: web.Request) -> web.Response:
    body, warnings = await embedding.read_with_warnings(request, OnePromptBody)
    if not body.prompt:
        await load_or_unload(request, body.model, parse_keep_alive(body.keep_alive))
        return json_response({"embedding": []} | warnings_field(warnings))
    options = embedding.EmbedOptions(model=body.model, input=body.prompt, truncate=True)
    result = await embedding.embed(request, options, parse_keep_alive(body.keep_alive))
    return json_response(
        {"embedding": result.vector(0)} | embedding.truncation_warnings(warnings, result)
    )
