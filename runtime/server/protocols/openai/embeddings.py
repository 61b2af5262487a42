"""OpenAI's embeddings."""

from typing import Literal

from aiohttp import web

from fireside.runtime.server.http.body import Json
from fireside.runtime.server.protocols.common import reply_model_name
from fireside.runtime.server.protocols.embedding import (
    EmbedOptions,
    embed,
    read_with_warnings,
    send_vectors,
    truncation_warnings,
)

routes = web.RouteTableDef()


class EmbedBody(EmbedOptions, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.StreamResponse:
    body, warnings = await read_with_warnings(request, EmbedBody)
    result = await embed(request, body)

    def entry(index: int) -> Json:
        # Bytes become base64 in JSON.
        vector = result.packed[index] if body.encoding_format == "base64" else result.vector(index)
        return {"object": "embedding", "index": index, "embedding": vector}

    fields = {
        "object": "list",
        "model": reply_model_name(request, body.model),
        "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
        **truncation_warnings(warnings, result),
    }
    return await send_vectors(request, fields, "data", result, entry)
