"""OpenAI's list of models."""

from aiohttp import web

from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.listing import Listed, offer, offers
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import json_response

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    entries = [_entry(name, each) for name, each in (await offers(request.app[SERVICE])).items()]
    return json_response({"object": "list", "data": entries, "has_more": False})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return json_response(_entry(name, await offer(request.app[SERVICE], name)))


def _entry(name: str, offered: Listed | None) -> Json:
    stamp = offered.resolved.stamp if offered else None
    created = stamp.modified_ns // 10**9 if stamp else 0
    entry: Json = {"id": name, "object": "model", "created": created, "owned_by": "fireside"}
    if not offered or not offered.facts or not offered.ctx:
        return entry
    # OpenAI has no field for the context, so clients read vLLM's, OpenRouter's or llama-server's.
    meta = {"n_ctx": offered.ctx, "n_ctx_train": offered.facts.context}
    return entry | {"max_model_len": offered.ctx, "context_length": offered.ctx, "meta": meta}
