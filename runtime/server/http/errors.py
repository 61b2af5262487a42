"""The one place where errors become HTTP statuses, and words that any client may see."""

import copy
import re

from aiohttp import web

from fireside.runtime.core.errors import (
    Busy,
    ContextOverflow,
    FiresideError,
    InvalidRequest,
    NotFound,
)
from fireside.runtime.server.http.body import MAX_BYTES

# The folders of an absolute path that is neither one of our routes nor a schema's pointer. Their
# names may hold spaces, so they end where a model's file or a clause does.
FOLDERS = re.compile(
    r"(?<!Pointer ')"
    r"""(?<![^\s'"`(\[=])~?/(?!v1/|api/)(?:(?:(?!\.gguf\b|[:;] )[^/\n]){1,255}+(?<! )/)++"""
)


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
    return Refusal(error.status, f"there is no route {route}")


def without_paths(error: FiresideError) -> FiresideError:
    """The error for a client on the network, who may learn a file's name but not where it lies."""
    if isinstance(error, Refusal):
        # These quote only the request.
        return error
    public = copy.copy(error)
    public.cause, public.hint = FOLDERS.sub("", error.message), FOLDERS.sub("", error.hint)
    public.private = ""
    return public
