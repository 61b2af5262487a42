"""Describes the models and their load: OpenAI's list, llama-server's /props and SGLang's routes."""

from typing import NamedTuple

from aiohttp import web

from fireside.runtime import VERSION
from fireside.runtime.core.settings import EMBEDDING_CTX
from fireside.runtime.ipc.plan import DEFAULT_CTX
from fireside.runtime.models.header_cache import HeaderSummary
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.service import SERVICE, Service
from fireside.runtime.server.http.stream import json_response

routes = web.RouteTableDef()


class ModelDescription(NamedTuple):
    resolved: ResolvedTarget
    # None for a damaged file.
    header: HeaderSummary | None
    # The context that a request would get, or 0 if that is not known.
    ctx: int


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    described = await describe_models(request[SERVICE])
    entries = [_openai_entry(name, each) for name, each in described.items()]
    return json_response({"object": "list", "data": entries, "has_more": False})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return json_response(_openai_entry(name, await _describe_model(request[SERVICE], name)))


@routes.get("/props")
async def props(request: web.Request) -> web.Response:
    service = request[SERVICE]
    body: Json = {"build_info": f"fireside {VERSION}"}
    if name := request.query.get("model") or service.resolver.default_name:
        described = await _describe_model(service, name)
        ctx = described.ctx
        body |= {
            "model_alias": name,
            "modalities": {"vision": described.resolved.spec.vision, "audio": False},
        }
        if model := service.registry.find(described.resolved):
            body["total_slots"] = model.plan.num_slots
    else:
        # The client may go on to name any model that chats.
        listed = (await describe_models(service)).values()
        sizes = [each.ctx for each in listed if each and each.header and not each.header.embeds]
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
            body["max_running_requests"] = model.plan.num_slots
    return json_response(body)


@routes.get("/model_info")
async def model_info(request: web.Request) -> web.Response:
    described = await _default_model(request[SERVICE])
    if not described or not described.header:
        return json_response({})
    body = {
        "is_generation": not described.header.embeds,
        "has_image_understanding": described.resolved.spec.vision,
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
    return await _describe_model(service, "") if service.resolver.default_name else None


async def describe_models(service: Service) -> dict[str, ModelDescription | None]:
    """Describe every model by name, the default first; None for one that is not pulled."""
    listing = await service.resolver.listing()
    await service.header_cache.refresh(listing.values())
    return {name: _describe(service, each) if each else None for name, each in listing.items()}


async def _describe_model(service: Service, name: str) -> ModelDescription:
    resolved = await service.resolver.for_client(name)
    await service.header_cache.refresh([resolved])
    return _describe(service, resolved)


def expected_ctx(service: Service, resolved: ResolvedTarget, header: HeaderSummary) -> int:
    """Predict a request's context. For a model never loaded, this assumes that it fits."""
    default_ctx = min(header.context, EMBEDDING_CTX if header.embeds else DEFAULT_CTX)
    ctx = service.registry.context(resolved, default_ctx)
    # An embedding model never gets more than its trained context.
    return min(ctx, header.context or ctx) if header.embeds else ctx


def _describe(service: Service, resolved: ResolvedTarget) -> ModelDescription:
    header = service.header_cache.get(resolved)
    return ModelDescription(
        resolved, header, expected_ctx(service, resolved, header) if header else 0
    )


def _openai_entry(name: str, listed: ModelDescription | None) -> Json:
    stamp = listed.resolved.stamp if listed else None
    created = stamp.modified_ns // 10**9 if stamp else 0
    entry: Json = {"id": name, "object": "model", "created": created, "owned_by": "fireside"}
    if not listed or not listed.header or not listed.ctx:
        return entry
    # OpenAI has no field for the context, so clients read vLLM's, OpenRouter's or llama-server's.
    meta = {"n_ctx": listed.ctx, "n_ctx_train": listed.header.context}
    return entry | {"max_model_len": listed.ctx, "context_length": listed.ctx, "meta": meta}
