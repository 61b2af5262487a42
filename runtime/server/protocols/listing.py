"""Describes a server's models, each with the context that a request for it would get."""

from typing import NamedTuple

from fireside.runtime.core.settings import EMBEDDING_CTX
from fireside.runtime.ipc.plan import DEFAULT_CTX
from fireside.runtime.models.header_cache import HeaderSummary
from fireside.runtime.models.resolve import ResolvedTarget
from fireside.runtime.server.http.service import Service


class ModelDescription(NamedTuple):
    resolved: ResolvedTarget
    # None for a damaged file.
    facts: HeaderSummary | None
    # 0 if it is not known.
    ctx: int


async def describe_models(service: Service) -> dict[str, ModelDescription | None]:
    """Describe every model by name, the default first; None for one that is not pulled."""
    listing = await service.resolver.listing()
    await service.facts.refresh(listing.values())
    return {name: _describe(service, each) if each else None for name, each in listing.items()}


async def describe_model(service: Service, name: str) -> ModelDescription:
    resolved = await service.resolver.for_client(name)
    await service.facts.refresh([resolved])
    return _describe(service, resolved)


def expected_ctx(service: Service, resolved: ResolvedTarget, facts: HeaderSummary) -> int:
    """Predict a request's context. For a model never loaded, this assumes that it fits."""
    default_ctx = min(facts.context, EMBEDDING_CTX if facts.embeds else DEFAULT_CTX)
    ctx = service.registry.context(resolved, default_ctx)
    # An embedding model never gets more than its trained context.
    return min(ctx, facts.context or ctx) if facts.embeds else ctx


def _describe(service: Service, resolved: ResolvedTarget) -> ModelDescription:
    facts = service.facts.get(resolved)
    return ModelDescription(resolved, facts, expected_ctx(service, resolved, facts) if facts else 0)
