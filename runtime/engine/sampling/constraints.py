"""What a reply may or must say next: the end of its thought, and the shape of its answer."""

import codecs
import json
import math
from collections.abc import Callable
from typing import Protocol

import llguidance
import numpy as np

from fireside.runtime.engine.sampling.choices import Choices
from fireside.runtime.engine.sampling.grammar import Matcher, check_size
from fireside.runtime.engine.sampling.lookahead import Lookahead
from fireside.runtime.engine.sampling.thinking import (
    MAX_DELAY_TOKENS,
    ThinkingLimits,
    answer_tokens,
    closing,
)
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.llama.backend import Logits
from fireside.templates.dialects import ThoughtStyle
from fireside.templates.events import Text, ThinkingCut
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Thought

# After a thought, the reply may not end for this many tokens, unless its answer has begun.
MAX_BLANK_TOKENS = 8


class ReplyVocabulary(Protocol):
    # Tokens that end a reply, and tokens that the model's makers ban.
    ends: frozenset[int]
    banned: list[int]
    special: frozenset[int]

    def piece(self, token: int) -> bytes: ...

    def encode(self, text: str) -> list[int]:
        """Tokens for text in the middle of a reply, with special tokens parsed."""

    def literal(self, text: str, *, spaced: bool = True) -> list[int]:
        """Tokens for a user's text, in which none is special."""

    def grammar_tokenizer(self) -> llguidance.LLTokenizer: ...


