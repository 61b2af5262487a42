"""What a client can ask of a model, whichever protocol it speaks."""

import struct
from typing import Annotated

from msgspec import Meta, Struct

from fireside.runtime.core.settings import ContextSize, Count, LoadOptions, Positive, Sampling
from fireside.templates.conversation import Conversation
from fireside.templates.prompt import Grammar

# msgspec checks these ranges as it decodes a request's body.
Token = Count
Bias = Annotated[float, Meta(ge=-100, le=100)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
Length = Annotated[int, Meta(ge=0, le=2**63 - 1)]
MAX_SECONDS = 10**6
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]


class Target(Struct, frozen=True, omit_defaults=True):
    """The model that a request is for."""

    # A stored model or a preset, perhaps with `+ADAPTER`. Only the owner may give an absolute path.
    name: str
    # The request's own limit on its context. A model that has less is reloaded with this much.
    ctx: ContextSize | None = None
    # The load options that the command has set by a `load` call. Its preset must not undo them.
    options_set_by_command: tuple[str, ...] = ()


class LoadRequest(Struct, frozen=True):
    """Loads a model with a command's flags, which stay with it until it is stopped.

    `options.ctx` and `options.disk_cache = 0` are never imposed on other callers, so the command's
    requests repeat them, as `Target.ctx` and `ChatRequest.disk_cache`.
    """

    target: Target
    options: LoadOptions = LoadOptions()


class Snippet(Struct, frozen=True):
    """A part of another file, which an editor sends as context."""

    text: str
    filename: str = ""


class Infill(Struct, frozen=True):
    """A gap in a file, to fill in the middle (FIM)."""

    prefix: str
    suffix: str
    snippets: list[Snippet] = []
    # Whether a prompt that is too long may be truncated, farthest from the gap first.
    truncate: bool = False
    # The reply ends before a line that is indented by fewer characters than this.
    indent: int = 0
    # After this long, the reply ends at its next line break. 0 is no limit.
    seconds: float = 0


class ChatRequest(Struct, omit_defaults=True):
    target: Target
    # A conversation goes through the template; text or tokens are continued as they are.
    input: Conversation | str | list[int]
    sampling: Sampling = Sampling()
    # None allows whatever context remains.
    max_tokens: Length | None = None
    think_budget: Length | None = None
    think_seconds: Seconds | None = None
    stop: list[str] = []
    # Tokens that end the reply, beside the model's own.
    stop_tokens: list[Token] = []
    grammar: Grammar | None = None
    logit_bias: dict[Token, Bias] = {}
    # How many alternatives each `Logprob` event carries; None sends no such events.
    logprobs: NumLogprobs | None = None
    # Jinja source to use in place of the model's own.
    template: str | None = None
    # Whether this prompt may be cached on disk. The config can also forbid that.
    disk_cache: bool = True
    # The saved chat that this belongs to, so that deleting the chat can clear its cached prompts.
    chat_id: str = ""
    # Names this reply in `/fireside/end-thought`.
    reply_id: str = ""
    # Takes the place of `input`, which is then an empty list.
    infill: Infill | None = None
    # Warnings from decoding the request, which are passed on in the reply.
    warnings: list[str] = []


class EmbedRequest(Struct, omit_defaults=True):
    target: Target
    inputs: list[str | list[int]]
    truncate: bool = False
    # Truncates each vector to this many dimensions.
    dimensions: Positive | None = None


class Embeddings(Struct, tag=True):
    """Unit-length vectors, in the order of the inputs."""

    # Little-endian float32. As lists, millions of numbers would be decoded on the event loop.
    packed: list[bytes]
    tokens: int
    # How many of the inputs were truncated to fit.
    truncated: int = 0

    @property
    def width(self) -> int:
        return len(self.packed[0]) // 4

    @property
    def vectors(self) -> list[list[float]]:
        return [self.vector(index) for index in range(len(self.packed))]

    def vector(self, index: int) -> list[float]:
        return list(struct.unpack(f"<{self.width}f", self.packed[index]))


class RerankRequest(Struct, omit_defaults=True):
    target: Target
    query: str
    documents: list[str]
    truncate: bool = False
    # A limit on each document, which cuts it whatever `truncate` says.
    document_tokens: Positive | None = None
    # Replaces the task that a model such as Qwen3's reranker is told to judge by.
    instruction: str = ""


class Scores(Struct, tag=True):
    """How relevant each document is, from 0 to 1, in the order of the documents."""

    scores: list[float]
    tokens: int
    # How many of the documents were truncated to fit.
    truncated: int = 0
