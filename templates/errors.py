"""The base class of fireside's errors, and the errors that templates raise.

It is here because every package may import `templates`. `runtime/core/errors.py` has the rest.
"""


class FiresideError(Exception):
    """An error with a public cause, a private detail and a next step.

    `cause` may be logged and shown to any client, so it holds no text of a request and no folder
    of this machine. Those go in `private`. For an `InvalidRequest` that is the caller's own text,
    which is returned but never logged. For other errors it is this machine's, which the owner and
    the log get, but no API client. `hint` is shown to any client and never logged.
    """

    def __init__(self, cause: str, hint: str = "", *, private: str = "") -> None:
        self.cause = cause
        self.hint = hint
        self.private = private
        super().__init__(self.message)

    @property
    def message(self) -> str:
        """The cause with its private detail."""
        return f"{self.cause}: {self.private}" if self.private else self.cause

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InvalidRequest(FiresideError):
    """The request or the command line is wrong."""


class TemplateError(InvalidRequest):
    """The chat template is broken, or cannot render this conversation."""


class LimitError(TemplateError):
    """The template took too much time or memory."""
