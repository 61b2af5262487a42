"""Score a list of choices by the probability that the model answers with each.

Masking one token at a time would pick the likeliest first token, and count "The" for "Thermal".
So whole answers are scored, in any tokenization, by a best-first search over likely branches.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fireside.runtime.engine.sampling.logit_probe import LogitProbe
from fireside.runtime.engine.sampling.sampler import log_softmax, top_tokens
from fireside.runtime.llama.backend import Logits

# A branch is dropped if it is less likely than this, relative to the best choice so far.
MIN_RELATIVE_LOGPROB = math.log(0.002)
# How many branches are followed to their end, each at one step a token.
MAX_BRANCHES = 8
# The rest of a row is sorted only if none of this many top tokens continues a choice.
NUM_TOP_TOKENS = 256


class Branch(NamedTuple):
    # The negative log probability, so that the likeliest branch sorts first.
    cost: float
    tokens: list[int]
    text: bytes


class ChoiceScorer:
    def __init__(self, choices: list[str], piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        # Models capitalise an answer. A choice's own spelling wins over another's variant.
        variants = {
            variant: choice
            for choice in choices
            for variant in (choice.lower(), choice.capitalize(), choice[:1].upper() + choice[1:])
        }
        by_spelling = variants | {choice: choice for choice in choices}
        self._by_spelling = {text.encode(): choice for text, choice in by_spelling.items()}
        self._spellings = sorted(self._by_spelling)

    def logprobs(self, row: Logits, max_tokens: int) -> LogitProbe[dict[str, float]]:
        """Return each likely choice's log probability, normalized over the choices.

        `row` has the logits of the answer's first token.
        """
        # Each choice's log probability, summed over the tokenizations found so far.
        scores: dict[str, float] = {}
        frontier: list[Branch] = []

        def is_likely(branch: Branch) -> bool:
            return -branch.cost > max(scores.values(), default=-math.inf) + MIN_RELATIVE_LOGPROB

        branch, num_followed = Branch(0.0, [], b""), 1
        while True:
            unfinished = []
            for child, choice in self._children(branch, log_softmax(row), max_tokens):
                if choice is None:
                    unfinished.append(child)
                else:
                    scores[choice] = np.logaddexp(scores.get(choice, -math.inf), -child.cost)
            for child in unfinished[1:]:
                heapq.heappush(frontier, child)
            if unfinished and is_likely(unfinished[0]):
                branch = unfinished[0]
            elif (
                frontier and is_likely(frontier[0]) and (num_followed < MAX_BRANCHES or not scores)
            ):
                branch, num_followed = heapq.heappop(frontier), num_followed + 1
            else:
                total = np.logaddexp.reduce([-math.inf, *scores.values()])
                return {choice: float(logprob - total) for choice, logprob in scores.items()}
            row = yield branch.tokens

    def _children(
        self, branch: Branch, logprobs: Logits, max_tokens: int
    ) -> Iterator[tuple[Branch, str | None]]:
        """Yield a branch's likely extensions, the best first, with the choice that each settles."""
        # The total log probability of the tokens that continue some choice.
        continue_logprob = -math.inf
        for count, token in enumerate(_tokens_by_probability(logprobs)):
            logprob = float(logprobs[token])
            if math.isnan(logprob) or logprob < continue_logprob + 2 * MIN_RELATIVE_LOGPROB:
                break
            if count >= NUM_TOP_TOKENS and continue_logprob > -math.inf:
                break
            piece = self._piece(token)
            text = branch.text + piece
            if not branch.text and not self._starting_with(text):
                text = piece.lstrip(b" ")
            if text == branch.text or not (spellings := self._starting_with(text)):
                continue
            continue_logprob = np.logaddexp(continue_logprob, logprob)
            child = Branch(branch.cost - logprob, [*branch.tokens, token], text)
            is_last = spellings == [text] or len(child.tokens) >= max_tokens
            yield child, self._by_spelling[spellings[0]] if is_last else None
        # A choice that is a prefix of another gets all the probability of not continuing.
        if branch.text in self._by_spelling:
            stop_logprob = math.log(max(-math.expm1(continue_logprob), 1e-9))
            yield branch._replace(cost=branch.cost - stop_logprob), self._by_spelling[branch.text]

    def _starting_with(self, text: bytes) -> list[bytes]:
        """Return the first two spellings that start with `text`."""
        first = bisect_left(self._spellings, text)
        return [each for each in self._spellings[first : first + 2] if each.startswith(text)]


def _tokens_by_probability(logprobs: Logits) -> Iterator[int]:
    best = top_tokens(logprobs[None], NUM_TOP_TOKENS)[0][0].tolist()
    yield from best
    yield from (-logprobs).argsort(kind="stable")[len(best) :].tolist()
