"""An error's HTTP status, and which of its parts go to the log and to an API client."""

import copy

from aiohttp import web

from fireside.runtime.core.errors import (
    Busy,
    ContextOverflow,
    FiresideError,
    InvalidRequest,
    NotFound,
)
from fireside.runtime.server.http.body import MAX_BYTES

MAX_LOGGED_CHARS = 500


class HttpError(InvalidRequest):
    """An invalid request that has an HTTP status of its own."""

    def __init__(self, status: int, cause: str, hint: str = "", *, private: str = "") -> None:
        super().__init__(cause, hint, private=private)
        self.status = status


def status_of(error: FiresideError) -> int:
    match error:
        case HttpError():
            return error.status
        case InvalidRequest() | ContextOverflow():
            return 400
        case NotFound():
            return 404
        case Busy():
            return 429
    return 500


def convert_http_exception(request: web.Request, error: web.HTTPException) -> HttpError:
    """Convert one of aiohttp's own HTTP errors."""
    if error.status == 413:
        limit = f"{MAX_BYTES // 2**20} MiB"
        return HttpError(413, f"the body is larger than the limit of {limit}", "send less at once")
    hint = f"use {error.headers['Allow']}" if error.status == 405 else ""
    return unknown_route(request, error.status, hint)


def unknown_route(request: web.Request, status: int, hint: str) -> HttpError:
    route = f"{request.method} {request.rel_url.raw_path!a}"
    return HttpError(status, "there is no such route", hint, private=route)


def log_message(error: FiresideError) -> str:
    """The error as the log holds it: with this machine's details, and without the request's."""
    text = error.cause if isinstance(error, InvalidRequest) else error.message
    return text[:MAX_LOGGED_CHARS]


def for_api_client(error: FiresideError) -> FiresideError:
    """The error as an API client gets it: with its request's details, without this machine's."""
    if isinstance(error, InvalidRequest):
        return error
    public = copy.copy(error)
    public.private = ""
    return public
