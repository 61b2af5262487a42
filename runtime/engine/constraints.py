"""What a reply may or must say next: the limits on its thought, and the grammar of its answer."""

import enum
import re
from typing import Any, Protocol

import llguidance
import numpy as np

from fireside.runtime.engine.backend import Logits
from fireside.runtime.engine.job import Job
from fireside.runtime.errors import InvalidRequest
from fireside.templates.prompt import Grammar, Thought

MAX_GRAMMAR_SIZE = 1 << 20
# Fixed spacing cannot run on for ever, and makes all between two values known in advance.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary(Protocol):
    # Tokens that end a reply, and tokens that the model's makers ban.
    ends: frozenset[int]
    banned: list[int]
    special: frozenset[int]

    def piece(self, token: int) -> bytes: ...

    def encode(self, text: str) -> list[int]:
        """Tokens for text in the middle of a reply, with special tokens parsed."""

    def grammar_tokenizer(self) -> llguidance.LLTokenizer: ...


class Stage(enum.Enum):
    # Nothing but white space, or the first letters of a thought's opener.
    START = enum.auto()
    THOUGHT = enum.auto()
    # The thought is over, and nothing but white space has followed.
    AFTER = enum.auto()
    ANSWER = enum.auto()


class Constraints:
    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._thought = thought = job.thought or Thought("", "")
        self._opener = vocabulary.encode(thought.opener)
        self._closer = vocabulary.encode(thought.closer)
        self._budget = job.think_budget if thought.allowed else 0
        self._stage = (
            Stage.THOUGHT if thought.open else Stage.START if job.thought else Stage.ANSWER
        )
        self._matcher = compile_grammar(job.grammar, vocabulary) if job.grammar else None
        # A skipped token has no logits, so there is no skipping when probabilities are wanted.
        self._skips = job.logprobs is None
        self._text = b""
        self._thought_tokens = 0

    @property
    def restricts(self) -> bool:
        """Whether `restrict` may change the next row."""
        if self._stage is Stage.THOUGHT:
            return self._matcher is not None
        return self._matcher is not None or self._bans_opener

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self._stage is Stage.ANSWER and bool(self._matcher and self._matcher.is_stopped())

    def restrict(self, row: Logits) -> None:
        """Rule out, in place, the tokens that may not come next."""
        if self._matcher and self._stage is Stage.THOUGHT:
            # An answer is owed, so the reply cannot end here.
            row[list(self._vocabulary.ends)] = -np.inf
        elif self._matcher:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
            forbidden = np.unpackbits(~bits, count=len(row), bitorder="little").view(bool)
            if self._stage is Stage.START and self._budget != 0:
                forbidden[self._opener[:1]] = False
            np.putmask(row, forbidden, -np.inf)
        elif self._bans_opener:
            row[self._opener] = -np.inf

    def begin(self) -> list[int]:
        """The tokens that must open the reply."""
        if self._matcher and self._stage is Stage.START and self._budget == 0:
            self._stage = Stage.ANSWER
        return self._known()

    def accept(self, token: int) -> list[int]:
        """Note a sampled token, and return the tokens that must follow it."""
        forced: list[int] = []
        if self._stage is Stage.THOUGHT:
            self._thought_tokens += 1
            if self._closes(token):
                forced = self._end_thought(self._thought.bridge if self._matcher else "")
        elif self._matcher and self._stage is Stage.START and [token] == self._opener[:1]:
            forced = self._opener[1:]
            self._stage = Stage.THOUGHT
        elif self._matcher:
            self._stage = Stage.ANSWER
            self._matcher.consume_token(token)
            self._check()
        elif self._stage is not Stage.ANSWER:
            self._watch_start(token)
        return forced + self._known()

    @property
    def _bans_opener(self) -> bool:
        """A second thought is banned. A first is closed instead, or it would go on untagged."""
        return self._stage is Stage.AFTER and len(self._opener) == 1

    def _watch_start(self, token: int) -> None:
        self._text = (self._text + self._vocabulary.piece(token)).lstrip()
        opener = self._thought.opener.strip().encode() if self._stage is Stage.START else b""
        if opener and self._text.startswith(opener):
            self._stage, self._text = Stage.THOUGHT, b""
        elif not opener.startswith(self._text):
            self._stage = Stage.ANSWER

    def _closes(self, token: int) -> bool:
        if len(self._closer) == 1 and self._closer[0] in self._vocabulary.special:
            return token == self._closer[0]
        closer = self._thought.closer.strip().encode()
        self._text = self._text[-len(closer) :] + self._vocabulary.piece(token)
        return closer in self._text

    def _end_thought(self, text: str) -> list[int]:
        self._stage, self._text = Stage.ANSWER if self._matcher else Stage.AFTER, b""
        return self._vocabulary.encode(text)

    def _known(self) -> list[int]:
        """The end of a thought that has used its budget, and whatever the grammar dictates."""
        known: list[int] = []
        spent = self._budget is not None and self._thought_tokens >= self._budget
        if self._stage is Stage.THOUGHT and spent:
            known = self._end_thought(self._thought.closer + self._thought.bridge)
        if self._matcher and self._stage is Stage.ANSWER and self._skips:
            dictated = self._matcher.compute_ff_tokens()
            known += dictated[: self._matcher.try_consume_tokens(dictated)]
            self._check()
        return known

    def _check(self) -> None:
        # A matcher in error allows only end tokens, which would look like a clean finish.
        if self._matcher and self._matcher.is_error():
            raise InvalidRequest(
                f"the grammar failed during the reply: {_one_line(self._matcher.get_error())}",
                "simplify the schema or grammar",
            )


def compile_grammar(grammar: Grammar, vocabulary: Vocabulary) -> llguidance.LLMatcher:
    if len(grammar.source) > MAX_GRAMMAR_SIZE:
        raise InvalidRequest(
            f"the {grammar.kind} has {len(grammar.source):,} characters, "
            f"and the limit is {MAX_GRAMMAR_SIZE:,}",
            "make it smaller",
        )
    try:
        if grammar.kind == "schema":
            source = llguidance.LLMatcher.grammar_from_json_schema(
                grammar.source, overrides=JSON_STYLE
            )
        else:
            source = llguidance.grammar_from("grammar", grammar.source)
    except Exception as error:  # The GBNF reader raises plain `Exception`s.
        problem = str(error)
    else:
        tokenizer = vocabulary.grammar_tokenizer()
        matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            return matcher
        problem = matcher.get_error()
    raise InvalidRequest(f"the {grammar.kind} is not valid: {_one_line(problem)}", "correct it")


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip()[:500]
