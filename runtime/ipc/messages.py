"""The messages between the server and an engine, and how the pipe frames them."""

from msgspec import Struct, msgpack

from fireside.runtime.engine.job import Accepted, Finished, Job, Piece, Reading, Started
from fireside.runtime.errors import Failure
from fireside.runtime.llama.plan import Plan
from fireside.runtime.request import Embeddings
from fireside.runtime.settings import LoadOptions
from fireside.runtime.status import Activity
from fireside.templates.events import Notice, Progress
from fireside.templates.prompt import Part, Specials

# A frame is its length in this many bytes, then a list of messages in MessagePack.
LENGTH_BYTES = 4


class Load(Struct, tag=True):
    """The first command. `options.draft` and `options.mmproj` are paths by now."""

    name: str
    path: str
    options: LoadOptions
    # False while unloading other models could still make room.
    compromise: bool


class Tokenize(Struct, tag=True):
    id: int
    parts: list[Part]
    add_special: bool


class Detokenize(Struct, tag=True):
    id: int
    tokens: list[int]


class Embed(Struct, tag=True):
    id: int
    inputs: list[str | list[int]]
    truncate: bool


class Cancel(Struct, tag=True):
    id: int


class Forget(Struct, tag=True):
    """Drop the cached prompts of one chat, or of all."""

    chat_id: str | None


class Loaded(Struct, tag=True):
    plan: Plan
    specials: Specials


class Tokens(Struct, tag=True):
    """An image stands as a negative token for each cell that it takes."""

    tokens: list[int]


class Answer(Struct, tag=True):
    """The result of a command, or the error that ends a command or a job."""

    id: int
    value: Tokens | Embeddings | Failure | str


class Working(Struct, tag=True):
    activity: Activity


Task = Job | Tokenize | Detokenize | Embed
Command = Load | Task | Cancel | Forget
TaskReport = Accepted | Started | Reading | Piece | Finished | Answer
# A `Failure` by itself is the engine's last word.
Report = TaskReport | Working | Progress | Notice | Loaded | Failure

_encoder = msgpack.Encoder()
commands = msgpack.Decoder(list[Command])
reports = msgpack.Decoder(list[Report])


def frame(messages: list[Command] | list[Report]) -> bytes:
    body = _encoder.encode(messages)
    return len(body).to_bytes(LENGTH_BYTES) + body
