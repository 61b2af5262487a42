"""Reports capacity: llama-server's /props, and the SGLang routes that routers poll."""

from aiohttp import web

from fireside.runtime import VERSION
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.service import SERVICE, Service
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols.listing import (
    ModelDescription,
    describe_model,
    describe_models,
)

routes = web.RouteTableDef()


@routes.get("/props")
async def props(request: web.Request) -> web.Response:
    service = request[SERVICE]
    body: Json = {"build_info": f"fireside {VERSION}"}
    if name := request.query.get("model") or service.resolver.default_name:
        described = await describe_model(service, name)
        ctx = described.ctx
        body |= {
            "model_alias": name,
            "modalities": {"vision": _has_vision(described), "audio": False},
        }
        if model := service.registry.find(described.resolved):
            body["total_slots"] = model.plan.parallel
    else:
        # The client may go on to name any model that chats.
        listed = (await describe_models(service)).values()
        sizes = [each.ctx for each in listed if each and each.facts and not each.facts.embeds]
        ctx = min(filter(None, sizes), default=0)
    return json_response(body | {"default_generation_settings": {"n_ctx": ctx}})


@routes.get("/server_info")
async def server_info(request: web.Request) -> web.Response:
    service = request[SERVICE]
    body: Json = {"version": VERSION}
    if described := await _default_model(service):
        body["served_model_name"] = service.resolver.default_name
        body["context_length"] = described.ctx
        if model := service.registry.find(described.resolved):
            body["max_total_tokens"] = model.plan.kv_cells
            body["max_running_requests"] = model.plan.parallel
    return json_response(body)


@routes.get("/model_info")
async def model_info(request: web.Request) -> web.Response:
    described = await _default_model(request[SERVICE])
    if not described or not described.facts:
        return json_response({})
    body = {
        "is_generation": not described.facts.embeds,
        "has_image_understanding": _has_vision(described),
    }
    return json_response(body)


@routes.get("/v1/loads")
async def loads(request: web.Request) -> web.Response:
    """Report all loaded models as one rank, since they share the machine."""
    models = request[SERVICE].registry.status()
    running = sum(model.activity.running for model in models)
    queued = sum(model.activity.queued for model in models)
    # Cached prompts are evicted for requests. Counting them would make a warm server look full.
    num_used_tokens = sum(model.activity.kv_held for model in models)
    max_tokens = sum(model.activity.kv_size for model in models)
    rank = {
        "dp_rank": 0,
        "num_running_reqs": running,
        "num_waiting_reqs": queued,
        "num_total_reqs": running + queued,
        "max_running_requests": sum(model.parallel for model in models),
        "num_used_tokens": num_used_tokens,
        "max_total_num_tokens": max_tokens,
        "token_usage": num_used_tokens / max_tokens if max_tokens else 0.0,
    }
    return json_response({"dp_rank_count": 1, "loads": [rank]})


async def _default_model(service: Service) -> ModelDescription | None:
    return await describe_model(service, "") if service.resolver.default_name else None


def _has_vision(described: ModelDescription) -> bool:
    return described.resolved.spec.projector is not None
