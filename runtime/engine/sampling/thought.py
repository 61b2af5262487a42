"""Follows a reply's thought, and closes it as the model itself would have."""

import codecs

from fireside.runtime.engine.sampling.early_exit import TRIAL_PROMPT, is_sure
from fireside.runtime.engine.sampling.lookahead import Lookahead
from fireside.runtime.engine.sampling.thought_limits import ThoughtLimits, answer_tokens
from fireside.runtime.engine.sampling.vocabulary import ReplyVocabulary
from fireside.runtime.ipc.jobs import Job
from fireside.templates.dialects import ThoughtStyle
from fireside.templates.events import Text, ThinkingCut
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Thought

# After a bare closer, a model takes up its unfinished sentence again in the answer.
LAST_SENTENCE = "I have thought enough, and will give my answer now."
# A cut waits this many tokens at most for the end of a character, a number or a marker.
MAX_DELAY_TOKENS = 4
# A thought is not cut after one of these: a space belongs to the next word, and 39 may be 391.
_UNFINISHED = frozenset(" 0123456789")
# After a thought, the answer is waited for through this many blank tokens.
MAX_BLANK_TOKENS = 8


def closing(thought: Thought, said: str) -> str:
    """The text that cuts a thought short after `said`, up to where the answer starts.

    It never starts with what a tokenizer would have merged into the token before it.
    """
    if not said.strip():
        return thought.when_empty.removeprefix(said) + thought.style.closer + thought.bridge
    lead = "...\n\n" if said[-1].isalnum() else "" if said[-1].isspace() else " "
    return f"{lead}{LAST_SENTENCE}{thought.before_closer}{thought.style.closer}{thought.bridge}"


class ThoughtTracker:
    """Where the thought starts and ends is for the reply's parser to say, here as in the server.

    The methods that end the thought return tokens that they have fed, which the reply must take.
    """

    def __init__(self, job: Job, vocabulary: ReplyVocabulary, max_tokens: int) -> None:
        """`max_tokens` is the most that the job and the context allow the reply."""
        self._thought = thought = job.thought or Thought(ThoughtStyle("", "", ""))
        self._vocabulary = vocabulary
        self.opener = vocabulary.encode(thought.style.opener)
        self._tokens_left = max_tokens
        self._limit: ThinkingCut = "max_tokens" if job.max_tokens == max_tokens else "context"
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._delay_tokens = self._blank_tokens = 0
        self._unreported_cut: ThinkingCut | None = None
        # None once the answer has begun, when there is nothing more to watch for.
        self._parser: ReplyParser | None = None
        self._closing_token: int | None = None
        reserved_tokens = answer_tokens(max_tokens)
        if job.thought:
            closer = vocabulary.encode(thought.style.closer)
            if len(closer) == 1 and closer[0] in vocabulary.special:
                self._closing_token = closer[0]
            self._parser = ReplyParser.of_thought(thought, self._closing_token is not None)
            reserved_tokens += len(vocabulary.encode(closing(thought, "word")))
        self._limits = ThoughtLimits(job, thought, reserved_tokens)

    @property
    def watches(self) -> bool:
        return self._parser is not None

    @property
    def may_start(self) -> bool:
        """Whether the reply has neither a thought nor an answer yet."""
        return bool(self._parser and not (self._parser.thinking or self._parser.thoughts_closed))

    @property
    def thinking(self) -> bool:
        return bool(self._parser and self._parser.thinking)

    @property
    def awaits_answer(self) -> bool:
        """Whether a thought has just ended, and no answer has begun."""
        is_over = self.watches and not (self.may_start or self.thinking)
        return is_over and self._blank_tokens < MAX_BLANK_TOKENS

    def reopening_tokens(self) -> list[int]:
        """The tokens to ban after a thought, so that the model does not start another.

        An opener's first token may start an answer too, so that is banned only once it has.
        """
        has_reopened = self._parser and self._parser.thoughts_closed > 1
        is_banned = len(self.opener) == 1 or (has_reopened and not self._thought.style.resume)
        return self.opener[:1] if is_banned else []

    def ends_in_call(self) -> bool:
        form = self._thought.calls
        return bool(form and self._parser and self._parser.thought_ends_in_call(form))

    def stop_watching(self) -> None:
        self._parser = None

    def request_end(self, reason: ThinkingCut) -> None:
        self._limits.requested = reason

    def take_cut(self) -> ThinkingCut | None:
        """Why the thought was cut, if it was since this was last asked."""
        reason, self._unreported_cut = self._unreported_cut, None
        return reason

    def feed(self, tokens: list[int]) -> list[int]:
        """Note tokens of the reply, and return them."""
        for token in tokens:
            if not self._parser:
                break
            self._tokens_left -= 1
            if self.awaits_answer:
                self._blank_tokens += 1
            text = self._decoder.decode(self._vocabulary.piece(token))
            if self.thinking:
                self._limits.add(token, text)
            else:
                self._limits.tail = ""
            events = self._parser.feed(text, token in self._vocabulary.special)
            if any(isinstance(event, Text) for event in events):
                self._parser = None
        return tokens

    def cut(self) -> list[int]:
        """The end of a thought that has met a limit or is not allowed, or else no tokens."""
        if not (self._parser and self.thinking):
            return []
        said = self._limits.tail
        if self._thought.allowed:
            if not (reason := self._limits.reason(self._tokens_left, self._limit)):
                return []
            in_character, _ = self._decoder.getstate()
            is_midway = in_character or self._parser.unread or said[-1:] in _UNFINISHED
            if is_midway and self._delay_tokens < MAX_DELAY_TOKENS:
                self._delay_tokens += 1
                return []
            self._unreported_cut = reason
        return self._write(closing(self._thought, said))

    def close(self) -> list[int]:
        """The end of a thought that the model has finished, but would have left unclosed."""
        thought, said = self._thought, self._limits.tail
        spacing = thought.before_closer if said.strip() else thought.when_empty
        spacing = spacing.removeprefix(said[len(said.rstrip()) :])
        return self._write(spacing + thought.style.closer + thought.bridge)

    def close_instead_of(self, token: int) -> list[int]:
        """If `token` would complete the closer: the rest of that and the bridge, and no more."""
        if not self._parser or self._closing_token not in (None, token):
            return []
        unread, closer = self._parser.unread, self._thought.style.closer
        text = unread + self._vocabulary.piece(token).decode(errors="replace")
        if closer not in text:
            return []
        end = text.index(closer) + len(closer)
        return self._write(text[len(unread) : end] + self._thought.bridge)

    def trial(self) -> Lookahead[None] | None:
        """A trial answer, if one is due. If the model is sure of it, the thought is to be cut."""
        min_confidence = self._limits.trial_due() if self.thinking else None
        return None if min_confidence is None else self._trial(min_confidence)

    def _trial(self, min_confidence: float) -> Lookahead[None]:
        prompt = self._vocabulary.encode(TRIAL_PROMPT)
        if (yield from is_sure(min_confidence, prompt, self._vocabulary.piece)):
            self.request_end("confident")

    def _write(self, text: str) -> list[int]:
        tokens = self.feed(self._vocabulary.encode(text))
        self._blank_tokens = 0
        return tokens
