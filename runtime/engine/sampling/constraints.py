"""What a reply may or must say next: the limits on its thought, and the grammar of its answer."""

import codecs
from typing import Protocol

import llguidance
import numpy as np

from fireside.runtime.engine.sampling.grammar import Matcher
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.llama.backend import Logits
from fireside.templates.events import Text
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Thought


class ReplyVocabulary(Protocol):
    # Tokens that end a reply, and tokens that the model's makers ban.
    ends: frozenset[int]
    banned: list[int]
    special: frozenset[int]

    def piece(self, token: int) -> bytes: ...

    def encode(self, text: str) -> list[int]:
        """Tokens for text in the middle of a reply, with special tokens parsed."""

    def grammar_tokenizer(self) -> llguidance.LLTokenizer: ...


class Constraints:
    """Where the thought starts and ends is for the reply's parser to say, here as in the server."""

    def __init__(self, job: Job, vocabulary: ReplyVocabulary) -> None:
        self._vocabulary = vocabulary
        self._thought = thought = job.thought or Thought("", "")
        self._opener = vocabulary.encode(thought.opener)
        self._budget = job.think_budget if thought.allowed else 0
        self._thought_tokens = 0
        # The model tried to end inside its thought, and has said nothing since.
        self._owes_answer = False
        self._matcher = Matcher(job.grammar, vocabulary.grammar_tokenizer) if job.grammar else None
        # A forced token has no logits, so nothing is forced when probabilities are wanted.
        self._jumps_forward = job.logprobs is None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # None once the answer has begun, when there is nothing more to watch for.
        self._parser: ReplyParser | None = None
        if job.thought:
            closer = vocabulary.encode(thought.closer)
            closing_token = len(closer) == 1 and closer[0] in vocabulary.special
            self._parser = ReplyParser.of_thought(thought, closing_token)

    @property
    def watches(self) -> bool:
        """Whether tokens still matter here. Once the answer has begun, only a grammar cares."""
        return self._parser is not None or self._matcher is not None or self._owes_answer

    @property
    def restricts(self) -> bool:
        """Whether `restrict` may change the next row."""
        return not self._thinking and (
            bool(self._matcher) or self._bans_opener or self._owes_answer
        )

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return not self._parser and bool(self._matcher and self._matcher.complete)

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
            return
        if self._bans_opener:
            row[self._opener] = -np.inf
        if self._owes_answer:
            row[list(self._vocabulary.ends)] = -np.inf

    def begin(self) -> list[int]:
        """The tokens that must open the reply."""
        if self._matcher and self._budget == 0 and not self._thinking:
            self._parser = None
        return self._forced()

    def instead_of_end(self) -> list[int]:
        """The tokens that replace an end token inside a thought, so that an answer follows.

        There are none where the reply may end: outside a thought, or after a call made in it.
        """
        if not (self._parser and self._thinking):
            return []
        form = self._thought.calls
        if form and not self._matcher and self._parser.thought_ends_in_call(form):
            return []
        self._budget, self._owes_answer = 0, True
        return self._forced()

    def accept(self, token: int) -> list[int]:
        """Note a sampled token, and return the tokens that must follow it."""
        forced: list[int] = []
        self._owes_answer = False
        if self._thinking:
            self._thought_tokens += 1
            self._parse([token])
            if self._matcher and not self._thinking:
                forced, self._parser = self._vocabulary.encode(self._thought.bridge), None
        elif not self._matcher:
            self._parse([token])
        elif self._parser and [token] == self._opener[:1]:
            forced = self._opener[1:]
            self._parse(self._opener)
        else:
            self._parser = None
            self._matcher.accept(token)
        return forced + self._forced()

    @property
    def _thinking(self) -> bool:
        return self._parser is not None and self._parser.thinking

    @property
    def _bans_opener(self) -> bool:
        """Whether a thought has just ended, so that a second must not start.

        An unwanted first thought is closed instead: banned, it would go on without its markers.
        """
        return self._parser is not None and self._parser.thought_over and len(self._opener) == 1

    def _parse(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._parser:
                text = self._decoder.decode(self._vocabulary.piece(token))
                events = self._parser.feed(text, token in self._vocabulary.special)
                if any(isinstance(event, Text) for event in events):
                    self._parser = None

    def _forced(self) -> list[int]:
        """The end of a thought that has used its budget, and whatever the grammar forces."""
        forced: list[int] = []
        if self._thinking and self._budget is not None and self._thought_tokens >= self._budget:
            forced = self._vocabulary.encode(self._thought.closer + self._thought.bridge)
            self._parse(forced)
            if self._matcher:
                self._parser = None
        if self._matcher and not self._parser and self._jumps_forward:
            forced += self._matcher.jump_forward()
        return forced
