"""Splits a reply into thought, answer and calls as its tokens arrive."""

from collections.abc import Collection

from msgspec import Struct

from fireside.templates.conversation import Tool
from fireside.templates.dialects import CallForm, ThoughtStyle
from fireside.templates.events import CallArguments, Event, Text, Thinking
from fireside.templates.parsing.calls import CallReader
from fireside.templates.parsing.scanner import (
    Exact,
    Found,
    Marker,
    Markers,
    Reading,
    Scanner,
    exact,
    pattern,
)
from fireside.templates.prompt import Thought

# Stands for the closing token inside a thought. No decoded text holds a lone surrogate.
_CLOSING_TOKEN = "\ud800"
_QUOTES = frozenset("`'\"‘“")


class ReplyFormat(Struct, frozen=True):
    """What a reply may hold besides text."""

    style: ThoughtStyle | None = None
    # The reply starts inside a thought, or in the middle of an answer.
    in_thought: bool = False
    in_answer: bool = False
    # The closer is a token of its own, so its text spelled out closes nothing.
    closing_token: bool = False
    # A thought's tags inside the answer are never markup.
    tags_are_text: bool = False
    form: CallForm | None = None
    tools: list[Tool] = []
    max_calls: int | None = None
    # Control tokens: those that are part of some marker, and all of them.
    marks: Collection[str] = ()
    controls: Collection[str] = ()


