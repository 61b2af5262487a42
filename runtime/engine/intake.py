"""Turning a command into a checked sequence or an answer, away from the scheduler's thread."""

from itertools import groupby
from threading import Event
from typing import NamedTuple

from fireside.runtime.engine.backend import Tile
from fireside.runtime.engine.job import Job
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.engine.wire import Detokenize, Embed, Tokenize, Tokens
from fireside.runtime.errors import ContextOverflow, InvalidRequest
from fireside.runtime.request import Embeddings
from fireside.templates.prompt import Part, Picture

MAX_IMAGES = 64
# Tokenising can take quadratic time. So a long text is first counted in slices, and refused once
# it has this many tokens and twice the context.
MAX_TOKENS = 2**18
SLICE = 2**14


class Tokenised(NamedTuple):
    tokens: list[int]
    tiles: dict[int, Tile]

    @property
    def cells(self) -> int:
        return len(self.tokens) + sum(tile.cells - tile.length for tile in self.tiles.values())

    def by_cell(self) -> list[int]:
        tokens = self.tokens[:]
        for at, tile in reversed(self.tiles.items()):
            tokens[at : at + tile.length] = [tokens[at]] * tile.cells
        return tokens


def sequence_for(model: LoadedModel, job: Job) -> tuple[Sequence, int]:
    """The job's sequence, and the size of its prompt."""
    if not model.scheduler:
        raise InvalidRequest(
            f"{model.name} is an embedding model, and cannot write text",
            "use it with `fireside embed` or /v1/embeddings",
        )
    model.vocabulary.check([*job.tokens, *job.logit_bias])
    prompt = _tokenise(model, job.parts, True) if job.parts else Tokenised(job.tokens, {})
    if not prompt.tokens or prompt.tokens[-1] < 0:
        raise InvalidRequest("the prompt has no text to go on from", "give it some text")
    room = model.plan.ctx - prompt.cells
    if room < 1:
        raise _overflow(model, prompt.cells)
    return Sequence(job, prompt.tokens, model.vocabulary, room, prompt.tiles), prompt.cells


def answer(
    model: LoadedModel, task: Tokenize | Detokenize | Embed, cancelled: Event
) -> Tokens | Embeddings | str:
    match task:
        case Tokenize():
            return Tokens(_tokenise(model, task.parts, task.add_special).by_cell())
        case Detokenize():
            model.vocabulary.check(task.tokens)
            return model.vocabulary.decode(task.tokens)
        case Embed():
            if not model.embedder:
                raise InvalidRequest(
                    f"{model.name} is not an embedding model", "try one: fireside pull minilm"
                )
            return model.embedder.embed(task.inputs, task.truncate, cancelled)


def _tokenise(model: LoadedModel, parts: list[Part], add_special: bool) -> Tokenised:
    if (images := sum(isinstance(part, Picture) for part in parts)) > MAX_IMAGES:
        raise InvalidRequest(
            f"there are {images} images, and the limit is {MAX_IMAGES}", "send fewer"
        )
    _check_size(model, "".join(part.text for part in parts if not isinstance(part, Picture)))
    vocabulary = model.vocabulary
    tokens: list[int] = []
    tiles: dict[int, Tile] = {}
    for _, group in groupby(parts, key=lambda part: isinstance(part, Picture)):
        run = list(group)
        text = vocabulary.prompt([part for part in run if not isinstance(part, Picture)])
        tokens += vocabulary.with_bos(text) if add_special and not tokens else text
        for picture in (part for part in run if isinstance(part, Picture)):
            if not model.projector:
                raise InvalidRequest(
                    f"{model.name} cannot see images",
                    "use a vision model such as smolvlm, or name a projector with --mmproj",
                )
            for item in model.projector.read(picture.data):
                if isinstance(item, int):
                    tokens.append(item)
                else:
                    tiles[len(tokens)] = item
                    tokens += [item.token] * item.length
            # Each image holds its pixels until it is read.
            if (size := Tokenised(tokens, tiles).cells) > 2 * model.plan.ctx:
                raise _overflow(model, size, "over ")
    return Tokenised(tokens, tiles)


def _check_size(model: LoadedModel, text: str) -> None:
    limit, count = max(MAX_TOKENS, 2 * model.plan.ctx), 0
    if len(text.encode()) <= limit:
        return
    for end in range(SLICE, len(text) + SLICE, SLICE):
        count += len(model.vocabulary.tokenize(text[end - SLICE : end], special=True))
        if count > limit:
            raise _overflow(model, count * len(text) // min(end, len(text)), "about ")


def _overflow(model: LoadedModel, size: int, roughly: str = "") -> ContextOverflow:
    problem = (
        f"the prompt has {roughly}{size:,} tokens, but {model.name} is loaded with room for "
        f"{model.plan.ctx:,}, the reply included"
    )
    if size >= model.trained_ctx:
        hint = (
            f"shorten the input, or use a model trained for more than {model.trained_ctx:,} tokens"
        )
    else:
        larger = min(model.trained_ctx, 1 << (size + 256).bit_length())
        hint = f"pass --ctx {larger}, or shorten the input"
    return ContextOverflow(problem, hint)