class Constraints:
    """Where the thought starts and ends is for the reply's parser to say, here as in the server.

    Methods that return tokens force them: the sequence adds them to the reply as they are.
    """

    def __init__(self, job: Job, vocabulary: ReplyVocabulary, max_tokens: int) -> None:
        """`max_tokens` is the most that the job and the context allow the reply."""
        self._unreported_cut: ThinkingCut | None = None
        # That of the answer among the job's choices, once it is chosen.
        self.probability: float | None = None
        self._vocabulary = vocabulary
        self._room = max_tokens
        self._room_limit: ThinkingCut = "max_tokens" if job.max_tokens == max_tokens else "context"
        self._thought = thought = job.thought or Thought(ThoughtStyle("", "", ""))
        self._opener = vocabulary.encode(thought.style.opener)
        self._may_think = thought.allowed and job.think_budget != 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._delay_tokens = self._blank_tokens = 0
        # None once the answer has begun, when there is nothing more to watch for.
        self._parser: ReplyParser | None = None
        self._closing_token: int | None = None
        closing_tokens = 0
        if job.thought:
            closer = vocabulary.encode(thought.style.closer)
            if len(closer) == 1 and closer[0] in vocabulary.special:
                self._closing_token = closer[0]
            self._parser = ReplyParser.of_thought(thought, self._closing_token is not None)
            closing_tokens = len(vocabulary.encode(closing(thought, "word")))
        self._limits = ThinkingLimits(job, thought, closing_tokens + answer_tokens(max_tokens))

        self._matcher: Matcher | None = None
        self._choices: Choices | None = None
        self._greedy = bool(job.grammar and job.grammar.greedy)
        if job.grammar and job.grammar.kind == "choices":
            check_size(job.grammar)
            self._choices = Choices(json.loads(job.grammar.source), vocabulary.piece)
        elif job.grammar:
            self._matcher = Matcher(job.grammar, vocabulary.grammar_tokenizer)
        # A forced token has no logits, so nothing is forced when probabilities are wanted.
        self._jumps_forward = job.logprobs is None

    @property
    def watches(self) -> bool:
        """Whether tokens still matter here. Once the answer has begun, only a grammar cares."""
        return self._parser is not None or self._matcher is not None

    @property
    def restricts(self) -> bool:
        """Whether `restrict` may change the next row."""
        return not self._thinking and (bool(self._matcher) or self._awaits_answer)

    @property
    def greedy(self) -> bool:
        """Whether the next token is to be the likeliest, whatever the temperature."""
        return self._greedy and not self._thinking

    @property
    def complete(self) -> bool:
        """Whether the answer's shape allows nothing more."""
        matched = not self._parser and bool(self._matcher and self._matcher.complete)
        return matched or self.probability is not None

    def end_thought(self) -> None:
        """Close the thought at the next token, as its user has asked."""
        self._limits.requested = "user"

    def take_cut(self) -> ThinkingCut | None:
        """Why the thought was cut, if it was since this was last asked."""
        reason, self._unreported_cut = self._unreported_cut, None
        return reason

    def restrict(self, row: Logits) -> None:
        """Rule out, in place, the tokens that may not come next."""
        if self._thinking:
            return
        if self._matcher:
            forbidden = self._matcher.forbidden(len(row))
            if self._parser:
                # A thought may still come before the answer.
                forbidden[self._opener[:1]] = False
            np.putmask(row, forbidden, -np.inf)
        elif self._awaits_answer:
            # An unwanted first thought is closed instead: banned, it would go on without markers.
            if len(self._opener) == 1:
                row[self._opener] = -np.inf
            if self._blank_tokens < MAX_BLANK_TOKENS and not self._thought_ends_in_call():
                row[list(self._vocabulary.ends)] = -np.inf

    def begin(self) -> list[int]:
        """The tokens that must open the reply."""
        if self._is_bound and not (self._may_think or self._thinking):
            self._parser = None
        return self._forced()

    def instead_of(self, token: int) -> list[int]:
        """The tokens that replace a sampled one with which the model leaves its thought, if any."""
        if not (self._parser and self._thinking):
            return []
        thought, closer = self._thought, self._thought.style.closer
        if token in self._vocabulary.ends:
            if not self._is_bound and self._thought_ends_in_call():
                return []
            said = self._limits.tail
            spacing = thought.before_closer if said.strip() else thought.when_empty
            spacing = spacing.removeprefix(said[len(said.rstrip()) :])
            return self._close(spacing + closer + thought.bridge) + self._forced()
        if not self._is_bound or self._closing_token not in (None, token):
            return []
        # The token that completes the closer may hold more, which the grammar has not seen.
        unread = self._parser.unread
        text = unread + self._vocabulary.piece(token).decode(errors="replace")
        if closer not in text:
            return []
        up_to_closer = text[len(unread) : text.index(closer) + len(closer)]
        return self._close(up_to_closer + thought.bridge) + self._forced()

    def accept(self, token: int) -> list[int]:
        """Note a sampled token, and return the tokens that must follow it."""
        forced: list[int] = []
        if self._thinking or not self._is_bound:
            self._blank_tokens += self._awaits_answer
            self._parse([token])
        elif self._parser and [token] == self._opener[:1]:
            forced = self._opener[1:]
            self._parse(self._opener)
        elif self._matcher:
            self._parser = None
            self._matcher.accept(token)
        return forced + self._forced()

    def lookahead(self, sample: Callable[[Logits], int]) -> Lookahead[list[int]] | None:
        """What must be tried before the reply can go on, if anything. It gives tokens to force."""
        if self._choices and not self._thinking:
            return self._choose(self._choices, sample)
        return None

    @property
    def _is_bound(self) -> bool:
        return self._matcher is not None or self._choices is not None

    @property
    def _thinking(self) -> bool:
        return self._parser is not None and self._parser.thinking

    @property
    def _awaits_answer(self) -> bool:
        """Whether a thought has ended, and no answer has begun."""
        return self._parser is not None and self._parser.thought_over and not self._thinking

    def _thought_ends_in_call(self) -> bool:
        form = self._thought.calls
        return bool(form and self._parser and self._parser.thought_ends_in_call(form))

    def _choose(self, choices: Choices, sample: Callable[[Logits], int]) -> Lookahead[list[int]]:
        row = yield []
        if self._parser and [row.argmax()] == self._opener[:1]:
            return self._opener[:1] + self.accept(self._opener[0])
        logprobs = yield from choices.logprobs(row, self._room)
        scores = np.array([*logprobs.values()], np.float32)
        choice = [*logprobs][int(scores.argmax()) if self._greedy else sample(scores)]
        self.probability = math.exp(logprobs[choice])
        return self._vocabulary.literal(choice, spaced=False)

    def _parse(self, tokens: list[int]) -> None:
        for token in tokens:
            if not self._parser:
                return
            self._room -= 1
            text = self._decoder.decode(self._vocabulary.piece(token))
            if self._thinking:
                self._limits.add(token, text)
            events = self._parser.feed(text, token in self._vocabulary.special)
            if any(isinstance(event, Text) for event in events):
                self._parser = None

    def _close(self, text: str) -> list[int]:
        tokens = self._vocabulary.encode(text)
        self._parse(tokens)
        if self._is_bound:
            self._parser = None
        return tokens

    def _forced(self) -> list[int]:
        """The end of a thought that has met a limit, and whatever the grammar forces."""
        forced = self._cut() if self._thinking else []
        if self._matcher and not self._parser and self._jumps_forward:
            forced += self._matcher.jump_forward()
        return forced

    def _cut(self) -> list[int]:
        assert self._parser
        said = self._limits.tail
        if not self._thought.allowed:
            return self._close(closing(self._thought, said))
        if not (reason := self._limits.reason(self._room, self._room_limit)):
            return []
        is_midway = self._decoder.getstate()[0] or self._parser.unread or said.endswith(" ")
        if is_midway and self._delay_tokens < MAX_DELAY_TOKENS:
            self._delay_tokens += 1
            return []
        self._unreported_cut = reason
        return self._close(closing(self._thought, said))