class ReplyParser:
    """Its events join to the same reply however the text is split.

    `stop` is the stop string that ended the reply, or "" when it began more calls than it may.
    """

    def __init__(self, format: ReplyFormat, stop: list[str]) -> None:
        self.stop: str | None = None
        self.thinking = False
        self.thoughts_closed = 0
        self._answered = format.in_answer
        self._format = format
        self._events: list[Event] = []
        self._scanner = Scanner()
        self._stops: list[Marker] = [Exact(text) for text in stop if text]
        self._kept = {*format.marks, *stop}
        # Control tokens are dropped where they start no marker, but a thought's tags stay text.
        tags = (format.style.opener, format.style.closer) if format.style else ()
        self._marks: list[Marker] = [Exact(mark) for mark in format.marks if mark not in tags]
        # Whitespace that counts only if more text follows it.
        self._held: list[str] = []
        # The last thought, markers and all, in case the reply's only calls are at its end.
        self._last_thought: list[str] = []
        # The answer's last character, and how many openers it holds that no closer has matched.
        self._last_char = ""
        self._open_tags = 0
        self._calls = None
        if format.form and format.tools:
            self._calls = CallReader(format.form, format.tools, self._scanner, self._emit)
        self._reader = self._read()
        self._advance()

    @classmethod
    def plain(cls, stop: list[str]) -> "ReplyParser":
        """A parser for raw completions, which knows only stop strings."""
        return cls(ReplyFormat(in_answer=True), stop)

    @classmethod
    def of_thought(cls, thought: Thought, closing_token: bool) -> "ReplyParser":
        """A parser for the engine, which needs only the bounds of the thought."""
        return cls(ReplyFormat(thought.style, thought.open, closing_token=closing_token), [])

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def silent(self) -> bool:
        """Whether the reply has neither an answer nor a call, and no stop string cut it."""
        return not (self._answered or self.called or self.stop)

    @property
    def unread(self) -> str:
        """The text that is held back, since it may be the start of a marker."""
        return self._scanner.text[self._scanner.at :]

    def thought_ends_in_call(self, form: CallForm) -> bool:
        """Whether `finish` would find calls at the end of the thought."""
        format = ReplyFormat(
            self._format.style, True, closing_token=True, form=form, tools=[Tool("")]
        )
        trial = ReplyParser(format, [])
        trial.feed("".join(self._last_thought) + (self.unread if self.thinking else ""), False)
        trial.finish(cut=False)
        return trial.called

    def feed(self, text: str, special: bool) -> list[Event]:
        """Take one token's text. `special`: it is a control or user-defined token."""
        if self.stop is not None:
            return []
        if special:
            format = self._format
            # The token before may have ended in the middle of a character.
            token = text.lstrip("\ufffd")
            if self.thinking and format.style and token == format.style.closer:
                text = text.replace(token, _CLOSING_TOKEN) if format.closing_token else text
            elif token in format.controls and token not in self._kept:
                text = text.removesuffix(token)
        self._scanner.add(text)
        return self._advance()

    def finish(self, cut: bool) -> list[Event]:
        """Give up what was held back. `cut`: a length limit ended the reply."""
        self._scanner.ended, self._scanner.cut = True, cut
        events = self._advance()
        if self._calls and self.silent and not cut:
            self._reader = self._read_stranded(self._calls)
            events += self._advance()
        return events

    def _advance(self) -> list[Event]:
        next(self._reader, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Reading[None]:
        format, calls = self._format, self._calls
        style, form = format.style, format.form
        opener = [pattern(style.opener)] if style else []
        stray = [pattern(style.closer)] if style else []
        texts = [style.resume, style.answer, *style.frames] if style else []
        frames = [pattern(text) for text in texts if text]
        preface = [Exact(form.preface)] if form and form.preface else []
        first, inline = (calls.first, calls.inline) if calls else ([], [])
        at_reply = Markers([*preface, *opener, *first, *frames, *stray])
        at_message = Markers([*opener, *first, *frames])
        # A later opener is the answer's text, except where a reply is made of several messages.
        after_text = at_message if style and style.resume else Markers([*first, *frames])
        tags: list[Marker] = []
        if style and not (style.resume or format.tags_are_text):
            tags = [Exact(style.opener), Exact(style.closer)]
        in_text = Markers([*self._stops, *inline, *frames, *tags, *self._marks])

        starts = None if format.in_answer else at_reply
        if format.in_thought:
            yield from self._read_thought()
            starts = at_message
        while True:
            if starts is at_message and (format.tags_are_text or not self.silent):
                starts = after_text
            found = (yield from self._read_start(starts)) if starts else None
            found = found or (yield from self._scanner.until(in_text, self._text))
            if found is None or found.marker in self._stops:
                self._flush()
                self.stop = found.text if found else None
                return
            if found.marker in tags:
                starts = None if self._tag(found.text) else at_message
                continue
            if found.marker in self._marks or found.marker in preface:
                starts = None
                continue
            starts = at_message
            self._held.clear()
            if found.marker in opener:
                yield from self._read_thought()
            elif calls and found.marker in first + inline:
                within_limit = yield from calls.read(found, format.max_calls)
                if not within_limit:
                    self.stop = ""
                    return

    def _read_start(self, markers: Markers) -> Reading[Found | None]:
        """Take the marker that a message starts with, if it has one."""
        if not (markers.markers or self._format.style):
            return None
        spaces = yield from self._scanner.spaces()
        found = yield from self._scanner.take(markers)
        if not found:
            # Blank lines pad a thought, but the indentation is the answer's.
            self._scanner.put_back(spaces.rpartition("\n")[2] if self._format.style else spaces)
        return found

    def _read_thought(self) -> Reading[None]:
        assert self._format.style
        closer = Exact(_CLOSING_TOKEN if self._format.closing_token else self._format.style.closer)
        markers = Markers([closer, *self._marks])
        self.thinking = True
        self._last_thought.clear()
        yield from self._scanner.spaces()
        # A model may write the opener that the prompt already ends with.
        yield from self._scanner.take(exact(self._format.style.opener))
        yield from self._scanner.spaces()
        while found := (yield from self._scanner.until(markers, self._thought)):
            if found.marker is closer:
                self.thinking = False
                self.thoughts_closed += 1
                break
            self._last_thought.append(found.text)
        self._held.clear()

    def _tag(self, tag: str) -> bool:
        """Pass on a thought's tag inside the answer; False if it closes the thought a second time.

        A model whose thought was closed for it may muse on, and then close it itself. A closer
        that follows an opener or a quotation mark is spoken of, and so is text.
        """
        assert self._format.style
        if tag == self._format.style.opener:
            self._open_tags += 1
        elif self._open_tags:
            self._open_tags -= 1
        elif self._held or self._last_char not in _QUOTES:
            self._held = ["\n\n"] if self._answered else []
            self._flush()
            return False
        self._text(tag)
        return True

    def _read_stranded(self, calls: CallReader) -> Reading[None]:
        """Models often make their calls at the end of the thought, and then stop."""
        scanner, heads = self._scanner, Markers(calls.inline)
        scanner.put_back("".join(self._last_thought))
        while head := (yield from scanner.until(heads, lambda _: None)):
            within_limit = yield from calls.read(head, self._format.max_calls)
            yield from scanner.spaces()
            if not within_limit or not (yield from scanner.peek()):
                return
            # The thought went on, so the model was only weighing those calls.
            self._events.clear()
            calls.count = 0

    def _thought(self, text: str) -> None:
        self._last_thought.append(text)
        self._text(text)

    def _text(self, text: str) -> None:
        """Pass text on, but for whitespace that a closer or a call may yet make padding."""
        body = text.rstrip() if self._format.style or self._calls else text
        if body:
            self._held.append(body)
            self._flush()
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def _flush(self) -> None:
        if self._held:
            text = "".join(self._held)
            self._held.clear()
            self._last_char = "" if self.thinking else text[-1]
            self._answered |= not (self.thinking or text.isspace())
            self._emit(Thinking(text) if self.thinking else Text(text))

    def _emit(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(event, CallArguments) and isinstance(last, CallArguments):
            self._events[-1] = CallArguments(event.index, last.text + event.text)
        else:
            self._events.append(event)
