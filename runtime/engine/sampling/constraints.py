"""Constrained decoding: the tokens that a grammar, choices or a thought's end mask or force."""

import json
import math
from collections.abc import Callable

import numpy as np

from fireside.runtime.core.errors import EngineError
from fireside.runtime.engine.sampling.choices import ChoiceScorer
from fireside.runtime.engine.sampling.grammar import Matcher, check_size
from fireside.runtime.engine.sampling.logit_probe import LogitProbe
from fireside.runtime.engine.sampling.thought import ThoughtTracker
from fireside.runtime.engine.sampling.vocabulary import SamplingVocabulary
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.llama.backend import Logits
from fireside.templates.prompt import Grammar


class Constraints:
    """One sequence's constraints. A grammar applies to the answer, and not to the thought.

    Tokens that a method returns are forced: the caller must append them all to the sequence.
    """

    def __init__(self, job: Job, vocabulary: SamplingVocabulary, max_tokens: int) -> None:
        """`max_tokens` is the reply's limit, from the job and the context together."""
        self.stop_tokens = vocabulary.stop_tokens.union(job.stop_tokens)
        self.thought = ThoughtTracker(job, vocabulary, max_tokens)
        # The chosen answer's probability among the job's choices, once it is chosen.
        self.choice_probability: float | None = None
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens
        self._matcher: Matcher | None = None
        self._choices: ChoiceScorer | None = None
        if job.grammar and job.grammar.kind == "choices":
            check_size(job.grammar)
            self._choices = ChoiceScorer(_remaining_choices(job.grammar), vocabulary.piece)
        elif job.grammar:
            self._matcher = Matcher(job.grammar, vocabulary.grammar_tokenizer)
        self._has_grammar = job.grammar is not None
        self._greedy = bool(job.grammar and job.grammar.greedy)
        # A forced token has no logits, so jump-forward decoding is off if logprobs are requested.
        self._jumps_forward = job.logprobs is None
        # A grammar rejects a thought's opener, unless it allows free text and the opener is text.
        opener_is_text = vocabulary.special.isdisjoint(self.thought.opener)
        allows_opener = not job.grammar or (job.grammar.free_text and opener_is_text)
        self._grammar_rejects_opener = not allows_opener
        if self._grammar_rejects_opener and job.thought and not job.thought.allowed:
            self.thought.deactivate()

    @property
    def active(self) -> bool:
        """Whether `accept` must still see each token. In the answer, only a grammar needs that."""
        return self.thought.active or self._has_grammar

    @property
    def masks_logits(self) -> bool:
        """Whether `mask_logits` may change the next row."""
        return not self.thought.thinking and (self._has_grammar or self.thought.awaits_answer)

    @property
    def greedy(self) -> bool:
        """Whether the next token is to be the likeliest, whatever the temperature."""
        return self._greedy and not self.thought.thinking

    @property
    def complete(self) -> bool:
        """Whether the grammar or the choice allows no more tokens."""
        if self._matcher:
            return self._in_answer and self._matcher.is_complete
        return self.choice_probability is not None

    def mask_logits(self, row: Logits) -> None:
        """Mask the tokens that may not come next, in place."""
        thought, stop_tokens = self.thought, list(self.stop_tokens)
        if thought.thinking:
            return
        if thought.awaits_answer and not self._grammar_rejects_opener:
            # Only a second thought is masked. An unwanted first one is opened and closed at once,
            # since with its opener masked the model would think without markers.
            row[thought.reopening_tokens()] = -np.inf
        if self._matcher:
            forbidden = self._matcher.forbidden_mask(len(row))
            if thought.may_start:
                forbidden[thought.opener[:1]] = False
            # The reply may not stop before its answer, unless the grammar allows nothing else.
            if thought.awaits_answer and np.count_nonzero(~forbidden) > len(stop_tokens):
                forbidden[stop_tokens] = True
            np.putmask(row, forbidden, -np.inf)
        elif thought.awaits_answer and not thought.ends_in_call():
            row[stop_tokens] = -np.inf

    def forced_tokens(self) -> list[int]:
        """Return the tokens that close a thought at its limit, and those the grammar forces."""
        forced = self.thought.cut_if_due()
        if self._matcher and self._in_answer and self._jumps_forward:
            return forced + self.thought.feed(self._matcher.jump_forward())
        return forced

    def replacement_for(self, token: int) -> list[int]:
        """Return the tokens to force in place of a sampled one that ends the thought, if any."""
        thought, closing_tokens = self.thought, []
        if thought.thinking and token in self.stop_tokens:
            # A thought may end in a tool call, but not under a grammar, which has not checked it.
            if self._has_grammar or not thought.ends_in_call():
                closing_tokens = thought.close()
        elif thought.thinking and self._has_grammar:
            # The token that completes the closer may hold more, which the grammar has not seen.
            closing_tokens = thought.close_instead_of(token)
        return closing_tokens + self.forced_tokens() if closing_tokens else []

    def accept(self, token: int) -> list[int]:
        """Record a sampled token, and return the tokens that are forced after it."""
        thought = self.thought
        if self._grammar_rejects_opener and thought.may_start:
            if [token] == thought.opener[:1]:
                return thought.feed(thought.opener)[1:] + self.forced_tokens()
            thought.deactivate()
        if self._matcher and not thought.thinking:
            self._matcher.accept(token)
        thought.feed([token])
        return self.forced_tokens()

    def logit_probe(self, sample: Callable[[Logits], int]) -> LogitProbe[list[int]] | None:
        """Return the logit probe that must run next, if any. Its result is the tokens to force."""
        if self._choices and not self.thought.thinking:
            return self._choose(self._choices, sample)
        check = self.thought.early_exit_check()
        return None if check is None else self._force_after(check)

    @property
    def _in_answer(self) -> bool:
        """Whether no thought is open, and none can still start."""
        return not (self.thought.thinking or self.thought.may_start)

    def _choose(
        self, choices: ChoiceScorer, sample: Callable[[Logits], int]
    ) -> LogitProbe[list[int]]:
        thought = self.thought
        row = yield []
        if thought.may_start and [row.argmax()] == thought.opener[:1]:
            return thought.feed(thought.opener) + self.forced_tokens()
        logprobs = yield from choices.logprobs(row, self._max_tokens)
        if not logprobs:
            raise EngineError("the model gives none of the choices a chance", "try another model")
        scores = np.array([*logprobs.values()], np.float32)
        choice = [*logprobs][int(scores.argmax()) if self._greedy else sample(scores)]
        self.choice_probability = math.exp(logprobs[choice])
        return self._vocabulary.tokenize_literal(choice, spaced=False)

    def _force_after(self, check: LogitProbe[None]) -> LogitProbe[list[int]]:
        yield from check
        return self.forced_tokens()


def _remaining_choices(grammar: Grammar) -> list[str]:
    """Strip the client's prefilled text from the choices that start with it, or else return all."""
    choices: list[str] = json.loads(grammar.source)
    begun = [choice for choice in choices if choice.startswith(grammar.prefill)]
    return [choice.removeprefix(grammar.prefill) for choice in begun] or choices
