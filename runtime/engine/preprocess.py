"""Validate and tokenize requests, on worker threads so that the scheduler never waits."""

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
    OneShotTask,
    Rerank,
    Task,
    Tokenize,
    Tokens,
)
from fireside.runtime.llama.backend import ImageChunk
from fireside.templates.prompt import Part, PromptImage

MAX_IMAGES = 64
# Tokenizing can take quadratic time. So a long text is first counted in slices, and refused once
# it has this many tokens and twice the context.
MAX_TOKENIZED_TOKENS = 2**18
SLICE_CHARS = 2**14
# The context that a truncated infill prompt leaves for the reply, if the request sets no limit.
INFILL_REPLY_TOKENS = 256


class TokenizedPrompt(NamedTuple):
    tokens: list[int]
    # By the position of each one's first placeholder token.
    images: dict[int, ImageChunk]

    @property
    def num_cells(self) -> int:
        return len(self.tokens) + sum(
            chunk.num_cells - chunk.num_positions for chunk in self.images.values()
        )

    def tokens_by_cell(self) -> list[int]:
        """Return the tokens with one placeholder for each KV cell of an image."""
        tokens = self.tokens[:]
        for position, chunk in reversed(self.images.items()):
            tokens[position : position + chunk.num_positions] = [tokens[position]] * chunk.num_cells
        return tokens


def pool_name(task: Task) -> str:
    """Name the thread pool for a task, so that slow images and grammars do not hold up others."""
    parts = task.parts if isinstance(task, Job | Tokenize) else []
    kind = "image" if any(isinstance(part, PromptImage) for part in parts) else "text"
    if isinstance(task, Job) and task.grammar:
        return f"{kind} with a {'large' if is_large(task.grammar) else 'small'} grammar"
    return kind


def build_sequence(model: LoadedModel, job: Job) -> tuple[Sequence, Accepted]:
    """Validate and tokenize a job. Returns its sequence, and the report that accepts it."""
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
    model.vocabulary.check_ids([*job.tokens, *job.logit_bias, *job.stop_tokens])
    tokens, truncated, healer = job.tokens, False, None
    if job.infill:
        tokens, truncated = _tokenize_infill(model, job, job.infill)
        # A grammar constrains the reply's first byte, but healing starts it with prompt text.
        if not job.grammar:
            tokens, healer = heal(model.vocabulary, tokens, cursor_line(job.infill))
    if job.parts:
        prompt = _tokenize(model, job.parts, add_special=True, ctx=job.ctx)
    else:
        prompt = TokenizedPrompt(tokens, {})
    if job.prefill_only and prompt.tokens and prompt.tokens[-1] < 0:
        # The last token is never computed, so any will do after an image.
        prompt.tokens.append(0)
    if not prompt.tokens or prompt.tokens[-1] < 0:
        raise InvalidRequest("the prompt has no text to go on from", "give it some text")
    max_reply_tokens = (job.ctx or model.plan.ctx) - prompt.num_cells
    if max_reply_tokens < 1:
        raise _overflow_error(model, job.ctx, prompt.num_cells)
    sequence = Sequence(
        job, prompt.tokens, model.vocabulary, max_reply_tokens, prompt.images, healer
    )
    notices = []
    if model.projector and prompt.images and not job.prefill_only:
        notices = model.projector.take_notices()
    return sequence, Accepted(job.id, prompt.num_cells, tuple(notices), truncated)


def run_task(
    model: LoadedModel, task: OneShotTask, cancelled: Event
) -> Tokens | Embeddings | Scores | str:
    """Run a task that needs no scheduler, and return its result."""
    match task:
        case Tokenize():
            tokens = _tokenize(model, task.parts, task.add_special).tokens_by_cell()
            # An embedding's input ends with closing tokens such as [SEP]. A prompt does not.
            is_embedding_input = task.add_special and model.embedder
            return Tokens(
                tokens + model.vocabulary.closing_tokens() if is_embedding_input else tokens
            )
        case Detokenize():
            model.vocabulary.check_ids(task.tokens)
            return model.vocabulary.decode(task.tokens)
        case Embed():
            return embed(model, task, cancelled)
        case Rerank():
            return rerank(model, task, cancelled)


