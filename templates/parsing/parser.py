"""The streaming parser, which splits a reply into thinking, answer and tool calls."""

from collections.abc import Collection

from msgspec import Struct

from fireside.templates.conversation import Tool
from fireside.templates.dialects import ThinkingStyle, ToolCallFormat
from fireside.templates.events import CallArguments, Event, Text, Thinking
from fireside.templates.parsing.calls import ToolCallParser
from fireside.templates.parsing.scanner import (
    ExactMarker,
    Marker,
    MarkerMatch,
    MarkerSet,
    Resumable,
    Scanner,
    exact,
    pattern,
)
from fireside.templates.prompt import ThinkingConfig

# Replaces the closer's token inside a thinking block, to tell it from the same characters written
# as text. No decoded text holds a lone surrogate.
_CLOSER_SENTINEL = "\ud800"
_QUOTES = frozenset("`'\"‘“")


class ReplyFormat(Struct, frozen=True):
    """The markup that a reply may contain, and the state in which the prompt leaves it."""

    style: ThinkingStyle | None = None
    # Whether the reply starts inside a thinking block, or in the middle of an answer.
    in_thinking: bool = False
    in_answer: bool = False
    # The closer is a special token, so the same characters written as text close nothing.
    closer_is_token: bool = False
    # Treat thinking tags inside the answer as plain text.
    tags_are_text: bool = False
    call_format: ToolCallFormat | None = None
    tools: list[Tool] = []
    max_calls: int | None = None
    # The control tokens that are part of some marker, and all control tokens.
    marker_tokens: Collection[str] = ()
    control_tokens: Collection[str] = ()


