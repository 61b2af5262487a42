"""Reranking, in a shape that Cohere's, Jina's and llama-server's clients all read."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import RerankRequest, Target
from fireside.runtime.core.settings import Positive
from fireside.runtime.generation import retrieval
from fireside.runtime.server.http.body import Json, convert, decode_body, offload_if
from fireside.runtime.server.http.metrics import REQUEST_STATS
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols.common import Name, new_id, reply_model_name, warnings_field
from fireside.runtime.server.protocols.embedding import check_input_count
from fireside.runtime.server.protocols.fields import check_other_fields

routes = web.RouteTableDef()

# Cohere's first version could score a long document in pieces.
UNSUPPORTED = {"max_chunks_per_doc": 1, "raw_scores": False}


class RerankBody(Struct, kw_only=True):
    model: Name = ""
    query: str
    documents: list[str | dict[str, Any]] | None = None
    top_n: Positive | None = None
    return_documents: bool = False
    # The keys of a document that is an object, whose values make its text.
    rank_fields: Annotated[list[Name], Meta(max_length=100)] = []
    max_tokens_per_doc: Positive | None = None
    truncate: bool = True
    instruction: str = ""
    # Text Embeddings Inference's names, which llama-server takes too. The reply is then a list.
    texts: list[str] | None = None
    return_text: bool = False


@routes.post("/v1/rerank")
@routes.post("/v1/reranking")
@routes.post("/v2/rerank")
async def rerank(request: web.Request) -> web.Response:
    service = request[SERVICE]
    body, rerank_request, warnings = await decode_body(request, _decode, UNSUPPORTED)
    resolved = await service.resolver.for_client(body.model)
    request[REQUEST_STATS].model = resolved.stored.name
    result = await retrieval.rerank(service.registry, resolved, rerank_request)
    scores = result.scores
    ranking = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    if result.truncated:
        warnings.append(f"{result.truncated} of {len(scores)} documents were truncated")
    reply: object
    if body.documents is None:
        reply = [
            {"index": index, "score": scores[index]}
            | ({"text": rerank_request.documents[index]} if body.return_text else {})
            # A bare list has no field for warnings, so its first entry carries them.
            | (warnings_field(warnings) if index == ranking[0] else {})
            for index in ranking
        ]
    else:
        reply = {
            "id": new_id("rerank-"),
            "object": "list",
            "model": reply_model_name(request, body.model),
            "results": [
                {"index": index, "relevance_score": scores[index]}
                | ({"document": _object(body.documents[index])} if body.return_documents else {})
                for index in ranking
            ],
            "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
            "meta": {"warnings": warnings},
            **warnings_field(warnings),
        }
    return await offload_if(body.return_documents or body.return_text, lambda: json_response(reply))


def _decode(fields: Json) -> tuple[RerankBody, RerankRequest, list[str]]:
    body = convert(fields, RerankBody)
    documents = body.texts if body.documents is None else body.documents
    if documents is None:
        raise InvalidRequest("the request has no `documents`", "send a list of texts")
    check_input_count(len(documents), "documents")
    keys = list(dict.fromkeys(body.rank_fields)) or ["text"]
    texts = [_text(each, keys, number) for number, each in enumerate(documents, 1)]
    rerank_request = RerankRequest(
        Target(body.model),
        body.query,
        texts,
        body.truncate,
        body.max_tokens_per_doc,
        body.instruction,
    )
    return body, rerank_request, check_other_fields(fields, [*body.__struct_fields__, *UNSUPPORTED])


def _text(document: str | Json, keys: list[str], number: int) -> str:
    if isinstance(document, str):
        return document
    values = [document[key] for key in keys if document.get(key) is not None]
    if not values or not all(isinstance(value, str) for value in values):
        raise InvalidRequest(
            f"document {number} has no text",
            'send a string or {"text": "..."}, or name its keys of text in `rank_fields`',
        )
    return "\n".join(values)


def _object(document: str | Json) -> Json:
    return {"text": document} if isinstance(document, str) else document
