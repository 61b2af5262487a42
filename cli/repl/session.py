"""An interactive chat's state, and one exchange with the model."""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Literal

from msgspec.structs import replace

from fireside.cli import client
from fireside.cli.history import retention
from fireside.cli.history.chats import Chat
from fireside.cli.history.retention import Retention
from fireside.cli.options import choose
from fireside.cli.options.asking import preset_grammar
from fireside.cli.options.dropped import attach_named, pictures_named
from fireside.cli.options.names import preset_of
from fireside.cli.repl import window
from fireside.cli.terminal.answer import cut_short, stats, tell_thinking_cut
from fireside.cli.terminal.display import replay, show
from fireside.cli.terminal.keys import Hotkey
from fireside.cli.terminal.output import note, warn
from fireside.cli.tools.loop import TooManySteps, take_turn
from fireside.cli.tools.toolbox import Toolbox
from fireside.runtime.core import config
from fireside.runtime.core.config import CommandOptions, ToolOptions
from fireside.runtime.core.errors import ContextOverflow, EngineError, FiresideError
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.core.text import printable
from fireside.templates.conversation import Conversation, Image, Message
from fireside.templates.events import Done, Event, Notice, Text, Thinking, Usage
from fireside.templates.prompt import Grammar
from fireside.templates.reply import Reply, fold

TURNS_SHOWN = 3


