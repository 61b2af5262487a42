"""Scoring documents for a query, each pair laid out as its model was trained."""

import re
from collections.abc import Callable
from threading import Event
from typing import NamedTuple

import numpy as np

from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.requests import RerankRequest, Scores
from fireside.runtime.engine.embedding import input_refused, too_long
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.ipc.messages import Rerank
from fireside.runtime.llama.embedder import Encoded
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.templates.prompt import Rendered, Verbatim

# The architectures whose graph ends in a softmax over "yes" and "no". The others give one logit.
GIVE_PROBABILITIES = ("qwen3", "qwen3vl")
# The places in a `rerank` template. Qwen3's has its task on a line after a label.
FIELDS = re.compile(r"(\{query\}|\{document\}|(?<=<Instruct>: ).+)")


class Pair(NamedTuple):
    before: list[int]
    document: list[int]
    after: list[int]


def rerank(model: LoadedModel, task: Rerank, cancelled: Event) -> Scores:
    if not model.embedder or not model.reranks:
        raise InvalidRequest(
            f"{model.name} is not a reranker", "try one: fireside pull minilm-reranker"
        )
    is_probability = model.header.architecture in GIVE_PROBABILITIES
    if not is_probability and model.embedder.width > 1:
        raise InvalidRequest(
            f"{model.name} is a classifier with {model.embedder.width} labels, not a reranker",
            "use a cross-encoder that gives one score, such as minilm-reranker",
        )
    request, ctx = task.request, task.ctx or model.plan.ctx
    if not request.query.strip():
        raise InvalidRequest("the query is empty", "say what the documents should answer")
    pair_of = _layout(model, request)
    if (size := sum(map(len, pair_of("")))) >= ctx:
        raise ContextOverflow(
            f"the query takes {size:,} tokens, and the model has room for {ctx:,} with a document",
            "shorten the query",
            size,
            ctx,
        )
    inputs = []
    for number, document in enumerate(request.documents, 1):
        name = f"document {number}" if len(request.documents) > 1 else "the document"
        try:
            before, tokens, after = pair_of(document)
        except InvalidRequest as error:
            raise input_refused(name, error) from None
        wanted, frame = tokens[: request.document_tokens], len(before) + len(after)
        if frame + len(wanted) > ctx and not request.truncate:
            raise too_long(model, f"with the query, {name}", frame + len(wanted), ctx)
        kept = wanted[: ctx - frame]
        inputs.append(Encoded(before + kept + after, len(kept + after), len(kept) < len(tokens)))
    # In 32 bits, the sigmoid would round the best documents' scores to a tie.
    outputs = model.embedder.pooled(inputs, cancelled)[:, 0].astype(np.float64)
    scores = outputs if is_probability else np.exp(-np.logaddexp(0, -outputs))
    return Scores(
        scores.tolist(),
        tokens=sum(len(item.tokens) for item in inputs),
        truncated=sum(item.truncated for item in inputs),
    )


def _layout(model: LoadedModel, request: RerankRequest) -> Callable[[str], Pair]:
    vocabulary, template = model.vocabulary, model.header.rerank_template
    if request.instruction and "<Instruct>: " not in template:
        raise InvalidRequest(f"{model.name} takes no instruction", "leave it out")
    if template:
        return _from_template(vocabulary, template, request)
    opening, between, closing = vocabulary.around_pair()
    before = opening + vocabulary.literal(request.query) + between
    return lambda document: Pair(before, vocabulary.literal(document), closing)


def _from_template(
    vocabulary: Vocabulary, template: str, request: RerankRequest
) -> Callable[[str], Pair]:
    def filled(source: str) -> list[Rendered | Verbatim]:
        parts: list[Rendered | Verbatim] = []
        for index, run in enumerate(FIELDS.split(source)):
            value = request.query if run == "{query}" else request.instruction or run
            parts += vocabulary.escaped(value) if index % 2 else [Rendered(run)]
        return parts

    start, _, end = template.partition("{document}")
    head, after = filled(start), vocabulary.prompt(filled(end))
    bare = vocabulary.prompt(head)

    def pair_of(document: str) -> Pair:
        # Tokenised as one text, since the document's first word takes in the space before it.
        tokens = vocabulary.prompt(head + vocabulary.escaped(document))
        shared = next(
            (n for n, token in enumerate(bare) if tokens[n : n + 1] != [token]), len(bare)
        )
        return Pair(tokens[:shared], tokens[shared:], after)

    return pair_of
