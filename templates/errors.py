"""The root of fireside's one family of errors, and the members that templates raise.

It lies here because every folder may import this one. `runtime/core/errors.py` has the rest.
"""


class FiresideError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InvalidRequest(FiresideError):
    """The request or the command line is wrong."""


class TemplateError(InvalidRequest):
    """The chat template is broken, or cannot render this conversation."""


class LimitError(TemplateError):
    """The template took too much time or memory."""
