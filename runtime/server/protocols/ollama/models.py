"""Ollama's routes that describe models: tags, show, ps and version."""

import asyncio
from datetime import UTC, datetime
from hashlib import sha256

from aiohttp import web
from msgspec import Struct

from fireside.runtime import VERSION
from fireside.runtime.errors import FiresideError
from fireside.runtime.pool import choose
from fireside.runtime.server.body import Json, read
from fireside.runtime.server.protocols.common import Name
from fireside.runtime.server.service import SERVICE, Service, public_name
from fireside.runtime.server.stream import json_response
from fireside.runtime.status import ModelStatus
from fireside.runtime.store.details import details
from fireside.runtime.store.header import Header, read_header

routes = web.RouteTableDef()

# Clients read the version to learn which routes exist; this one had /v1/messages.
OLLAMA_VERSION = "0.14.0"
# A model stays loaded until another needs its memory. This is how Ollama says "never".
NEVER = datetime(2318, 1, 1, tzinfo=UTC)


class Show(Struct):
    model: Name = ""
    name: Name = ""


@routes.get("/api/version")
async def version(request: web.Request) -> web.Response:
    return json_response({"version": OLLAMA_VERSION, "fireside": VERSION})


@routes.get("/api/tags")
async def tags(request: web.Request) -> web.Response:
    return json_response({"models": await asyncio.to_thread(_tags, request.app[SERVICE])})


@routes.get("/api/ps")
async def ps(request: web.Request) -> web.Response:
    models = request.app[SERVICE].pool.status()
    return json_response({"models": [_loaded(model) for model in models]})


@routes.post("/api/show")
async def show(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, Show)
    return json_response(await asyncio.to_thread(_show, service, body.model or body.name))


def _tags(service: Service) -> list[Json]:
    entries = []
    for name in service.names():
        try:
            model = choose(service.target(name).name).stored
            kind = _kind(read_header(model.path))
        except FiresideError:
            # A damaged file, or a preset whose model is not pulled, must not hide the rest.
            continue
        modified = datetime.fromtimestamp(model.modified, UTC)
        entries.append(_named(name) | {"modified_at": modified, "size": model.size} | kind)
    return entries


def _loaded(model: ModelStatus) -> Json:
    return _named(public_name(model.name)) | {
        "size": model.memory,
        "size_vram": sum(share.memory for share in model.shares if share.device != "CPU"),
        "context_length": model.ctx,
        "expires_at": NEVER,
        "details": {"format": "gguf"},
    }


def _show(service: Service, name: str) -> Json:
    target = service.target(name)
    model = choose(target.name).stored
    header, known = read_header(model.path), details(model)
    able = {
        "embedding": known.embeddings,
        "completion": not known.embeddings,
        "tools": known.tools,
        "thinking": known.thinks,
        "vision": known.vision or target.load.mmproj,
    }
    facts = {key: value for key, value in header.metadata.items() if "chat_template" not in key}
    return _kind(header) | {
        "template": header.template or "",
        "model_info": facts | {"general.parameter_count": header.parameters},
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": datetime.fromtimestamp(model.modified, UTC),
    }


def _named(name: str) -> Json:
    """Clients use the digest only to tell models apart."""
    return {"name": name, "model": name, "digest": sha256(name.encode()).hexdigest()}


def _kind(header: Header) -> Json:
    count = header.parameters
    kind = {
        "parent_model": "",
        "format": "gguf",
        "family": header.architecture,
        "families": [header.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": header.quant,
    }
    return {"details": kind}
