"""An error's HTTP status, and which of its parts go to the log and to an API client."""

import copy

from fireside.runtime.core.errors import (
    Busy,
    ContextOverflow,
    FiresideError,
    InvalidRequest,
    NotFound,
)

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
