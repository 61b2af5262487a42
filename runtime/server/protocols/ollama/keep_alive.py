"""Ollama's `keep_alive`, and the empty request that only loads or unloads a model."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import parse_duration_s
from fireside.runtime.server.http.service import SERVICE

KeepAlive = float | Annotated[str, Meta(max_length=100)] | None


def parse_keep_alive(keep_alive: float | str | None) -> float | None:
    """Parse `keep_alive` into seconds. Negative is for ever, and None is the server's own."""
    if not isinstance(keep_alive, str):
        return keep_alive
    if not keep_alive:
        return None
    if (seconds := parse_duration_s(keep_alive)) is None:
        raise InvalidRequest(
            "`keep_alive` is not a duration", 'give seconds, "10m" or "1h30m", or -1 for ever'
        )
    return seconds


async def load_or_unload(
    request: web.Request, name: str, keep_alive_s: float | None
) -> Literal["load", "unload"]:
    service = request[SERVICE]
    resolved = await service.resolver.for_client(name, keep_alive_s)
    if keep_alive_s == 0:
        await service.registry.unload_when_idle(resolved)
        return "unload"
    async with service.registry.acquire(resolved):
        return "load"
