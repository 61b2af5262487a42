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
# Stands before a snippet, for a model with no token to separate files.
SNIPPET = "\n\n--- snippet ---\n\n"
# The cursor's line is counted in steps of this many tokens, so typing seldom moves a cut.
STEP = 64


class InfillPrompt(NamedTuple):
    tokens: list[int]
    truncated: bool


def cursor_line(infill: Infill) -> str:
    """The start of the cursor's line, in which the prompt ends."""
    return infill.prefix.rpartition("\n")[2]


def infill_prompt(
    vocabulary: Vocabulary, fim: FimTokens, infill: Infill, room: int
) -> InfillPrompt:
    """With `infill.truncate`, what lies farthest from the cursor is left out to fit `room`."""
    line = cursor_line(infill)
    prefix = vocabulary.literal(infill.prefix.removesuffix(line))
    suffix, middle = (vocabulary.literal(text, spaced=False) for text in (infill.suffix, line))
    snippets = [_snippet(vocabulary, fim, snippet) for snippet in infill.snippets]
    opening = _marked(vocabulary, fim.repository, REPOSITORY)
    open_file = _marked(vocabulary, fim.separator, OPEN_FILE)

    def joined(snippets: list[list[int]], prefix: list[int], suffix: list[int]) -> list[int]:
        others = [token for snippet in snippets for token in snippet]
        context = opening + others + open_file if others else []
        return vocabulary.with_bos([*context, fim.prefix, *prefix, fim.suffix, *suffix, fim.middle])

    whole = joined(snippets, prefix, suffix) + middle
    if not infill.truncate or len(whole) <= room:
        return InfillPrompt(whole, False)
    room -= len(joined([], [], [])) + (len(middle) // STEP + 1) * STEP
    # The suffix is sure of a quarter, and the prefix of the rest.
    suffix = suffix[: max(0, room // 4, room - len(prefix))]
    prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
    room -= len(prefix + suffix + opening + open_file)
    first = len(snippets)
    while first and (room := room - len(snippets[first - 1])) >= 0:
        first -= 1
    return InfillPrompt(joined(snippets[first:], prefix, suffix) + middle, True)


def _snippet(vocabulary: Vocabulary, fim: FimTokens, snippet: Snippet) -> list[int]:
    heading = _marked(vocabulary, fim.separator, f"{snippet.filename or 'tmp'}\n")
    return (heading or vocabulary.literal(SNIPPET)) + vocabulary.literal(snippet.text)


def _marked(vocabulary: Vocabulary, marker: int | None, name: str) -> list[int]:
    return [] if marker is None else [marker, *vocabulary.literal(name)]