class ReplyParser:
    """A streaming parser. Its events fold to the same reply however the text is split.

    `stop` is the stop string that ended the reply, or "" if the reply exceeded `max_calls`.
    """

    def __init__(self, format: ReplyFormat, stop: list[str]) -> None:
        self.stop: str | None = None
        self.thinking = False
        self.num_blocks_closed = 0
        self._has_answer = format.in_answer
        self._format = format
        self._events: list[Event] = []
        self._scanner = Scanner()
        self._stops: list[Marker] = [ExactMarker(text) for text in stop if text]
        self._kept_tokens = {*format.marker_tokens, *stop}
        # A control token that starts no marker is dropped, but thinking tags stay as text.
        thinking_tags = (format.style.opener, format.style.closer) if format.style else ()
        self._dropped_tokens: list[Marker] = [
            ExactMarker(token) for token in format.marker_tokens if token not in thinking_tags
        ]
        # Trailing whitespace, which is emitted only if more text follows it.
        self._pending: list[str] = []
        # The last thinking block with its markers, in case the reply's only calls are at its end.
        self._last_thinking: list[str] = []
        # The answer's last character, and how many openers it holds that no closer has matched.
        self._last_char = ""
        self._open_tags = 0
        self._calls = None
        if format.call_format and format.tools:
            self._calls = ToolCallParser(
                format.call_format, format.tools, self._scanner, self._emit
            )
        self._generator = self._read_reply()
        self._advance()

    @classmethod
    def plain(cls, stop: list[str]) -> "ReplyParser":
        """A parser for raw completions, which knows only stop strings."""
        return cls(ReplyFormat(in_answer=True), stop)

    @classmethod
    def for_thinking(cls, thought: ThinkingConfig, closer_is_token: bool) -> "ReplyParser":
        """A parser for the engine, which needs only the bounds of the thinking block."""
        return cls(ReplyFormat(thought.style, thought.open, closer_is_token=closer_is_token), [])

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def is_empty(self) -> bool:
        """Whether the reply has no answer and no call, and was not ended by a stop string."""
        return not (self._has_answer or self.has_calls or self.stop)

    @property
    def buffered_text(self) -> str:
        """The text that is buffered because it may be the start of a marker."""
        return self._scanner.text[self._scanner.pos :]

    def thinking_ends_in_call(self, call_format: ToolCallFormat) -> bool:
        """Whether `finish` would find tool calls at the end of the thinking block."""
        format = ReplyFormat(
            self._format.style,
            in_thinking=True,
            closer_is_token=True,
            call_format=call_format,
            tools=[Tool("")],
        )
        lookahead = ReplyParser(format, [])
        lookahead.feed(
            "".join(self._last_thinking) + (self.buffered_text if self.thinking else ""), False
        )
        lookahead.finish(truncated=False)
        return lookahead.has_calls

    def feed(self, text: str, special: bool) -> list[Event]:
        """Parse one token's text. `special` says that it is a control or user-defined token."""
        if self.stop is not None:
            return []
        if special:
            format = self._format
            # The token before may have ended in the middle of a character.
            token = text.lstrip("\ufffd")
            if self.thinking and format.style and token == format.style.closer:
                text = text.replace(token, _CLOSER_SENTINEL) if format.closer_is_token else text
            elif token in format.control_tokens and token not in self._kept_tokens:
                text = text.removesuffix(token)
        self._scanner.add(text)
        return self._advance()

    def finish(self, truncated: bool) -> list[Event]:
        """Flush the buffered text. `truncated` says that a token limit ended the reply."""
        self._scanner.ended, self._scanner.truncated = True, truncated
        events = self._advance()
        if self._calls and self.is_empty and not truncated:
            self._generator = self._read_calls_in_thinking(self._calls)
            events += self._advance()
        return events

    def _advance(self) -> list[Event]:
        next(self._generator, None)
        events, self._events = self._events, []
        return events

    def _read_reply(self) -> Resumable[None]:
        """The parser's main loop. It alternates between a message's start and its text."""
        format, calls = self._format, self._calls
        style, call_format = format.style, format.call_format
        opener = [pattern(style.opener)] if style else []
        stray_closer = [pattern(style.closer)] if style else []
        texts = [style.next_message, style.answer_opener, *style.answer_tags] if style else []
        answer_tags = [pattern(text) for text in texts if text]
        prefix = call_format.answer_prefix if call_format else ""
        answer_prefix = [ExactMarker(prefix)] if prefix else []
        start_heads = calls.message_start_heads if calls else []
        inline_heads = calls.inline_heads if calls else []
        # The markers to look for in each state. Where several match, the first listed wins.
        at_reply_start = MarkerSet(
            [*answer_prefix, *opener, *start_heads, *answer_tags, *stray_closer]
        )
        at_message_start = MarkerSet([*opener, *start_heads, *answer_tags])
        # A later opener is the answer's text, except where a reply is made of several messages.
        is_multi_message = bool(style and style.next_message)
        after_text = at_message_start if is_multi_message else MarkerSet(start_heads + answer_tags)
        thinking_tags: list[Marker] = []
        if style and not (is_multi_message or format.tags_are_text):
            thinking_tags = [ExactMarker(style.opener), ExactMarker(style.closer)]
        in_text = MarkerSet(
            [*self._stops, *inline_heads, *answer_tags, *thinking_tags, *self._dropped_tokens]
        )

        # None while the parser is in the middle of a message.
        start_markers = None if format.in_answer else at_reply_start
        if format.in_thinking:
            yield from self._read_thinking()
            start_markers = at_message_start
        while True:
            if start_markers is at_message_start and (format.tags_are_text or not self.is_empty):
                start_markers = after_text
            found = (yield from self._read_start(start_markers)) if start_markers else None
            found = found or (yield from self._scanner.read_until(in_text, self._on_text))
            if found is None or found.marker in self._stops:
                self._flush()
                self.stop = found.text if found else None
                return
            if found.marker in thinking_tags:
                start_markers = None if self._on_thinking_tag(found.text) else at_message_start
                continue
            if found.marker in self._dropped_tokens or found.marker in answer_prefix:
                start_markers = None
                continue
            start_markers = at_message_start
            self._pending.clear()
            if found.marker in opener:
                yield from self._read_thinking()
            elif calls and found.marker in start_heads + inline_heads:
                within_limit = yield from calls.read(found, format.max_calls)
                if not within_limit:
                    self.stop = ""
                    return

    def _read_start(self, markers: MarkerSet) -> Resumable[MarkerMatch | None]:
        """Consume the marker that a message starts with, if it has one."""
        if not (markers.markers or self._format.style):
            return None
        spaces = yield from self._scanner.take_whitespace()
        found = yield from self._scanner.take(markers)
        if not found:
            # Blank lines after a thinking block are padding, but indentation belongs to the answer.
            self._scanner.put_back(spaces.rpartition("\n")[2] if self._format.style else spaces)
        return found

    def _read_thinking(self) -> Resumable[None]:
        assert self._format.style
        closer = ExactMarker(
            _CLOSER_SENTINEL if self._format.closer_is_token else self._format.style.closer
        )
        markers = MarkerSet([closer, *self._dropped_tokens])
        self.thinking = True
        self._last_thinking.clear()
        yield from self._scanner.take_whitespace()
        # A model may write the opener that the prompt already ends with.
        yield from self._scanner.take(exact(self._format.style.opener))
        yield from self._scanner.take_whitespace()
        while found := (yield from self._scanner.read_until(markers, self._on_thinking)):
            if found.marker is closer:
                self.thinking = False
                self.num_blocks_closed += 1
                break
            self._last_thinking.append(found.text)
        self._pending.clear()

    def _on_thinking_tag(self, tag: str) -> bool:
        """Emit a thinking tag inside the answer as text, or return False for a repeated closer.

        A model whose block the engine closed may keep reasoning, and then close it again. A closer
        that follows an opener or a quotation mark is being quoted, and so is text.
        """
        assert self._format.style
        if tag == self._format.style.opener:
            self._open_tags += 1
        elif self._open_tags:
            self._open_tags -= 1
        elif self._pending or self._last_char not in _QUOTES:
            self._pending = ["\n\n"] if self._has_answer else []
            self._flush()
            return False
        self._on_text(tag)
        return True

    def _read_calls_in_thinking(self, calls: ToolCallParser) -> Resumable[None]:
        """Parse the calls that end a thinking block. Models often stop there without closing it."""
        scanner, heads = self._scanner, MarkerSet(calls.inline_heads)
        scanner.put_back("".join(self._last_thinking))
        while head := (yield from scanner.read_until(heads, lambda _: None)):
            within_limit = yield from calls.read(head, self._format.max_calls)
            yield from scanner.take_whitespace()
            if not within_limit or not (yield from scanner.peek()):
                return
            # The thinking went on, so the model was only considering those calls.
            self._events.clear()
            calls.count = 0

    def _on_thinking(self, text: str) -> None:
        self._last_thinking.append(text)
        self._on_text(text)

    def _on_text(self, text: str) -> None:
        """Emit text, but buffer trailing whitespace: it is padding before a closer or call."""
        body = text.rstrip() if self._format.style or self._calls else text
        if body:
            self._pending.append(body)
            self._flush()
        if len(body) < len(text):
            self._pending.append(text[len(body) :])

    def _flush(self) -> None:
        if self._pending:
            text = "".join(self._pending)
            self._pending.clear()
            self._last_char = "" if self.thinking else text[-1]
            if not self.thinking and not text.isspace():
                self._has_answer = True
            self._emit(Thinking(text) if self.thinking else Text(text))

    def _emit(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(event, CallArguments) and isinstance(last, CallArguments):
            self._events[-1] = CallArguments(event.index, last.text + event.text)
        else:
            self._events.append(event)
