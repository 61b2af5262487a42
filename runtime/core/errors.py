"""The errors that users see, each with its cause and the next step."""

from msgspec import Struct


class FiresideError(Exception):
    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InvalidRequest(FiresideError):
    """The request or the command line is wrong."""


class ContextOverflow(FiresideError):
    """The input is longer than the model's context."""


class NotFound(FiresideError):
    """No such model, adapter or chat."""


class Busy(FiresideError):
    """The queue is full, or the server is stopping."""


class EngineError(FiresideError):
    """The model could not be loaded, or its process failed."""


class NoRoom(FiresideError):
    """The model does not fit in the memory that is free."""


class Failure(Struct, frozen=True, tag=True):
    """An error on its way from one process to another."""

    kind: str
    message: str
    hint: str = ""

    @classmethod
    def of(cls, error: FiresideError) -> "Failure":
        return cls(type(error).__name__, error.message, error.hint)

    def error(self) -> FiresideError:
        kinds = {kind.__name__: kind for kind in FiresideError.__subclasses__()}
        return kinds.get(self.kind, FiresideError)(self.message, self.hint)
