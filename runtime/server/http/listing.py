"""Describes a server's models, each with the context that a request for it would get."""

from typing import NamedTuple

from fireside.runtime.core.settings import EMBEDDING_CTX
from fireside.runtime.ipc.plan import USUAL_CTX
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.server.http.file_facts import FileFacts
from fireside.runtime.server.http.service import Service


class Listed(NamedTuple):
    resolved: Resolved
    # None for a damaged file.
    facts: FileFacts | None
    # 0 if it is not known.
    ctx: int


async def offers(service: Service) -> dict[str, Listed | None]:
    """Describe every model by name, the default first; None for one that is not pulled."""
    listing = await service.directory.listing()
    await service.facts.learn(listing.values())
    return {name: _describe(service, each) if each else None for name, each in listing.items()}


async def offer(service: Service, name: str) -> Listed:
    resolved = await service.directory.for_client(name)
    await service.facts.learn([resolved])
    return _describe(service, resolved)


def context(service: Service, resolved: Resolved, facts: FileFacts) -> int:
    """Predict a request's context. For a model never loaded, this assumes that it fits."""
    default_ctx = min(facts.context, EMBEDDING_CTX if facts.embeds else USUAL_CTX)
    ctx = service.registry.context(resolved, default_ctx)
    # An embedding model never gets more than its trained context.
    return min(ctx, facts.context or ctx) if facts.embeds else ctx


def _describe(service: Service, resolved: Resolved) -> Listed:
    facts = service.facts.get(resolved)
    return Listed(resolved, facts, context(service, resolved, facts) if facts else 0)
