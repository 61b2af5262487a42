"""What a reply may or must say next: the end of its thought, and the shape of its answer."""

import json
import math
from collections.abc import Callable

import numpy as np

from fireside.runtime.core.errors import EngineError
from fireside.runtime.engine.sampling.choices import Choices
from fireside.runtime.engine.sampling.grammar import Matcher, check_size
from fireside.runtime.engine.sampling.lookahead import Lookahead
from fireside.runtime.engine.sampling.thought import ThoughtTracker
from fireside.runtime.engine.sampling.vocabulary import ReplyVocabulary
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.llama.backend import Logits
from fireside.templates.prompt import Grammar


class Constraints:
    """The methods that return tokens force them: the reply must take them as they are."""

    def __init__(self, job: Job, vocabulary: ReplyVocabulary, max_tokens: int) -> None:
        """`max_tokens` is the most that the job and the context allow the reply."""
        self.ends = vocabulary.ends.union(job.ends)
        self.thought = ThoughtTracker(job, vocabulary, max_tokens)
        # That of the answer among the job's choices, once it is chosen.
        self.probability: float | None = None
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens
        self._matcher: Matcher | None = None
        self._choices: Choices | None = None
        if job.grammar and job.grammar.kind == "choices":
            check_size(job.grammar)
            self._choices = Choices(_remaining(job.grammar), vocabulary.piece)
        elif job.grammar:
            self._matcher = Matcher(job.grammar, vocabulary.grammar_tokenizer)
        self._is_bound = job.grammar is not None
        self._greedy = bool(job.grammar and job.grammar.greedy)
        # A forced token has no logits, so nothing is forced when probabilities are wanted.
        self._jumps_forward = job.logprobs is None
        # A grammar would not let a thought start, unless it takes the opener for free text.
        is_plain = vocabulary.special.isdisjoint(self.thought.opener)
        self._bars_opener = bool(job.grammar and not (job.grammar.free_text and is_plain))
        if self._bars_opener and job.thought and not job.thought.allowed:
            self.thought.stop_watching()

    @property
    def watches(self) -> bool:
        """Whether tokens still matter here. Once the answer has begun, only a grammar cares."""
        return self.thought.watches or self._is_bound

    @property
    def restricts(self) -> bool:
        """Whether `restrict` may change the next row."""
        return not self.thought.thinking and (self._is_bound or self.thought.awaits_answer)

    @property
    def greedy(self) -> bool:
        """Whether the next token is to be the likeliest, whatever the temperature."""
        return self._greedy and not self.thought.thinking

    @property
    def complete(self) -> bool:
        """Whether the answer's shape allows nothing more."""
        if self._matcher:
            return self._answers and self._matcher.complete
        return self.probability is not None

    def restrict(self, row: Logits) -> None:
        """Rule out, in place, the tokens that may not come next."""
        thought, ends = self.thought, list(self.ends)
        if thought.thinking:
            return
        if thought.awaits_answer and not self._bars_opener:
            # An unwanted first thought is closed instead: banned, it would go on without markers.
            row[thought.reopening_tokens()] = -np.inf
        if self._matcher:
            forbidden = self._matcher.forbidden(len(row))
            if thought.may_start:
                forbidden[thought.opener[:1]] = False
            if thought.awaits_answer and np.count_nonzero(~forbidden) > len(ends):
                forbidden[ends] = True
            np.putmask(row, forbidden, -np.inf)
        elif thought.awaits_answer and not thought.ends_in_call():
            row[ends] = -np.inf

    def forced(self) -> list[int]:
        """The end of a thought that has met a limit, and whatever the grammar forces."""
        forced = self.thought.cut()
        if self._matcher and self._answers and self._jumps_forward:
            return forced + self.thought.feed(self._matcher.jump_forward())
        return forced

    def instead_of(self, token: int) -> list[int]:
        """The tokens that replace a sampled one with which the model leaves its thought, if any."""
        thought, closing = self.thought, []
        if thought.thinking and token in self.ends:
            # A call that the grammar has not seen cannot count.
            if self._is_bound or not thought.ends_in_call():
                closing = thought.close()
        elif thought.thinking and self._is_bound:
            # The token that completes the closer may hold more, which the grammar has not seen.
            closing = thought.close_instead_of(token)
        return closing + self.forced() if closing else []

    def accept(self, token: int) -> list[int]:
        """Note a sampled token, and return the tokens that must follow it."""
        thought = self.thought
        if self._bars_opener and thought.may_start:
            if [token] == thought.opener[:1]:
                return thought.feed(thought.opener)[1:] + self.forced()
            thought.stop_watching()
        if self._matcher and not thought.thinking:
            self._matcher.accept(token)
        thought.feed([token])
        return self.forced()

    def lookahead(self, sample: Callable[[Logits], int]) -> Lookahead[list[int]] | None:
        """What must be tried before the reply can go on, if anything. It gives tokens to force."""
        if self._choices and not self.thought.thinking:
            return self._choose(self._choices, sample)
        trial = self.thought.trial()
        return None if trial is None else self._after(trial)

    @property
    def _answers(self) -> bool:
        """Whether no thought is going on, nor may yet come."""
        return not (self.thought.thinking or self.thought.may_start)

    def _choose(self, choices: Choices, sample: Callable[[Logits], int]) -> Lookahead[list[int]]:
        thought = self.thought
        row = yield []
        if thought.may_start and [row.argmax()] == thought.opener[:1]:
            return thought.feed(thought.opener) + self.forced()
        logprobs = yield from choices.logprobs(row, self._max_tokens)
        if not logprobs:
            raise EngineError("the model gives none of the choices a chance", "try another model")
        scores = np.array([*logprobs.values()], np.float32)
        choice = [*logprobs][int(scores.argmax()) if self._greedy else sample(scores)]
        self.probability = math.exp(logprobs[choice])
        return self._vocabulary.literal(choice, spaced=False)

    def _after(self, trial: Lookahead[None]) -> Lookahead[list[int]]:
        yield from trial
        return self.forced()


def _remaining(grammar: Grammar) -> list[str]:
    """What is left to say of the choices that the client has begun. It may have begun none."""
    choices: list[str] = json.loads(grammar.source)
    begun = [choice for choice in choices if choice.startswith(grammar.begun)]
    return [choice.removeprefix(grammar.begun) for choice in begun] or choices
