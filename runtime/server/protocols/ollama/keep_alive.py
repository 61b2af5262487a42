"""Ollama's `keep_alive`, and the empty request that only loads or unloads a model."""

import re
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.server.http.service import SERVICE

KeepAlive = float | Annotated[str, Meta(max_length=100)] | None

# Go's durations, such as 1h30m. A bare number is seconds.
UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
TERM = re.compile(rf"({NUMBER})({'|'.join(UNITS)}|$)")
DURATION = re.compile(rf"[-+]?(?:{NUMBER}|(?:{NUMBER}(?:{'|'.join(UNITS)}))+)")


def seconds_of(keep_alive: float | str | None) -> float | None:
    """A negative number is for ever, and None leaves it to the server."""
    if not isinstance(keep_alive, str):
        return keep_alive
    if not keep_alive:
        return None
    if not DURATION.fullmatch(keep_alive):
        raise InvalidRequest(
            "`keep_alive` is not a duration", 'give seconds, "10m" or "1h30m", or -1 for ever'
        )
    seconds = sum(float(count) * UNITS.get(unit, 1) for count, unit in TERM.findall(keep_alive))
    return -seconds if keep_alive.startswith("-") else seconds


async def load_or_unload(
    request: web.Request, name: str, seconds: float | None
) -> Literal["load", "unload"]:
    service = request.app[SERVICE]
    resolved = await service.directory.for_client(name, seconds)
    if seconds == 0:
        await service.registry.release(resolved)
        return "unload"
    async with service.registry.hold(resolved):
        return "load"