def _tokenize_infill(model: LoadedModel, job: Job, infill: Infill) -> InfillPrompt:
    if not (fim := model.vocabulary.fim()):
        raise InvalidRequest(
            f"{model.name} has no fill-in-the-middle tokens, so it cannot use a suffix",
            "use a code model such as qwen2.5-coder:1.5b-base, or send no suffix",
        )
    texts = [infill.prefix, infill.suffix, *(each.filename + each.text for each in infill.snippets)]
    _check_size(model, job.ctx, "\n".join(texts))
    ctx = job.ctx or model.plan.ctx
    reply_tokens = min(ctx // 4, job.max_tokens or INFILL_REPLY_TOKENS)
    return infill_prompt(model.vocabulary, fim, infill, ctx - reply_tokens)


def _tokenize(
    model: LoadedModel, parts: list[Part], add_special: bool, ctx: int | None = None
) -> TokenizedPrompt:
    if (num_images := sum(isinstance(part, PromptImage) for part in parts)) > MAX_IMAGES:
        raise InvalidRequest(
            f"there are {num_images} images, and the limit is {MAX_IMAGES}", "send fewer"
        )
    _check_size(
        model, ctx, "".join(part.text for part in parts if not isinstance(part, PromptImage))
    )
    vocabulary = model.vocabulary
    tokens: list[int] = []
    images: dict[int, ImageChunk] = {}
    for _, group in groupby(parts, key=lambda part: isinstance(part, PromptImage)):
        run = list(group)
        text = vocabulary.tokenize_prompt(
            [part for part in run if not isinstance(part, PromptImage)]
        )
        tokens += vocabulary.with_bos(text) if add_special and not tokens else text
        for image in (part for part in run if isinstance(part, PromptImage)):
            if not model.projector:
                raise InvalidRequest(
                    f"{model.name} cannot see images",
                    "use a vision model such as smolvlm, or name a projector with --mmproj",
                )
            for item in model.projector.get().tokenize(image.data):
                if isinstance(item, int):
                    tokens.append(item)
                else:
                    images[len(tokens)] = item
                    tokens += [item.token] * item.num_positions
            # Each image holds its pixels until it is prefilled.
            if (num_cells := TokenizedPrompt(tokens, images).num_cells) > 2 * model.plan.ctx:
                raise _overflow_error(model, ctx, num_cells, "over ")
    return TokenizedPrompt(tokens, images)


def _check_size(model: LoadedModel, ctx: int | None, text: str) -> None:
    """Refuse a text that is far too long, without tokenizing all of it."""
    limit, count = max(MAX_TOKENIZED_TOKENS, 2 * model.plan.ctx), 0
    if len(text.encode()) <= limit:
        return
    for end in range(SLICE_CHARS, len(text) + SLICE_CHARS, SLICE_CHARS):
        count += len(model.vocabulary.tokenize(text[end - SLICE_CHARS : end], special=True))
        if count > limit:
            raise _overflow_error(model, ctx, count * len(text) // min(end, len(text)), "about ")


def _overflow_error(
    model: LoadedModel, ctx: int | None, num_tokens: int, qualifier: str = ""
) -> ContextOverflow:
    """Build the error for a prompt that is too long. `ctx` is the caller's own limit, if any."""
    limited = "this request's ctx leaves" if ctx else f"{model.name} is loaded with"
    problem = (
        f"the prompt has {qualifier}{num_tokens:,} tokens, but {limited} room for "
        f"{ctx or model.plan.ctx:,}, the reply included"
    )
    if num_tokens >= model.trained_ctx:
        hint = (
            f"shorten the input, or use a model trained for more than {model.trained_ctx:,} tokens"
        )
    else:
        larger = min(model.trained_ctx, 1 << (num_tokens + 256).bit_length())
        hint = f"pass --ctx {larger}, or shorten the input"
    return ContextOverflow(problem, hint, num_tokens, ctx or model.plan.ctx)
