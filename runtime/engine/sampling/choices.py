"""How likely the model is to give each of a list of answers.

Masking one token at a time would pick the likeliest first token, and count "The" for "Thermal".
So whole answers are scored, in any tokenization, by a search that follows only the likely ones.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fireside.runtime.engine.sampling.lookahead import Lookahead
from fireside.runtime.engine.sampling.sampler import likeliest, log_softmax
from fireside.runtime.llama.backend import Logits

# A branch is dropped if it is less likely than this, relative to what has been found.
MIN_RELATIVE_LOGPROB = math.log(0.002)
# How many branches are followed to their end, each at one step a token.
MAX_BRANCHES = 8
# A row's other tokens are sorted only if none of this many best ones spells a choice.
TOP_TOKENS = 256


class Branch(NamedTuple):
    # Negative, so that the likeliest branch sorts first.
    cost: float
    tokens: list[int]
    text: bytes


class Choices:
    def __init__(self, choices: list[str], piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        # Models capitalise an answer. A choice's own spelling wins over another's variant.
        variants = {
            variant: choice
            for choice in choices
            for variant in (choice.lower(), choice.capitalize(), choice[:1].upper() + choice[1:])
        }
        spelt = variants | {choice: choice for choice in choices}
        self._by_spelling = {text.encode(): choice for text, choice in spelt.items()}
        self._spellings = sorted(self._by_spelling)

    def logprobs(self, row: Logits, max_tokens: int) -> Lookahead[dict[str, float]]:
        """The log probability of each likely choice, given that one of the choices is said.

        `row` is that of the answer's first token.
        """
        found: dict[str, float] = {}
        waiting: list[Branch] = []

        def is_likely(branch: Branch) -> bool:
            return -branch.cost > max(found.values(), default=-math.inf) + MIN_RELATIVE_LOGPROB

        branch, followed = Branch(0.0, [], b""), 1
        while True:
            unfinished = []
            for child, choice in self._children(branch, log_softmax(row), max_tokens):
                if choice is None:
                    unfinished.append(child)
                else:
                    found[choice] = np.logaddexp(found.get(choice, -math.inf), -child.cost)
            for child in unfinished[1:]:
                heapq.heappush(waiting, child)
            if unfinished and is_likely(unfinished[0]):
                branch = unfinished[0]
            elif waiting and is_likely(waiting[0]) and (followed < MAX_BRANCHES or not found):
                branch, followed = heapq.heappop(waiting), followed + 1
            else:
                total = np.logaddexp.reduce([-math.inf, *found.values()])
                return {choice: float(logprob - total) for choice, logprob in found.items()}
            row = yield branch.tokens

    def _children(
        self, branch: Branch, logprobs: Logits, max_tokens: int
    ) -> Iterator[tuple[Branch, str | None]]:
        """The likely ways to go on, the likeliest first, each with the choice that it completes."""
        going_on = -math.inf
        for count, token in enumerate(_best_first(logprobs)):
            logprob = float(logprobs[token])
            if math.isnan(logprob) or logprob < going_on + 2 * MIN_RELATIVE_LOGPROB:
                break
            if count >= TOP_TOKENS and going_on > -math.inf:
                break
            piece = self._piece(token)
            text = branch.text + piece
            if not branch.text and not self._starting_with(text):
                text = piece.lstrip(b" ")
            if text == branch.text or not (spellings := self._starting_with(text)):
                continue
            going_on = np.logaddexp(going_on, logprob)
            child = Branch(branch.cost - logprob, [*branch.tokens, token], text)
            is_last = spellings == [text] or len(child.tokens) >= max_tokens
            yield child, self._by_spelling[spellings[0]] if is_last else None
        # A choice that another starts with gets all the probability of not going on.
        if branch.text in self._by_spelling:
            ending = math.log(max(-math.expm1(going_on), 1e-9))
            yield branch._replace(cost=branch.cost - ending), self._by_spelling[branch.text]

    def _starting_with(self, text: bytes) -> list[bytes]:
        """The first two spellings that start with `text`."""
        first = bisect_left(self._spellings, text)
        return [each for each in self._spellings[first : first + 2] if each.startswith(text)]


def _best_first(logprobs: Logits) -> Iterator[int]:
    best = likeliest(logprobs[None], TOP_TOKENS)[0][0].tolist()
    yield from best
    yield from (-logprobs).argsort(kind="stable")[len(best) :].tolist()
