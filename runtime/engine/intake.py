"""Turning a command into a checked sequence or an answer, away from the scheduler's thread."""

from itertools import groupby
from threading import Event
from typing import NamedTuple

from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.requests import Embeddings, Infill, Scores
from fireside.runtime.engine.embedding import embed
from fireside.runtime.engine.infill import InfillPrompt, cursor_line, infill_prompt
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.engine.reranking import rerank
from fireside.runtime.engine.sampling.grammar import is_large
from fireside.runtime.engine.sampling.healing import heal
from fireside.runtime.engine.scheduling.sequence import Sequence
from fireside.runtime.ipc.jobs import Accepted, Job
from fireside.runtime.ipc.messages import (
    Detokenize,
    Embed,
    Question,
    Rerank,
    Task,
    Tokenize,
    Tokens,
)
from fireside.runtime.llama.backend import Tile
from fireside.templates.prompt import Part, Picture

MAX_IMAGES = 64
# Tokenising can take quadratic time. So a long text is first counted in slices, and refused once
# it has this many tokens and twice the context.
MAX_TOKENS = 2**18
SLICE = 2**14
# The room that a truncated prompt leaves for filling a gap, where the request sets no limit.
INFILL_REPLY = 256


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


def lane(task: Task) -> str:
    """The kind of slow work that a task needs first. Each kind has its own threads."""
    parts = task.parts if isinstance(task, Job | Tokenize) else []
    kind = "image" if any(isinstance(part, Picture) for part in parts) else "text"
    if isinstance(task, Job) and task.grammar:
        return f"{kind} with a {'large' if is_large(task.grammar) else 'small'} grammar"
    return kind


def sequence_for(model: LoadedModel, job: Job) -> tuple[Sequence, Accepted]:
    if model.reranks:
        raise InvalidRequest(
            f"{model.name} is a reranker, and cannot write text",
            "use it with `fireside rerank` or /v1/rerank",
        )
    if not model.scheduler:
        raise InvalidRequest(
            f"{model.name} is an embedding model, and cannot write text",
            "use it with `fireside embed` or /v1/embeddings",
        )
    model.vocabulary.check([*job.tokens, *job.logit_bias, *job.ends])
    tokens, truncated = _infill(model, job, job.infill) if job.infill else (job.tokens, False)
    healing = None
    # A grammar binds the reply from its first byte, which healing would take from the prompt.
    if job.infill and not job.grammar:
        tokens, healing = heal(model.vocabulary, tokens, cursor_line(job.infill))
    prompt = _tokenise(model, job.parts, True, job.ctx) if job.parts else Tokenised(tokens, {})
    if not prompt.tokens or prompt.tokens[-1] < 0:
        raise InvalidRequest("the prompt has no text to go on from", "give it some text")
    room = (job.ctx or model.plan.ctx) - prompt.cells
    if room < 1:
        raise _overflow(model, job.ctx, prompt.cells)
    sequence = Sequence(job, prompt.tokens, model.vocabulary, room, prompt.tiles, healing)
    notices = model.sight.untold() if model.sight and prompt.tiles else []
    return sequence, Accepted(job.id, prompt.cells, tuple(notices), truncated)


def answer(
    model: LoadedModel, task: Question, cancelled: Event
) -> Tokens | Embeddings | Scores | str:
    match task:
        case Tokenize():
            tokens = _tokenise(model, task.parts, task.add_special).by_cell()
            # An embedding's input is a whole text, which a prompt is not.
            whole = task.add_special and model.embedder
            return Tokens(tokens + model.vocabulary.closing() if whole else tokens)
        case Detokenize():
            model.vocabulary.check(task.tokens)
            return model.vocabulary.decode(task.tokens)
        case Embed():
            return embed(model, task, cancelled)
        case Rerank():
            return rerank(model, task, cancelled)


def _infill(model: LoadedModel, job: Job, infill: Infill) -> InfillPrompt:
    if not (fim := model.vocabulary.fim()):
        raise InvalidRequest(
            f"{model.name} has no fill-in-the-middle tokens, so it cannot use a suffix",
            "use a code model such as qwen2.5-coder:1.5b-base, or send no suffix",
        )
    texts = [infill.prefix, infill.suffix, *(each.filename + each.text for each in infill.snippets)]
    _check_size(model, job.ctx, "\n".join(texts))
    ctx = job.ctx or model.plan.ctx
    reply = min(ctx // 4, job.max_tokens or INFILL_REPLY)
    return infill_prompt(model.vocabulary, fim, infill, ctx - reply)


def _tokenise(
    model: LoadedModel, parts: list[Part], add_special: bool, ctx: int | None = None
) -> Tokenised:
    if (images := sum(isinstance(part, Picture) for part in parts)) > MAX_IMAGES:
        raise InvalidRequest(
            f"there are {images} images, and the limit is {MAX_IMAGES}", "send fewer"
        )
    _check_size(model, ctx, "".join(part.text for part in parts if not isinstance(part, Picture)))
    vocabulary = model.vocabulary
    tokens: list[int] = []
    tiles: dict[int, Tile] = {}
    for _, group in groupby(parts, key=lambda part: isinstance(part, Picture)):
        run = list(group)
        text = vocabulary.prompt([part for part in run if not isinstance(part, Picture)])
        tokens += vocabulary.with_bos(text) if add_special and not tokens else text
        for picture in (part for part in run if isinstance(part, Picture)):
            if not model.sight:
                raise InvalidRequest(
                    f"{model.name} cannot see images",
                    "use a vision model such as smolvlm, or name a projector with --mmproj",
                )
            for item in model.sight.projector().read(picture.data):
                if isinstance(item, int):
                    tokens.append(item)
                else:
                    tiles[len(tokens)] = item
                    tokens += [item.token] * item.length
            # Each image holds its pixels until it is prefilled.
            if (size := Tokenised(tokens, tiles).cells) > 2 * model.plan.ctx:
                raise _overflow(model, ctx, size, "over ")
    return Tokenised(tokens, tiles)


def _check_size(model: LoadedModel, ctx: int | None, text: str) -> None:
    limit, count = max(MAX_TOKENS, 2 * model.plan.ctx), 0
    if len(text.encode()) <= limit:
        return
    for end in range(SLICE, len(text) + SLICE, SLICE):
        count += len(model.vocabulary.tokenize(text[end - SLICE : end], special=True))
        if count > limit:
            raise _overflow(model, ctx, count * len(text) // min(end, len(text)), "about ")


def _overflow(model: LoadedModel, ctx: int | None, size: int, roughly: str = "") -> ContextOverflow:
    """`ctx` is the caller's own limit, if it has one."""
    limited = "this request's ctx leaves" if ctx else f"{model.name} is loaded with"
    problem = (
        f"the prompt has {roughly}{size:,} tokens, but {limited} room for "
        f"{ctx or model.plan.ctx:,}, the reply included"
    )
    if size >= model.trained_ctx:
        hint = (
            f"shorten the input, or use a model trained for more than {model.trained_ctx:,} tokens"
        )
    else:
        larger = min(model.trained_ctx, 1 << (size + 256).bit_length())
        hint = f"pass --ctx {larger}, or shorten the input"
    return ContextOverflow(problem, hint, size, ctx or model.plan.ctx)
