"""Ollama's routes that describe models: tags, show, ps and version."""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

from aiohttp import web
from msgspec import Struct

from fireside.runtime import VERSION
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.server.http.body import Json, read
from fireside.runtime.server.http.directory import public_name
from fireside.runtime.server.http.file_facts import FileFacts
from fireside.runtime.server.http.lanes import Lane
from fireside.runtime.server.http.listing import context, offers
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols.common import Name
from fireside.runtime.server.protocols.ollama.fim import has_fim_tokens
from fireside.runtime.store.details import Details, details
from fireside.runtime.store.header import Header, read_header

routes = web.RouteTableDef()

# Clients read the version to learn which routes exist; this one had /v1/messages.
OLLAMA_VERSION = "0.14.0"
# This is how Ollama says "never".
NEVER = datetime(2318, 1, 1, tzinfo=UTC)
# Continue sends a suffix only if the template has this Go variable. To Jinja it is a comment.
SUFFIX_MARK = "{# Fills in the middle between .Prompt and .Suffix #}"

_headers = Lane()


class Show(Struct):
    model: Name = ""
    name: Name = ""


@routes.get("/api/version")
async def version(request: web.Request) -> web.Response:
    return json_response({"version": OLLAMA_VERSION, "fireside": VERSION})


@routes.get("/api/tags")
async def tags(request: web.Request) -> web.Response:
    entries = []
    for name, offered in (await offers(request.app[SERVICE])).items():
        # A damaged file, or a preset whose model is not pulled, must not hide the rest.
        if offered and offered.facts:
            model = offered.resolved.stored
            file = {"modified_at": datetime.fromtimestamp(model.modified, UTC), "size": model.size}
            entries.append(_named(name) | file | _kind(offered.facts))
    return json_response({"models": entries})


@routes.get("/api/ps")
async def ps(request: web.Request) -> web.Response:
    models = request.app[SERVICE].registry.status()
    return json_response({"models": [_loaded(model) for model in models]})


@routes.post("/api/show")
async def show(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, Show)
    resolved = await service.directory.for_client(body.model or body.name)
    header, known = await _headers.run(lambda: _read(resolved))
    ctx = context(service, resolved, FileFacts.of(header))
    return json_response(_show(resolved, header, known, ctx, await has_fim_tokens(resolved)))


def _read(resolved: Resolved) -> tuple[Header, Details]:
    return read_header(resolved.stored.path), details(resolved.stored)


def _loaded(model: ModelStatus) -> Json:
    return _named(public_name(model.name)) | {
        "size": model.memory,
        "size_vram": sum(share.memory for share in model.shares if share.device != "CPU"),
        "context_length": model.ctx,
        "expires_at": _expiry(model),
        "details": {"format": "gguf"},
    }


def _expiry(model: ModelStatus) -> datetime:
    now = datetime.now(UTC)
    if model.keep_alive is None or model.keep_alive >= (NEVER - now).total_seconds():
        return NEVER
    return now + timedelta(seconds=model.keep_alive - model.idle_seconds)


def _show(resolved: Resolved, header: Header, known: Details, ctx: int, inserts: bool) -> Json:
    able = {
        "embedding": known.embeddings,
        "completion": not known.embeddings,
        "tools": known.tools,
        "insert": inserts,
        "thinking": known.thinks,
        "vision": known.vision or resolved.served.mmproj,
    }
    facts = {key: value for key, value in header.metadata.items() if "chat_template" not in key}
    # Agents size their prompts by this key, so it holds what is served and not what was trained.
    facts[f"{header.architecture}.context_length"] = ctx
    return _kind(FileFacts.of(header)) | {
        "parameters": f"num_ctx {ctx}",
        "template": (header.template or "") + (SUFFIX_MARK if inserts else ""),
        "model_info": facts | {"general.parameter_count": header.parameters},
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": datetime.fromtimestamp(resolved.stored.modified, UTC),
    }


def _named(name: str) -> Json:
    """Clients use the digest only to tell models apart."""
    return {"name": name, "model": name, "digest": sha256(name.encode()).hexdigest()}


def _kind(facts: FileFacts) -> Json:
    count = facts.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    kind = {
        "parent_model": "",
        "format": "gguf",
        "family": facts.architecture,
        "families": [facts.architecture],
        "parameter_size": size if count else "",
        "quantization_level": facts.quant,
    }
    return {"details": kind}
