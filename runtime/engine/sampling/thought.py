"""Track a reply's thought, and close it in the way that the model itself would."""

import codecs

from fireside.runtime.engine.sampling.early_exit import TRIAL_PROMPT, is_confident
from fireside.runtime.engine.sampling.logit_probe import LogitProbe
from fireside.runtime.engine.sampling.thought_limits import ThoughtLimits, reserved_answer_tokens
from fireside.runtime.engine.sampling.vocabulary import SamplingVocabulary
from fireside.runtime.ipc.jobs import Job
from fireside.templates.dialects import ThinkingStyle
from fireside.templates.events import Text, ThinkingCut
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import ThinkingConfig

# Ends a thought that is cut. Without it, the model goes on with its last sentence in the answer.
LAST_SENTENCE = "I have thought enough, and will give my answer now."
# A cut waits this many tokens at most for the end of a character, a number or a marker.
MAX_DELAY_TOKENS = 4
# A thought is not cut after one of these: a space belongs to the next word, and 39 may be 391.
_UNFINISHED_CHARS = frozenset(" 0123456789")
# Stop tokens are masked between a thought and its answer, for at most this many blank tokens.
MAX_BLANK_TOKENS = 8


def closing_text(thought: ThinkingConfig, tail: str) -> str:
    """Return the text that closes a thought ending in `tail`, up to where the answer starts.

    It never starts with what a tokenizer would have merged into the token before it.
    """
    if not tail.strip():
        return (
            thought.empty_spacing.removeprefix(tail) + thought.style.closer + thought.after_closer
        )
    if tail[-1].isalnum():
        separator = "...\n\n"
    elif tail[-1].isspace():
        separator = ""
    else:
        separator = " "
    return (
        separator
        + LAST_SENTENCE
        + thought.before_closer
        + thought.style.closer
        + thought.after_closer
    )


class ThoughtTracker:
    """Finds where a thought starts and ends, with the same reply parser that the server uses.

    Methods that close the thought return tokens that they have already fed to the parser. The
    caller must append those to the sequence.
    """

    def __init__(self, job: Job, vocabulary: SamplingVocabulary, max_tokens: int) -> None:
        """`max_tokens` is the reply's limit, from the job and the context together."""
        self._thought = thought = job.thought or ThinkingConfig(ThinkingStyle("", "", ""))
        self._vocabulary = vocabulary
        self.opener = vocabulary.encode(thought.style.opener)
        self._tokens_left = max_tokens
        self._length_limit_reason: ThinkingCut = (
            "max_tokens" if job.max_tokens == max_tokens else "context"
        )
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._delay_tokens = self._blank_tokens = 0
        self._unreported_cut: ThinkingCut | None = None
        # None once the answer has begun, when there is nothing more to track.
        self._parser: ReplyParser | None = None
        # The closer, if it is one special token.
        self._closing_token: int | None = None
        reserved_tokens = reserved_answer_tokens(max_tokens)
        if job.thought:
            closer = vocabulary.encode(thought.style.closer)
            if len(closer) == 1 and closer[0] in vocabulary.special:
                self._closing_token = closer[0]
            self._parser = ReplyParser.for_thinking(thought, self._closing_token is not None)
            reserved_tokens += len(vocabulary.encode(closing_text(thought, "word")))
        self._limits = ThoughtLimits(job, thought, reserved_tokens)

    @property
    def active(self) -> bool:
        return self._parser is not None

    @property
    def may_start(self) -> bool:
        """Whether the reply has neither a thought nor an answer yet."""
        return bool(self._parser and not (self._parser.thinking or self._parser.num_blocks_closed))

    @property
    def thinking(self) -> bool:
        return bool(self._parser and self._parser.thinking)

    @property
    def awaits_answer(self) -> bool:
        """Whether a thought has just ended, and no answer has begun."""
        is_over = self.active and not (self.may_start or self.thinking)
        return is_over and self._blank_tokens < MAX_BLANK_TOKENS

    def reopening_tokens(self) -> list[int]:
        """Return the tokens to mask after a thought, so that the model does not start another.

        An opener's first token may start an answer too, so it is masked only after one reopening.
        """
        has_reopened = self._parser and self._parser.num_blocks_closed > 1
        is_masked = len(self.opener) == 1 or (has_reopened and not self._thought.style.next_message)
        return self.opener[:1] if is_masked else []

    def ends_in_call(self) -> bool:
        """Whether the thought so far ends in a tool call."""
        form = self._thought.call_format
        return bool(form and self._parser and self._parser.thinking_ends_in_call(form))

    def deactivate(self) -> None:
        self._parser = None

    def request_end(self, reason: ThinkingCut) -> None:
        self._limits.requested_reason = reason

    def take_cut_reason(self) -> ThinkingCut | None:
        """Return why the thought was cut, if that happened since the last call."""
        reason, self._unreported_cut = self._unreported_cut, None
        return reason

    def feed(self, tokens: list[int]) -> list[int]:
        """Feed tokens of the reply to the parser and the limits, and return them."""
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

    def cut_if_due(self) -> list[int]:
        """Close a thought that has met a limit or is not allowed. Otherwise return no tokens."""
        if not (self._parser and self.thinking):
            return []
        tail = self._limits.tail
        if self._thought.allowed:
            reason = self._limits.cut_reason(self._tokens_left, self._length_limit_reason)
            if not reason:
                return []
            in_character, _ = self._decoder.getstate()
            is_midway = in_character or self._parser.buffered_text or tail[-1:] in _UNFINISHED_CHARS
            if is_midway and self._delay_tokens < MAX_DELAY_TOKENS:
                self._delay_tokens += 1
                return []
            self._unreported_cut = reason
        return self._force_text(closing_text(self._thought, tail))

    def close(self) -> list[int]:
        """Close a thought in which the model has sampled a stop token."""
        thought, tail = self._thought, self._limits.tail
        spacing = thought.before_closer if tail.strip() else thought.empty_spacing
        spacing = spacing.removeprefix(tail[len(tail.rstrip()) :])
        return self._force_text(spacing + thought.style.closer + thought.after_closer)

    def close_instead_of(self, token: int) -> list[int]:
        """If `token` would complete the closer, return its rest and the spacing after it."""
        if not self._parser or self._closing_token not in (None, token):
            return []
        unread, closer = self._parser.buffered_text, self._thought.style.closer
        text = unread + self._vocabulary.piece(token).decode(errors="replace")
        if closer not in text:
            return []
        end = text.index(closer) + len(closer)
        return self._force_text(text[len(unread) : end] + self._thought.after_closer)

    def early_exit_check(self) -> LogitProbe[None] | None:
        """Return a logit probe for a trial answer, if due. A confident answer ends the thought."""
        min_confidence = self._limits.trial_due() if self.thinking else None
        return None if min_confidence is None else self._check_confidence(min_confidence)

    def _check_confidence(self, min_confidence: float) -> LogitProbe[None]:
        prompt = self._vocabulary.encode(TRIAL_PROMPT)
        if (yield from is_confident(min_confidence, prompt, self._vocabulary.piece)):
            self.request_end("confident")

    def _force_text(self, text: str) -> list[int]:
        tokens = self.feed(self._vocabulary.encode(text))
        self._blank_tokens = 0
        return tokens
