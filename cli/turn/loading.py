"""Where a command's load flags go: in one `load` call, and never in a request for work."""

from collections.abc import Iterator

from msgspec.structs import replace

from fireside.cli import client
from fireside.runtime.core.requests import LoadRequest, Target
from fireside.runtime.core.settings import LoadOptions, set_fields
from fireside.runtime.core.status import ModelStatus
from fireside.templates.events import Notice, Progress

LoadEvent = Progress | Notice | ModelStatus


def target(model: str, flags: LoadOptions) -> Target:
    """Name the model for a request, with that request's limit on its context."""
    # A command's adapters are added to its preset's, and replace none.
    options_set = set_fields(replace(flags, ctx=None, lora=None))
    return Target(model, flags.ctx, tuple(options_set))


def load_request(model: str, flags: LoadOptions) -> LoadRequest:
    return LoadRequest(target(model, flags), flags)


def load(model: str, flags: LoadOptions) -> Iterator[LoadEvent]:
    """Load the model. The last event is its status."""
    return client.load(load_request(model, flags))


def apply_flags(model: str, flags: LoadOptions) -> Iterator[LoadEvent]:
    """Load the model if there are flags that a request cannot carry.

    Call this before each request: since the last, the model may have been stopped, or the server
    may have exited while idle.
    """
    if replace(flags, ctx=None) != LoadOptions():
        yield from load(model, flags)
