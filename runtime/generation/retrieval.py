"""Embedding texts and scoring documents on a loaded model."""

import logging

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import Embeddings, EmbedRequest, RerankRequest, Scores
from fireside.runtime.ipc.messages import Embed, Rerank
from fireside.runtime.models.engine_client import Notify, ignore, task_ids
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolver import ResolvedTarget

log = logging.getLogger("fireside")


async def embed(
    registry: Registry, resolved: ResolvedTarget, request: EmbedRequest, notify: Notify = ignore
) -> Embeddings:
    _refuse_adapter(resolved)
    async with registry.acquire(resolved, notify) as model:
        ctx = model.request_ctx(resolved.ctx)
        task = Embed(next(task_ids), request.inputs, request.truncate, ctx, request.dimensions)
        result = await model.engine.ask(task, Embeddings)
    _log_truncation(resolved, result.truncated, f"{len(request.inputs):,} inputs")
    return result


async def rerank(
    registry: Registry, resolved: ResolvedTarget, request: RerankRequest, notify: Notify = ignore
) -> Scores:
    _refuse_adapter(resolved)
    async with registry.acquire(resolved, notify) as model:
        task = Rerank(next(task_ids), request, model.request_ctx(resolved.ctx))
        result = await model.engine.ask(task, Scores)
    _log_truncation(resolved, result.truncated, f"{len(request.documents):,} documents")
    return result


def _refuse_adapter(resolved: ResolvedTarget) -> None:
    if resolved.adapter:
        raise InvalidRequest(
            "adapters are not applied to embedding models or rerankers",
            f"leave out +{resolved.adapter}, or merge the adapter into the model",
        )


def _log_truncation(resolved: ResolvedTarget, count: int, total: str) -> None:
    if count:
        log.warning("truncated %d of %s to fit %s", count, total, resolved.spec.name)
