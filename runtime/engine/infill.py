"""The prompt that asks a model to fill a gap, made of its own fill-in-the-middle (FIM) tokens.

    [REPO name (SEP file snippet)... SEP file] PRE lines above SUF suffix MID start of the line

The cursor's line comes last, as a middle that the model has already begun. A keystroke then
changes only the end of the prompt, and the suffix stays in the cache.
"""

from typing import NamedTuple

from fireside.runtime.core.requests import Infill, Snippet
from fireside.runtime.llama.vocabulary import FimTokens, Vocabulary

# The names that llama-server gives the repository and the open file, which editors do not send.
REPOSITORY, OPEN_FILE = "myproject\n", "filename\n"
# Precedes a snippet, for a model with no token to separate files.
SNIPPET_HEADING = "\n\n--- snippet ---\n\n"
# The cursor's line is rounded up to this many tokens, so that typing seldom moves the point of
# truncation, which would spoil the prefix cache.
LINE_ROUNDING_TOKENS = 64


class InfillPrompt(NamedTuple):
    tokens: list[int]
    truncated: bool


def cursor_line(infill: Infill) -> str:
    """The start of the cursor's line, in which the prompt ends."""
    return infill.prefix.rpartition("\n")[2]


def infill_prompt(
    vocabulary: Vocabulary, fim: FimTokens, infill: Infill, max_tokens: int
) -> InfillPrompt:
    """Build the prompt. `infill.truncate` drops the text farthest from the cursor to fit."""
    line = cursor_line(infill)
    prefix = vocabulary.tokenize_literal(infill.prefix.removesuffix(line))
    suffix, middle = (
        vocabulary.tokenize_literal(text, spaced=False) for text in (infill.suffix, line)
    )
    snippets = [_snippet_tokens(vocabulary, fim, snippet) for snippet in infill.snippets]
    opening = _heading(vocabulary, fim.repository, REPOSITORY)
    open_file = _heading(vocabulary, fim.separator, OPEN_FILE)

    def assemble(snippets: list[list[int]], prefix: list[int], suffix: list[int]) -> list[int]:
        others = [token for snippet in snippets for token in snippet]
        context = opening + others + open_file if others else []
        return vocabulary.with_bos([*context, fim.prefix, *prefix, fim.suffix, *suffix, fim.middle])

    untruncated = assemble(snippets, prefix, suffix) + middle
    if not infill.truncate or len(untruncated) <= max_tokens:
        return InfillPrompt(untruncated, False)
    budget = (
        max_tokens
        - len(assemble([], [], []))
        - (len(middle) // LINE_ROUNDING_TOKENS + 1) * LINE_ROUNDING_TOKENS
    )
    # The suffix is guaranteed a quarter of the budget, and the prefix the rest.
    suffix = suffix[: max(0, budget // 4, budget - len(prefix))]
    prefix = prefix[max(0, len(prefix) + len(suffix) - budget) :]
    budget -= len(prefix + suffix + opening + open_file)
    first = len(snippets)
    while first and (budget := budget - len(snippets[first - 1])) >= 0:
        first -= 1
    return InfillPrompt(assemble(snippets[first:], prefix, suffix) + middle, True)


def _snippet_tokens(vocabulary: Vocabulary, fim: FimTokens, snippet: Snippet) -> list[int]:
    heading = _heading(vocabulary, fim.separator, f"{snippet.filename or 'tmp'}\n")
    return (heading or vocabulary.tokenize_literal(SNIPPET_HEADING)) + vocabulary.tokenize_literal(
        snippet.text
    )


def _heading(vocabulary: Vocabulary, marker: int | None, name: str) -> list[int]:
    return [] if marker is None else [marker, *vocabulary.tokenize_literal(name)]
