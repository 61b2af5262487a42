"""Validate and tokenize an embedding request's inputs, and compute their unit vectors."""

from threading import Event

import numpy as np

from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.requests import Embeddings
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.ipc.messages import Embed
from fireside.runtime.llama.embedder import TokenizedInput
from fireside.runtime.llama.vocabulary import Vocabulary

FOREIGN_IDS_HINT = (
    "send text: LangChain's OpenAIEmbeddings sends OpenAI's ids unless it is given "
    "check_embedding_ctx_length=False. This model's own ids come from /tokenize with add_special"
)


def embed(model: LoadedModel, task: Embed, cancelled: Event) -> Embeddings:
    if not model.embedder or model.reranks:
        kind = "a reranker, " if model.reranks else ""
        raise InvalidRequest(
            f"{model.name} is {kind}not an embedding model", "try one: fireside pull minilm"
        )
    inputs = [
        _encode_input(model, task, item, f"input {number}" if len(task.inputs) > 1 else "the input")
        for number, item in enumerate(task.inputs, 1)
    ]
    if (task.dimensions or 0) > model.embedder.width:
        raise InvalidRequest(f"`dimensions` is too large: the model has {model.embedder.width}")
    vectors = model.embedder.embed(inputs, cancelled)[:, : task.dimensions]
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return Embeddings(
        [vector.astype("<f4").tobytes() for vector in vectors],
        tokens=sum(len(item.tokens) for item in inputs),
        truncated=sum(item.truncated for item in inputs),
    )


def is_foreign(vocabulary: Vocabulary, tokens: list[int]) -> bool:
    """Whether ids plainly come from another model's tokenizer."""
    if max(tokens) >= vocabulary.size:
        return True
    if wrapper := vocabulary.tokenize("", special=False, wrap=True):
        return tokens[0] != wrapper[0] and tokens[-1] != wrapper[-1]
    # Another tokenizer's ids decode to gibberish, which this one tokenizes differently. Allow a few
    # differences, for control tokens and for the two ends of a slice of a longer text.
    distinct = set(tokens)
    lost = distinct - set(vocabulary.tokenize(vocabulary.decode(tokens), special=False))
    return len(lost) > 4 + len(distinct) // 100


def _encode_input(
    model: LoadedModel, task: Embed, item: str | list[int], name: str
) -> TokenizedInput:
    """Tokenize one input, and truncate it if allowed. `name` identifies it in errors."""
    vocabulary, ctx = model.vocabulary, task.ctx or model.plan.ctx
    if not item:
        raise InvalidRequest(f"{name} is empty", "give each input some text")
    try:
        if isinstance(item, str):
            tokens = vocabulary.tokenize(item, special=False, wrap=True)
        elif is_foreign(vocabulary, tokens := item):
            raise InvalidRequest(f"its token ids are not those of {model.name}", FOREIGN_IDS_HINT)
        vocabulary.check_ids(tokens)
    except InvalidRequest as error:
        raise refused_input_error(name, error) from None
    if not tokens:
        raise InvalidRequest(f"{name} is empty", "give each input some text")
    if len(tokens) <= ctx:
        return TokenizedInput(tokens)
    if not task.truncate:
        raise too_long_error(model, name, len(tokens), ctx)
    # The model was trained with its closing token in place.
    closing = tokens[-1:] if tokens[-1] in vocabulary.special else []
    return TokenizedInput(tokens[: ctx - len(closing)] + closing, truncated=True)


def refused_input_error(name: str, error: InvalidRequest) -> InvalidRequest:
    """Add to an error the name of the input that caused it."""
    return InvalidRequest(f"{name} is refused: {error.cause}", error.hint, private=error.private)


def too_long_error(model: LoadedModel, name: str, num_tokens: int, ctx: int) -> ContextOverflow:
    larger = min(model.trained_ctx, 1 << (num_tokens - 1).bit_length())
    return ContextOverflow(
        f"{name} has {num_tokens:,} tokens, but the model has room for {ctx:,}",
        'split it into smaller chunks, or send "truncate": true'
        + (f", or pass --ctx {larger}" if larger > ctx else ""),
        num_tokens,
        ctx,
    )
