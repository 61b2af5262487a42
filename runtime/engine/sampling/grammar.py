"""A request's grammar, compiled and stepped by llguidance within limits on its cost."""

import functools
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypeVar

import llguidance
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.engine.sampling import grammar_trial
from fireside.runtime.engine.sampling.grammar_trial import LIMITS, TRIAL_SECONDS, translate
from fireside.templates.prompt import MAX_GRAMMAR, Grammar

# Compiling can take quadratic time and cannot be interrupted. A grammar longer than this is first
# tried in a process of its own, which can be killed.
LARGE = 1 << 12
# Every stream waits for a grammar's step, so one that takes this much CPU time ends its request.
MAX_STEP_SECONDS = 0.25

Result = TypeVar("Result")


class Matcher:
    """How far an answer has come in its grammar."""

    def __init__(self, grammar: Grammar, tokenizer: Callable[[], llguidance.LLTokenizer]) -> None:
        self._kind, self._strict = grammar.kind, grammar.strict
        check_size(grammar)
        whole = Grammar(grammar.kind, grammar.source)
        try:
            source = _tried(whole) if is_large(grammar) else translate(whole)
        except ValueError as error:
            raise self._invalid(str(error)) from None
        self._matcher = llguidance.LLMatcher(tokenizer(), source, log_level=0, limits=LIMITS)
        if self._matcher.is_error():
            raise self._invalid(self._matcher.get_error())
        if grammar.begun:
            self._go_on_from(tokenizer().greedy_tokenize(grammar.begun))

    def _go_on_from(self, tokens: list[int]) -> None:
        if self._matcher.validate_tokens(tokens) == len(tokens):
            self._matcher.consume_tokens(tokens)
        # Any other grammar may be meant to start after the text, as choices after "Answer:" are.
        elif self._kind == "schema":
            raise InvalidRequest(
                "the assistant's last message starts JSON that does not fit the schema",
                "correct that message, or leave it out",
            )

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def forbidden(self, vocabulary_size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._step(self._matcher.compute_bitmask), np.uint8)
        return np.unpackbits(~bits, count=vocabulary_size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        self._step(lambda: self._matcher.consume_token(token))

    def jump_forward(self) -> list[int]:
        """Take the tokens that the grammar leaves no choice about."""
        forced = self._step(self._matcher.compute_ff_tokens)
        return forced[: self._step(lambda: self._matcher.try_consume_tokens(forced))]

    def _step(self, call: Callable[[], Result]) -> Result:
        began = time.thread_time()
        result = call()
        # A matcher in error allows only end tokens, which would look like a clean finish.
        if self._matcher.is_error():
            raise InvalidRequest(
                f"the grammar failed during the reply: {_one_line(self._matcher.get_error())}",
                "simplify the schema or grammar",
            )
        if time.thread_time() - began > MAX_STEP_SECONDS:
            raise _too_costly(self._kind, f"one token takes over {MAX_STEP_SECONDS} s to check")
        return result

    def _invalid(self, problem: str) -> InvalidRequest:
        hint = "correct it"
        if self._strict:
            hint += ", or turn `strict` off to have what cannot be enforced left out"
        return InvalidRequest(f"the {self._kind} is not valid: {_one_line(problem)}", hint)


def check_size(grammar: Grammar) -> None:
    if len(grammar.source) > MAX_GRAMMAR:
        subject = "list of choices" if grammar.kind == "choices" else grammar.kind
        raise InvalidRequest(
            f"the {subject} has {len(grammar.source):,} characters, "
            f"and the limit is {MAX_GRAMMAR:,}",
            "make it smaller",
        )


def is_large(grammar: Grammar) -> bool:
    return len(grammar.source) > LARGE


# An agent or a batch sends the same grammar with every request.
@functools.lru_cache(8)
def _tried(grammar: Grammar) -> str:
    """`translate`, once a trial has shown that the grammar compiles in time."""
    command = [sys.executable, "-P", "-m", grammar_trial.__name__, grammar.kind]
    trial = subprocess.run(command, input=grammar.source.encode(), capture_output=True)
    if trial.returncode < 0:
        raise _too_costly(grammar.kind, f"it takes over {TRIAL_SECONDS} s to compile")
    if trial.returncode:
        raise ValueError(trial.stderr.decode(errors="replace"))
    return trial.stdout.decode()


def _too_costly(kind: str, reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"the {kind} is too costly: {reason}", "give it fewer alternatives, rules or properties"
    )


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip()[:500]