class Session:
    def __init__(
        self, flags: ChatRequest, tool_flags: ToolOptions, chat: Chat, options: CommandOptions
    ) -> None:
        assert isinstance(flags.input, Conversation)
        # What the command line and /set have given. It outlasts a change of model or preset.
        self.flags = flags
        self.conversation = flags.input
        self.tool_flags = tool_flags
        self.chat = chat
        self.options = options
        self.thoughts: Literal["fold", "show", "hide"] = "show" if options.show_thinking else "fold"
        self.attached: list[str | Image] = []
        # The last message if it got no answer, and whether it was to replace the last turn.
        # It is not part of the chat, but /retry sends it.
        self.unanswered: Message | None = None
        self.replacing = False
        self.unsaved = False
        # These come with the model, in `load`.
        self.preset = config.Preset()
        self.retention = Retention()
        self.grammar: Grammar | None = None
        self.toolbox = Toolbox(ToolOptions())
        self.status: ModelStatus | None = None
        # The server repeats a notice with each request that it applies to.
        self.told: set[Notice] = set()
        self.usage = Usage()
        self.used = 0
        self.speed = 0.0

    @property
    def request(self) -> ChatRequest:
        """Every setting of the next request. Its messages come from `chat`."""
        conversation = replace(self.conversation, tools=self.toolbox.tools)
        return replace(self.preset.limit(self.flags), input=conversation, grammar=self.grammar)

    def load(self, target: Target) -> None:
        """Load a model, with its preset's tools, and talk to it. If that fails, nothing changes."""
        choose.check_chats(target.name)
        preset = preset_of(target.name)
        grammar = self.flags.grammar or preset_grammar(preset)
        allowed = Retention.of(replace(self.flags, target=target), self.options.save)
        with ExitStack() as unused:
            toolbox = self.toolbox
            if (self.tool_flags, preset.tools) != toolbox.options:
                toolbox = Toolbox(self.tool_flags, preset.tools, toolbox.flag_approvals)
                unused.callback(lambda: toolbox.close())
            show(self._loading(target), False)
            self.toolbox, toolbox = toolbox, self.toolbox
        self.flags.target, self.preset, self.grammar = target, preset, grammar
        self.chat.model, self.retention = target.name, allowed
        allowed.restrict(self.chat)

    def switch_model(self, name: str) -> None:
        target = self.flags.target
        if name.partition("+")[0] == target.name.partition("+")[0]:
            self.load(Target(name, target.load))
        else:
            # These belong to the model that they were given with.
            self.load(Target(name, replace(target.load, mmproj=None, lora=None, draft=None)))
            self.flags.template = None
        self.speed = 0
        self.toolbox.forget_approvals()
        choose.remember(name)

    def switch_chat(self, chat: Chat) -> None:
        """Leave this chat for another, on the present model. No approval goes along."""
        if self.unsaved:
            self.save()
        self.chat, chat.model = chat, self.chat.model
        self.attached, self.unanswered, self.unsaved, self.used = [], None, False, 0
        self.toolbox.forget_approvals()
        self.told.clear()

    def recall(self) -> None:
        """Show the end of a chat that goes on, and fit it to the context."""
        chat, turns = self.chat, self.chat.turns()
        if (earlier := len(turns) - TURNS_SHOWN) > 0:
            note(f"… {earlier} earlier; all turns: fireside history show {chat.id}\n")
        replay(chat.messages[turns[max(earlier, 0)] :], self.thoughts == "show", most_lines=10)
        if not self.toolbox.offered and any(message.calls for message in chat.messages):
            note("this chat had tools, which come only with --mcp, --functions or a preset\n")
        self.refit()

    def refit(self) -> None:
        """Give a new context the turns that it has room for, and say if some are left out."""
        self.used = 0
        # If the model cannot take even the last turn, the next question leaves that out too.
        with suppress(FiresideError):
            if self.chat.messages:
                sent = window.fit(self.chat, self.request, bring_back=True)
                self.used = sent.tokens
                if self.chat.dropped:
                    warn(sent.warning(in_chat=True))

    def recount(self) -> None:
        """Bring the context figure up to date, after the messages changed without a reply."""
        self.used = 0
        # If the model cannot take these messages, the next question says why.
        with suppress(FiresideError):
            if self.chat.messages:
                self.used = client.count(window.request_for(self.chat, self.request)).tokens

    def last_question(self) -> Message:
        if self.unanswered:
            return self.unanswered
        if not self.chat.messages:
            raise FiresideError("this chat has no message yet")
        return self.chat.messages[self.chat.turns()[-1]]

    def send(self, text: str) -> None:
        """Ask a new question, with what is attached and the pictures that it names."""
        assert self.status
        named = attach_named(pictures_named(text), self.chat.model, self.status.vision)
        # A blank line follows each file, as in a single reply's message.
        attached = [part + "\n" if isinstance(part, str) else part for part in self.attached]
        self.attached = []
        named = [image for image in named if image not in attached]
        self._ask(Message("user", [*attached, *named, text]), instead_of_last=False)

    def ask_again(self, question: Message) -> None:
        """Ask this in place of the last question."""
        self._ask(question, self.replacing if self.unanswered else True)

    def undo(self) -> None:
        chat = self.chat
        if self.unanswered is None or self.replacing:
            *kept, last = [0, *chat.turns()]
            del chat.messages[last:]
            chat.dropped = min(chat.dropped, kept[-1])
            self.save()
        self.unanswered = None
        retention.clear_cache(chat)

    def _ask(self, question: Message, instead_of_last: bool) -> None:
        """Get an answer. The chat changes only once some of it has come, or a tool was called."""
        assert self.status
        if retention.follow_deletions(self.chat):
            # The last turn may be another one now.
            instead_of_last = False
        if instead_of_last or self.unanswered:
            retention.clear_cache(self.chat)
        messages = self.chat.messages[: self.chat.turns()[-1] if instead_of_last else None]
        dropped = min(self.chat.dropped, len(messages))
        draft = replace(self.chat, messages=[*messages, question], dropped=dropped)
        used = self.used
        self.unanswered, self.replacing = question, instead_of_last
        try:
            reply = take_turn(
                draft.messages, lambda: self._step(draft), self.toolbox, self.status.ctx
            )
        except KeyboardInterrupt:
            note("stopped; /retry asks again")
            return
        except TooManySteps as error:
            warn(f"{error.message}; tell it to go on, or /retry")
            return
        finally:
            if draft.messages[-1] is question:
                self.used = used
            else:
                self.chat, self.unanswered = draft, None
                self.save()
        tell_thinking_cut(reply)
        if reply.done and self.options.stats:
            note(stats(reply.done.usage))
        if reply.done and (problem := cut_short(reply, self.request, in_chat=True)):
            warn(str(problem))

    def _step(self, chat: Chat) -> Reply:
        """Draw one reply of the model. Ctrl-C ends it early."""
        if chat.messages[-1].role == "tool":
            print()
        events: list[Event] = []
        reply_id = secrets.token_hex(8)
        try:
            reply = show(
                self._reply(chat, reply_id, events),
                self.thoughts == "show",
                peek=self.thoughts == "fold",
                bar=self.bar,
                answer_now=Hotkey(lambda: _end_thought(reply_id)),
            )
        except KeyboardInterrupt:
            note("stopped; /retry asks again")
            return fold(events)
        except ContextOverflow as error:
            raise FiresideError(error.message, "/set ctx N and /retry, or send less") from None
        except EngineError as error:
            # If no event came, the model failed to load, and the error's own hint applies.
            raise EngineError(
                error.message, "/retry asks again" if events else error.hint
            ) from None
        if reply.message.calls and (reply.message.text.strip() or reply.message.thinking):
            print()
        return reply

    def save(self) -> None:
        """A failure only warns: the chat goes on in memory, and the next save writes all of it."""
        if not self.chat.messages and not self.chat.stored:
            return
        try:
            if retention.save(self.chat):
                self.replacing = False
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
            parts.append(f"thinking {self._thinking_mode()}")
        if count := len(self.toolbox.offered):
            parts.append(f"{count} tool{'s' * (count > 1)}")
        if self.speed:
            parts.append(f"{self.speed:,.1f} tok/s")
        if self.attached:
            parts.append(f"{len(self.attached)} attached")
        if self.unsaved or not self.chat.saving:
            parts.append("not saved")
        return parts

    def _thinking_mode(self) -> str:
        conversation = self.preset.think_in(self.conversation)
        if conversation.wants_thought is False:
            return "off"
        return conversation.effort or ("on" if conversation.think else "auto")

    def _loading(self, target: Target) -> Iterator[Event]:
        for event in client.load(target):
            if isinstance(event, ModelStatus):
                self.status = event
            else:
                yield event

    def _reply(
        self, chat: Chat, reply_id: str, events: list[Event]
    ) -> Iterator[Event | ModelStatus]:
        """The reply's events, which are also added to `events` and counted for the bar."""
        # The model may have been unloaded while the user was away.
        yield from self._loading(self.request.target)
        yield from self._make_room(chat)
        pieces, first = 0, 0.0
        request = window.request_for(chat, self.request)
        request.reply_id = reply_id
        with closing(client.chat(request)) as stream:
            for event in stream:
                if isinstance(event, Thinking | Text):
                    # Each piece of text counts as one token, until `Done` brings the exact figures.
                    first = first or time.monotonic()
                    self.used += 1
                    if pieces >= 8:
                        self.speed = pieces / (time.monotonic() - first)
                    pieces += 1
                elif isinstance(event, Done):
                    self.usage = event.usage
                    self.used = event.usage.prompt_tokens + event.usage.completion_tokens
                    self.speed = event.usage.completion_speed
                elif isinstance(event, Notice):
                    if event in self.told:
                        continue
                    self.told.add(event)
                if not isinstance(event, ModelStatus):
                    events.append(event)
                yield event

    def _make_room(self, chat: Chat) -> Iterator[Notice]:
        before = chat.dropped
        sent = window.fit(chat, self.request, self.usage.completion_tokens)
        # A message that is too long by itself is refused, and then the cut is not kept.
        if chat.dropped > before and sent.tokens < sent.ctx:
            yield Notice(sent.warning(in_chat=True), warning=True)
        self.used = sent.tokens


def _end_thought(reply_id: str) -> None:
    # If the server has gone, the reply's own stream says so.
    with suppress(FiresideError):
        client.end_thought(reply_id)
