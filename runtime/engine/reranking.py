"""Score documents against a query, with each pair laid out as the reranker was trained."""

import re
from collections.abc import Callable
from threading import Event
from typing import NamedTuple

import numpy as np

from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.requests import RerankRequest, Scores
from fireside.runtime.engine.embedding import refused_input_error, too_long_error
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.ipc.messages import Rerank
from fireside.runtime.llama.embedder import TokenizedInput
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.templates.prompt import Rendered, Verbatim

# The architectures whose graph ends in a softmax over "yes" and "no". The others give one logit.
PROBABILITY_ARCHITECTURES = ("qwen3", "qwen3vl")
# The placeholders in a `rerank` template. In Qwen3's, the instruction is the text after its label.
PLACEHOLDERS = re.compile(r"(\{query\}|\{document\}|(?<=<Instruct>: ).+)")


class Pair(NamedTuple):
    before: list[int]
    document: list[int]
    after: list[int]


def rerank(model: LoadedModel, task: Rerank, cancelled: Event) -> Scores:
    if not model.embedder or not model.reranks:
        raise InvalidRequest(
            f"{model.name} is not a reranker", "try one: fireside pull minilm-reranker"
        )
    is_probability = model.header.architecture in PROBABILITY_ARCHITECTURES
    if not is_probability and model.embedder.width > 1:
        raise InvalidRequest(
            f"{model.name} is a classifier with {model.embedder.width} labels, not a reranker",
            "use a cross-encoder that gives one score, such as minilm-reranker",
        )
    request, ctx = task.request, task.ctx or model.plan.ctx
    if not request.query.strip():
        raise InvalidRequest("the query is empty", "say what the documents should answer")
    tokenize_pair = _pair_tokenizer(model, request)
    if (num_tokens := sum(map(len, tokenize_pair("")))) >= ctx:
        raise ContextOverflow(
            f"the query takes {num_tokens:,} tokens, "
            f"and the model has room for {ctx:,} with a document",
            "shorten the query",
            num_tokens,
            ctx,
        )
    inputs = []
    for number, document in enumerate(request.documents, 1):
        name = f"document {number}" if len(request.documents) > 1 else "the document"
        try:
            before, tokens, after = tokenize_pair(document)
        except InvalidRequest as error:
            raise refused_input_error(name, error) from None
        capped, overhead = tokens[: request.document_tokens], len(before) + len(after)
        if overhead + len(capped) > ctx and not request.truncate:
            raise too_long_error(model, f"with the query, {name}", overhead + len(capped), ctx)
        kept = capped[: ctx - overhead]
        inputs.append(
            TokenizedInput(before + kept + after, len(kept + after), len(kept) < len(tokens))
        )
    # In 32 bits, the sigmoid would round the best documents' scores to a tie.
    outputs = model.embedder.embed(inputs, cancelled)[:, 0].astype(np.float64)
    scores = outputs if is_probability else np.exp(-np.logaddexp(0, -outputs))
    return Scores(
        scores.tolist(),
        tokens=sum(len(item.tokens) for item in inputs),
        truncated=sum(item.truncated for item in inputs),
    )


def _pair_tokenizer(model: LoadedModel, request: RerankRequest) -> Callable[[str], Pair]:
    """Return a function that tokenizes a document together with the query."""
    vocabulary, template = model.vocabulary, model.header.rerank_template
    if request.instruction and "<Instruct>: " not in template:
        raise InvalidRequest(f"{model.name} takes no instruction", "leave it out")
    if template:
        return _template_pair_tokenizer(vocabulary, template, request)
    opening, between, closing = vocabulary.pair_separators()
    before = opening + vocabulary.tokenize_literal(request.query) + between
    return lambda document: Pair(before, vocabulary.tokenize_literal(document), closing)


def _template_pair_tokenizer(
    vocabulary: Vocabulary, template: str, request: RerankRequest
) -> Callable[[str], Pair]:
    def fill(source: str) -> list[Rendered | Verbatim]:
        parts: list[Rendered | Verbatim] = []
        for index, run in enumerate(PLACEHOLDERS.split(source)):
            value = request.query if run == "{query}" else request.instruction or run
            parts += vocabulary.escape_specials(value) if index % 2 else [Rendered(run)]
        return parts

    start, _, end = template.partition("{document}")
    leading_parts, after = fill(start), vocabulary.tokenize_prompt(fill(end))
    leading_tokens = vocabulary.tokenize_prompt(leading_parts)

    def tokenize_pair(document: str) -> Pair:
        # Tokenize as one text, since the document's first word takes in the space before it.
        tokens = vocabulary.tokenize_prompt(leading_parts + vocabulary.escape_specials(document))
        num_shared = next(
            (n for n, token in enumerate(leading_tokens) if tokens[n : n + 1] != [token]),
            len(leading_tokens),
        )
        return Pair(tokens[:num_shared], tokens[num_shared:], after)

    return tokenize_pair
