"""Embedding a request's inputs and sending the vectors, for OpenAI's and Ollama's routes."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import Embeddings, EmbedRequest, Target
from fireside.runtime.models import retrieval
from fireside.runtime.server.http.body import Json, convert, decode_body
from fireside.runtime.server.http.metrics import REQUEST_STATS
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import encode, json_response
from fireside.runtime.server.http.threads import offload_if
from fireside.runtime.server.protocols.common import Inputs, Name, split_inputs, warnings_field
from fireside.runtime.server.protocols.fields import check_other_fields

MAX_INPUTS = 2048
# A reply with more floats than this is encoded off the event loop, in chunks of this size.
FLOATS_PER_CHUNK = 20_000

Body = TypeVar("Body", bound=Struct)


class EmbedOptions(Struct, kw_only=True):
    model: Name = ""
    input: Inputs
    dimensions: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    truncate: bool = False


async def read_with_warnings(
    request: web.Request, struct_type: type[Body]
) -> tuple[Body, list[str]]:
    """Read the body, with the warnings about the fields that it ignores."""

    def decode(fields: Json) -> tuple[Body, list[str]]:
        # Ollama's `options` are for loading a model and sampling from it.
        handled = [*struct_type.__struct_fields__, "options"]
        return convert(fields, struct_type), check_other_fields(fields, handled)

    return await decode_body(request, decode)


def truncation_warnings(warnings: list[str], result: Embeddings) -> Json:
    """The reply's `warnings` field, with one more warning if any input was truncated."""
    warning = f"{result.truncated} of {len(result.packed)} inputs were truncated"
    return warnings_field([*warnings, warning] if result.truncated else warnings)


def check_input_count(count: int, what: str) -> None:
    if count > MAX_INPUTS:
        hint = f"send at most {MAX_INPUTS:,} at once"
        raise InvalidRequest(f"the request has {count:,} {what}", hint)


async def embed(
    request: web.Request, body: EmbedOptions, keep_alive: float | None = None
) -> Embeddings:
    service, inputs = request[SERVICE], split_inputs(body.input, "input")
    check_input_count(len(inputs), "inputs")
    resolved = await service.resolver.for_client(body.model, keep_alive)
    request[REQUEST_STATS].model = resolved.stored.name
    embed_request = EmbedRequest(Target(body.model), inputs, body.truncate, body.dimensions)
    return await retrieval.embed(service.registry, resolved, embed_request)


async def send_vectors(
    request: web.Request,
    fields: Json,
    key: str,
    result: Embeddings,
    encode_item: Callable[[int], object],
) -> web.StreamResponse:
    """Send `fields`, with a list under `key` that has `encode_item(index)` for each vector."""
    indexes = range(len(result.packed))
    step = max(1, FLOATS_PER_CHUNK // result.width)
    if len(indexes) <= step:
        return json_response(fields | {key: [encode_item(index) for index in indexes]})

    def items(start: int) -> bytes:
        return encode([encode_item(index) for index in indexes[start : start + step]])[1:-1]

    # Encoding holds the GIL, and a write copies, so either would stall the loop if done at once.
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    await response.write(encode(fields | {key: []}).removesuffix(b"]}"))
    for start in indexes[::step]:
        separator = b"," if start else b""
        await response.write(separator + await offload_if(True, partial(items, start)))
    await response.write(b"]}")
    return response
