"""Turning a command into a checked sequence or an answer, away from the scheduler's thread."""

from itertools import groupby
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


class Tokenised(NamedTuple):
    tokens: list[int]
    tiles: dict[int, Tile]

    @property
    def cells(self) -> int:
        return len(self.tokens) + sum(tile.cells - tile.length for tile in self.tiles.values())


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


def answer(model: LoadedModel, task: Tokenize | Detokenize | Embed) -> Tokens | Embeddings | str:
    match task:
        case Tokenize():
            prompt = _tokenise(model, task.parts, task.add_special)
            return Tokens(prompt.tokens, prompt.cells)
        case Detokenize():
            model.vocabulary.check(task.tokens)
            return model.vocabulary.decode(task.tokens)
        case Embed():
            if not model.embedder:
                raise InvalidRequest(
                    f"{model.name} is not an embedding model", "try one: fireside pull minilm"
                )
            return model.embedder.embed(task.inputs, task.truncate)


def _tokenise(model: LoadedModel, parts: list[Part], add_special: bool) -> Tokenised:
    if (images := sum(isinstance(part, Picture) for part in parts)) > MAX_IMAGES:
        raise InvalidRequest(
            f"there are {images} images, and the limit is {MAX_IMAGES}", "send fewer"
        )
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
    return Tokenised(tokens, tiles)


def _overflow(model: LoadedModel, size: int) -> ContextOverflow:
    problem = (
        f"the prompt has {size:,} tokens, but {model.name} is loaded with room for "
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
