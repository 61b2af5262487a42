"""Reads a request's JSON body into a struct, within limits on its size and depth."""

import asyncio
import base64
import gc
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, AnyStr, TypeVar

import msgspec
from aiohttp import web

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.server.http.errors import HttpError
from fireside.templates.conversation import Image

MAX_BYTES = 64 * 2**20
MAX_VALUES = 2_000_000
# Keys count too. They cost the most to parse, and every stream waits until the parser returns.
MAX_STRINGS = 300_000
MAX_DEPTH = 100
LARGE_BYTES = 2**16
# One call into C holds the GIL throughout, even on a thread, so long data is processed in slices.
SLICE_BYTES = 2**18

# The escape of a surrogate, or of a pair of them, whose backslash is not itself escaped.
SURROGATES = re.compile(
    rb"\\(?<!\\\\)(?:\\\\)*+u(?i:(?P<pair>d[89ab]\w\w\\ud[c-f]\w\w)|d[89a-f][0-9a-f]{2})"
)

# The ways in which clients leave a field out.
EMPTY: tuple[object, ...] = (None, "", [], {})

Json = dict[str, Any]
Body = TypeVar("Body")

# More threads would only compete with the event loop for the GIL.
_thread = ThreadPoolExecutor(1)


async def offload_if(large: bool, work: Callable[[], Body]) -> Body:
    """Decode or encode a body: inline if it is small, and on a thread if it is large."""
    return await asyncio.wrap_future(_thread.submit(work)) if large else work()


async def read_body(
    request: web.Request, struct_type: type[Body], unsupported: Mapping[str, object] = {}
) -> Body:
    """Read the body as a `struct_type`. See `reject_unsupported` for `unsupported`."""
    return await decode_body(request, lambda fields: convert(fields, struct_type), unsupported)


async def decode_body(
    request: web.Request, decode: Callable[[Json], Body], unsupported: Mapping[str, object] = {}
) -> Body:
    """Parse the body and pass its fields to `decode`, on a thread if the body is large."""
    chunks = await _receive(request)
    large = sum(map(len, chunks)) > LARGE_BYTES

    def work() -> Body:
        with _gc_paused() if large else nullcontext():
            return decode(_parse_fields(chunks, unsupported))

    return await offload_if(large, work)


async def _receive(request: web.Request) -> list[bytes]:
    """Receive the body as chunks. `request.read()` would join them on the event loop."""
    chunks: list[bytes] = []
    size = 0
    try:
        while max(size, request.content_length or 0) <= MAX_BYTES:
            if not (chunk := await request.content.read(SLICE_BYTES)):
                return chunks
            chunks.append(chunk)
            size += len(chunk)
    except web.RequestPayloadError:
        raise InvalidRequest("the body does not match its Content-Encoding or length") from None
    limit = f"{MAX_BYTES // 2**20} MiB"
    raise HttpError(413, f"the body is larger than the limit of {limit}", "send less at once")


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector. JSON has no cycles, and each collection stops every thread."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _parse_fields(chunks: list[bytes], unsupported: Mapping[str, object]) -> Json:
    data = b"".join(chunks)
    chunks.clear()
    fields = parse(data, "the body")
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    reject_unsupported(fields, unsupported)
    return fields


def convert(fields: Json, struct_type: type[Body]) -> Body:
    """Convert fields to a struct, ignoring unknown fields and nulls at the top level.

    A number or a boolean may be spelled as clients' languages and web forms do: 100.0, "0.7",
    "true".
    """
    present = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(present, struct_type, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        message = str(error)
    # Lua and PHP write an empty object as [].
    non_empty = {name: value for name, value in present.items() if value != []}
    if len(non_empty) < len(present):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(non_empty, struct_type, strict=False, str_keys=True)
    # msgspec's message may quote a value, but the path at its end holds only our fields' names.
    problem, at, path = message.rpartition(" - at ")
    if not at:
        raise InvalidRequest("the request is invalid", private=message[:300])
    raise InvalidRequest(f"the request is invalid at {path}", private=problem[:300])


def reject_unsupported(fields: Json, unsupported: Mapping[str, object]) -> None:
    """Reject each field of `unsupported` that is not empty or at its neutral value there."""
    for name, neutral in unsupported.items():
        allowed = neutral if isinstance(neutral, tuple) else (neutral,)
        if fields.get(name) not in (None, "", [], *allowed):
            raise InvalidRequest(f"`{name}` is not supported", "leave it out")


def parse(data: bytes, what: str) -> Any:
    """Parse JSON within the limits. `what` names the data in errors."""
    _check_counts(data, what)
    too_deep = InvalidRequest(f"{what} is nested more than {MAX_DEPTH} levels deep")
    try:
        value = _decode_json(data.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"{what} is not valid JSON", private=str(error)) from None
    if _depth(value) > MAX_DEPTH:
        raise too_deep
    return value


def _check_counts(data: bytes, what: str) -> None:
    """Limit the number of values before parsing: 64 MiB of empty lists would take gigabytes."""

    def count(*needles: bytes) -> int:
        return sum(piece.count(mark) for piece in _slices(data) for mark in needles)

    if len(data) > MAX_VALUES and count(b",", b"[", b"{") > MAX_VALUES:
        excess = f"{MAX_VALUES:,} commas and brackets"
    elif len(data) > MAX_STRINGS and count(b'"') - count(b'\\"') > 2 * MAX_STRINGS:
        excess = f"{MAX_STRINGS:,} keys and strings"
    else:
        return
    raise InvalidRequest(f"{what} has more than {excess}", "send less at once")


def _decode_json(data: bytes) -> Any:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data)
    # JavaScript clients may cut a string inside a surrogate pair, and send the lone half.
    return msgspec.json.decode(
        SURROGATES.sub(lambda found: found[0] if found["pair"] else found[0][:-4] + b"fffd", data)
    )


def _slices(data: AnyStr, start: int = 0) -> Iterator[AnyStr]:
    return (data[offset : offset + SLICE_BYTES] for offset in range(start, len(data), SLICE_BYTES))


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return depth


def image_from_url(url: str) -> Image:
    return Image(bytes_from_url(url, "an image", "image/png"))


def image_from_base64(text: str) -> Image:
    return Image(bytes_from_base64(text, "an image"))


def bytes_from_url(url: str, what: str, example: str) -> bytes:
    """Decode a data: URL. The server never fetches a URL or opens a path for a client."""
    header = re.match(r"data:[^,]{0,1000};base64,", url, re.IGNORECASE)
    if not header:
        raise InvalidRequest(
            f"{what} must be sent inline; the server opens no URL or path",
            f"send it as data:{example};base64,...",
        )
    return bytes_from_base64(url, what, header.end())


def bytes_from_base64(text: str, what: str, start: int = 0) -> bytes:
    pieces, rest = [], ""
    try:
        for piece in _slices(text, start):
            # Hold back the last group of four characters, the only one that may be padded.
            rest += "".join(piece.split())
            cut = max(len(rest) - 1, 0) // 4 * 4
            if "=" in rest[:cut]:
                raise ValueError("padding before the end")
            pieces.append(base64.b64decode(rest[:cut], validate=True))
            rest = rest[cut:]
        return b"".join([*pieces, base64.b64decode(rest, validate=True)])
    except ValueError:
        raise InvalidRequest(
            f"{what} is not valid base64", "send the file's bytes inline, not its URL or path"
        ) from None
