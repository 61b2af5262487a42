"""Encodes errors as OpenAI does, with its wording where clients match on that."""

from fireside.runtime.core.errors import ContextOverflow, FiresideError, NotFound
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.errors import HttpError, status_of


class NotStoredError(HttpError):
    """A request names a response or an item that is not stored for its caller."""

    def __init__(
        self, status: int, what: str, id: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(
            status,
            f"the {what.lower()} is not stored",
            "send the whole conversation, with `store: false`" if param else "",
            private=f"{what} with id {id[:100]!a} not found. The server keeps only recent "
            "responses, for the key that made them, until it stops",
        )
        self.param, self.code = param, code

    @property
    def message(self) -> str:
        """OpenAI's own wording, with nothing before it, since clients look for that."""
        return self.private


def error_body(error: FiresideError) -> Json:
    status, message, param = status_of(error), str(error), None
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    match error:
        case ContextOverflow():
            code, message = "context_length_exceeded", f"{_overflow(error)}: {message}"
        case NotFound():
            code = "model_not_found"
        case NotStoredError():
            code, param = error.code, error.param
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _overflow(error: ContextOverflow) -> str:
    """OpenAI's wording for a full context, which LiteLLM and others match and parse."""
    if not error.ctx:
        return "This model's maximum context length is exceeded"
    return (
        f"This model's maximum context length is {error.ctx} tokens. "
        f"However, your messages resulted in {error.input_tokens} tokens"
    )
