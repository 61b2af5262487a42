"""An interactive chat's state, and one exchange with the model."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Literal

from msgspec.structs import replace

from fireside.cli import client, room
from fireside.cli.answer import stats
from fireside.cli.chats import Chat
from fireside.cli.display import show
from fireside.cli.output import note, printable, warn
from fireside.runtime import config
from fireside.runtime.errors import ContextOverflow, EngineError, FiresideError
from fireside.runtime.request import ChatRequest, Target
from fireside.runtime.status import ModelStatus
from fireside.templates.events import Done, Event, Notice, Text, Thinking, Usage
from fireside.templates.messages import Conversation, Image, Message
from fireside.templates.reply import fold


class Session:
    def __init__(
        self, request: ChatRequest, chat: Chat, save: bool, show_thinking: bool, stats: bool
    ) -> None:
        assert isinstance(request.input, Conversation)
        # Every setting of the next request. Its messages come from `chat`.
        self.request = request
        self.conversation = request.input
        self.chat = chat
        self.saving = save
        self.thoughts: Literal["fold", "show", "hide"] = "show" if show_thinking else "fold"
        self.stats = stats
        self.attached: list[str | Image] = []
        # The last message if it got no answer, and whether it was to replace the last turn.
        # It is not part of the chat, but /retry sends it.
        self.unanswered: Message | None = None
        self.replacing = False
        self.unsaved = False
        self.preset = config.preset(request.target.name)
        self.status: ModelStatus | None = None
        self.usage = Usage()
        self.used = 0
        self.speed = 0.0

    def load(self, target: Target) -> None:
        """Load a model and talk to it from now on. If that fails, nothing changes."""
        show(self._loading(target), False)
        self.request.target = target
        self.preset = config.preset(target.name)
        self.chat.model = target.name

    def refit(self) -> None:
        """Give a new context the turns that it has room for, or say that some are left out."""
        with suppress(FiresideError):
            room.bring_back(self.chat, self.request)
        if self.chat.dropped and self.status:
            warn(room.left_out(self.chat, self.status.ctx, "/set ctx N"))
        self.recount()

    def recount(self) -> None:
        """Bring the context figure up to date, after the messages changed without a reply."""
        self.used = 0
        # If the model cannot take these messages, the next question says why.
        with suppress(FiresideError):
            if self.chat.messages:
                self.used = client.count(room.request_for(self.chat, self.request)).tokens

    def last_question(self) -> Message:
        if self.unanswered:
            return self.unanswered
        if not self.chat.messages:
            raise FiresideError("this chat has no message yet")
        return self.chat.messages[-2]

    def send(self, text: str) -> None:
        """Ask a new question, with what is attached."""
        # A blank line follows each file, as in a single reply's message.
        attached = [part + "\n" if isinstance(part, str) else part for part in self.attached]
        self.attached = []
        self._ask(Message("user", [*attached, text]), instead_of_last=False)

    def ask_again(self, question: Message) -> None:
        """Ask this in place of the last question."""
        self._ask(question, self.replacing if self.unanswered else True)

    def undo(self) -> None:
        chat = self.chat
        if self.unanswered is None or self.replacing:
            del chat.messages[-2:]
            chat.dropped = min(chat.dropped, max(len(chat.messages) - 2, 0))
            self.save()
        self.unanswered = None

    def _ask(self, question: Message, instead_of_last: bool) -> None:
        """Get an answer. The chat changes only if one comes, whole or stopped by the user."""
        messages = self.chat.messages[:-2] if instead_of_last else self.chat.messages
        dropped = min(self.chat.dropped, len(messages))
        draft = replace(self.chat, messages=[*messages, question], dropped=dropped)
        events: list[Event] = []
        used = self.used
        self.unanswered, self.replacing = question, instead_of_last
        try:
            show(
                self._reply(draft, events),
                self.thoughts == "show",
                peek=self.thoughts == "fold",
                bar=self.bar,
            )
        except KeyboardInterrupt:
            note("stopped; /retry asks again")
        except ContextOverflow as error:
            raise FiresideError(error.message, "/set ctx N and /retry, or send less") from None
        except EngineError as error:
            # With no events the model failed to load, and the hint says how to mend that.
            raise EngineError(
                error.message, "/retry asks again" if events else error.hint
            ) from None
        finally:
            # The bar counts the new turn only if it is kept.
            used, self.used = self.used, used
        reply = fold(events)
        if reply.message.text or reply.done:
            self.used = used
            draft.messages.append(reply.message)
            self.chat, self.unanswered = draft, None
            self.save()
        if reply.done and self.stats:
            note(stats(reply.done.usage))
        if reply.done and reply.done.finish == "length":
            warn(self._why_cut(reply.done.usage, bool(reply.message.text)))
        elif reply.done and not reply.message.text:
            note("the model gave no answer; /retry asks again")

    def save(self) -> None:
        """A failure only warns: the chat goes on in memory, and the next save writes all of it."""
        if not self.saving or not (self.chat.messages or self.chat.rows):
            return
        try:
            self.chat.save()
            self.unsaved = False
        except FiresideError as error:
            self.unsaved = True
            warn(f"this chat is not saved: {error}. /export FILE writes it elsewhere")

    def bar(self) -> list[str]:
        """The bottom bar."""
        if self.status is None:
            return []
        name = printable(self.chat.model).rpartition("/")[2]
        parts = [name, self.status.device, f"{self.used:,}/{self.status.ctx:,} tokens"]
        if self.status.thinks:
            think = (
                self.preset.think if self.conversation.think is None else self.conversation.think
            )
            parts.append(f"thinking {'off' if think is False else 'on'}")
        if self.speed:
            parts.append(f"{self.speed:,.1f} tok/s")
        if self.attached:
            parts.append(f"{len(self.attached)} attached")
        if self.unsaved or not self.saving:
            parts.append("not saved")
        return parts

    def _loading(self, target: Target) -> Iterator[Event]:
        for event in client.load(target):
            if isinstance(event, ModelStatus):
                self.status = event
            else:
                yield event

    def _reply(self, chat: Chat, events: list[Event]) -> Iterator[Event | ModelStatus]:
        """The reply's events, which are also added to `events` and counted for the bar."""
        # The model may have been unloaded while the user was away.
        yield from self._loading(self.request.target)
        yield from self._make_room(chat)
        pieces, first = 0, 0.0
        request = room.request_for(chat, self.request)
        request.chat_id = chat.id if self.saving else ""
        with closing(client.chat(request)) as stream:
            for event in stream:
                if isinstance(event, Thinking | Text):
                    # A piece is a token, near enough, until the true figures come.
                    first = first or time.monotonic()
                    self.used += 1
                    if pieces >= 8:
                        self.speed = pieces / (time.monotonic() - first)
                    pieces += 1
                elif isinstance(event, Done):
                    self.usage = event.usage
                    self.used = event.usage.prompt_tokens + event.usage.completion_tokens
                    self.speed = event.usage.completion_speed
                if not isinstance(event, ModelStatus):
                    events.append(event)
                yield event

    def _make_room(self, chat: Chat) -> Iterator[Notice]:
        before = chat.dropped
        count = room.make(chat, self.request, self.usage.completion_tokens)
        # A message that is too long by itself is refused, and then the cut is not kept.
        if chat.dropped > before and count.tokens < count.ctx:
            yield Notice(room.left_out(chat, count.ctx, "/set ctx N"), warning=True)
        self.used = count.tokens

    def _why_cut(self, usage: Usage, answered: bool) -> str:
        what = "the reply was cut" if answered else "the model was still thinking"
        if (limit := self.request.max_tokens) and usage.completion_tokens >= limit:
            return f"{what} at the limit of {limit:,} tokens; /set max_tokens default lifts it"
        return f"{what} when the context filled up; /set ctx N gives it more room"
