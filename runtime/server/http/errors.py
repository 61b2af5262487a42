"""The one place where errors become HTTP statuses."""

from aiohttp import web

from fireside.runtime.errors import Busy, ContextOverflow, FiresideError, InvalidRequest, NotFound
from fireside.runtime.server.body import MAX_BYTES


class Refusal(FiresideError):
    """An error that only HTTP has."""

    def __init__(self, status: int, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.status = status


def status_of(error: FiresideError) -> int:
    match error:
        case Refusal():
            return error.status
        case InvalidRequest() | ContextOverflow():
            return 400
        case NotFound():
            return 404
        case Busy():
            return 429
    return 500


def explained(request: web.Request, error: web.HTTPException) -> Refusal:
    """One of aiohttp's own refusals, in our words."""
    if error.status == 413:
        limit = f"{MAX_BYTES // 2**20} MiB"
        return Refusal(413, f"the body is larger than the limit of {limit}", "send less at once")
    route = f"{request.method} {request.rel_url.raw_path!a}"
    if error.status == 405:
        return Refusal(405, f"there is no route {route}", f"use {error.headers['Allow']}")
    hint = "OpenAI clients need a base URL that ends in /v1, and other clients one that does not"
    return Refusal(error.status, f"there is no route {route}", hint)
