"""OpenAI's list of models."""

from aiohttp import web

from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols.listing import (
    ModelDescription,
    describe_model,
    describe_models,
)

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    entries = [
        _entry(name, each) for name, each in (await describe_models(request[SERVICE])).items()
    ]
    return json_response({"object": "list", "data": entries, "has_more": False})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return json_response(_entry(name, await describe_model(request[SERVICE], name)))


def _entry(name: str, listed: ModelDescription | None) -> Json:
    stamp = listed.resolved.stamp if listed else None
    created = stamp.modified_ns // 10**9 if stamp else 0
    entry: Json = {"id": name, "object": "model", "created": created, "owned_by": "fireside"}
    if not listed or not listed.facts or not listed.ctx:
        return entry
    # OpenAI has no field for the context, so clients read vLLM's, OpenRouter's or llama-server's.
    meta = {"n_ctx": listed.ctx, "n_ctx_train": listed.facts.context}
    return entry | {"max_model_len": listed.ctx, "context_length": listed.ctx, "meta": meta}
