"""What a client can ask of a model, whichever protocol it speaks."""

from msgspec import Struct

from fireside.runtime.settings import LoadOptions, Sampling
from fireside.templates.messages import Conversation
from fireside.templates.prompt import Grammar


class Target(Struct, frozen=True, omit_defaults=True):
    """A stored model's or a preset's name, perhaps with `+ADAPTER`, and how to load it.

    Only the socket may give load options, or an absolute path as the name.
    """

    name: str
    load: LoadOptions = LoadOptions()


class ChatRequest(Struct, omit_defaults=True):
    target: Target
    # A conversation goes through the template; text or tokens are continued as they are.
    input: Conversation | str | list[int]
    sampling: Sampling = Sampling()
    # None allows whatever context remains.
    max_tokens: int | None = None
    think_budget: int | None = None
    stop: list[str] = []
    grammar: Grammar | None = None
    logit_bias: dict[int, float] = {}
    # How many alternatives each `Logprob` event carries; None sends no such events.
    logprobs: int | None = None
    # Jinja source to use in place of the model's own.
    template: str | None = None
    disk_cache: bool = True
    # The saved chat that this belongs to, so that deleting the chat can clear its cached prompts.
    chat_id: str = ""


class EmbedRequest(Struct, omit_defaults=True):
    target: Target
    inputs: list[str | list[int]]
    truncate: bool = False


class Embeddings(Struct, tag=True):
    """Unit-length vectors, in the order of the inputs."""

    vectors: list[list[float]]
    tokens: int
