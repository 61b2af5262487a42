"""Read a request's JSON body into a struct, within the stated limits."""

import base64
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from fireside.runtime.errors import InvalidRequest
from fireside.templates.messages import Image

MAX_BYTES = 64 * 2**20
MAX_VALUES = 2_000_000
MAX_DEPTH = 100

Json = dict[str, Any]
Body = TypeVar("Body")


async def read(
    request: web.Request, shape: type[Body], unsupported: Mapping[str, object] = {}
) -> Body:
    """Decode the body. Nulls at its top level count as left out, and unknown fields are ignored."""
    if (request.content_length or 0) > MAX_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BYTES)
    try:
        fields = parse(await request.read(), "the body")
    except web.RequestPayloadError:
        raise InvalidRequest("the body does not match its Content-Encoding or length") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    refuse(fields, unsupported)
    return convert(fields, shape)


def convert(fields: Json, shape: type[Body]) -> Body:
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(given, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the request is invalid: {str(error)[:300]}") from None


def refuse(fields: Json, unsupported: Mapping[str, object]) -> None:
    """Refuse fields that would change the result, unless they hold their harmless value."""
    for name, harmless in unsupported.items():
        if fields.get(name) not in (None, harmless):
            raise InvalidRequest(f"`{name}` is not supported", "leave it out")


def parse(data: bytes, what: str) -> Any:
    # Counted before parsing, since 64 MiB of empty lists would take gigabytes as objects.
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise InvalidRequest(f"{what} has more than {MAX_VALUES:,} commas and brackets")
    too_deep = InvalidRequest(f"{what} is nested more than {MAX_DEPTH} levels deep")
    try:
        value = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"{what} is not valid JSON: {error}") from None
    if _depth(value) > MAX_DEPTH:
        raise too_deep
    return value


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return depth


def image_from_url(url: str) -> Image:
    """Only a data: URL will do. The server never fetches anything or opens a path for a client."""
    header, _, data = url.partition(",")
    if not header.lower().startswith("data:") or not header.lower().endswith(";base64"):
        raise InvalidRequest(
            "an image must be sent inline; the server opens no URL or path",
            "send it as data:image/png;base64,...",
        )
    return image_from_base64(data)


def image_from_base64(data: str) -> Image:
    try:
        return Image(base64.b64decode("".join(data.split()), validate=True))
    except ValueError:
        raise InvalidRequest(
            "an image is not valid base64", "send the file's bytes inline, not its URL or path"
        ) from None
