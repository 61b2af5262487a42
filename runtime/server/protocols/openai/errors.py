"""An error in OpenAI's shape."""

from fireside.runtime.core.errors import ContextOverflow, FiresideError, NotFound
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.errors import status_of


def error_body(error: FiresideError) -> Json:
    status = status_of(error)
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    if isinstance(error, ContextOverflow):
        code = "context_length_exceeded"
    elif isinstance(error, NotFound):
        code = "model_not_found"
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
