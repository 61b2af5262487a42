"""A chat's turn with no prompt to return to: one answer, printed as a script or a user wants it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing

from msgspec import Struct, structs

from fireside.cli import client
from fireside.cli.history import retention
from fireside.cli.history.chats import Chat
from fireside.cli.options import choose
from fireside.cli.repl import window
from fireside.cli.terminal import answer
from fireside.cli.terminal.output import note, print_json, warn
from fireside.cli.tools.loop import take_turn
from fireside.cli.tools.toolbox import Toolbox
from fireside.runtime.core.config import CommandOptions
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.core.text import printable
from fireside.templates.conversation import Conversation, Message
from fireside.templates.events import Event, Notice, Usage
from fireside.templates.reply import Reply


class SingleTurn(Struct):
    # Its last message is the question.
    chat: Chat
    settings: ChatRequest
    options: CommandOptions
    toolbox: Toolbox
    # That of each reply, since a turn with tools has several.
    usages: list[Usage] = []
    told: set[Notice] = set()

    def run(self) -> None:
        chat, settings = self.chat, self.settings
        retention.follow_deletions(chat)
        asked = len(chat.messages)
        # A first question with no tools needs no more than its one request.
        ctx = loaded(settings.target).ctx if asked > 1 or self.toolbox.offered else 0
        try:
            reply = take_turn(chat.messages, self._step, self.toolbox, ctx)
            self._finish(reply, chat.messages[asked:])
        finally:
            if self.options.save and len(chat.messages) > asked:
                retention.save(chat)
        answer.tell_thinking_cut(reply)
        if failure := answer.failure(reply, settings, self.options.extract):
            raise failure
        if cut := answer.cut_short(reply, settings):
            warn(str(cut))

    @property
    def _streams(self) -> bool:
        """Text that comes before a call is not the answer, so only a screen gets it as it comes."""
        if self.options.extract or self.options.json:
            return False
        return self._draws or not self.toolbox.offered

    @property
    def _draws(self) -> bool:
        return sys.stdout.isatty() and not self.settings.grammar

    def _step(self) -> Reply:
        assert isinstance(self.settings.input, Conversation)
        self.settings.input.tools = self.toolbox.tools
        if len(self.chat.messages) > 1:
            self._make_room()
        thoughts = self.options.show_thinking
        with closing(client.chat(window.request_for(self.chat, self.settings))) as stream:
            events = self._watched(stream)
            if self._streams and self._draws:
                from fireside.cli.terminal.display import show

                reply = show(events, thoughts)
            elif self._streams:
                reply = answer.whole(answer.printed(answer.narrated(events, thoughts)))
            else:
                reply = answer.whole(answer.narrated(events, thoughts))
        assert reply.done
        self.usages.append(reply.done.usage)
        if not self._streams and reply.done.finish == "tool_calls" and reply.message.text.strip():
            note(reply.message.text.strip())
        return reply

    def _make_room(self) -> None:
        first, before = not self.usages, self.chat.dropped
        sent = window.fit(self.chat, self.settings, bring_back=first)
        # A message that is too long by itself is about to be refused.
        if self.chat.dropped > (0 if first else before) and sent.tokens < sent.ctx:
            if not self.options.truncate:
                raise sent.error()
            warn(sent.warning(in_chat=False))

    def _watched(self, events: Iterable[Event | ModelStatus]) -> Iterator[Event | ModelStatus]:
        for event in events:
            # A model becomes the last one used only once it has accepted a request.
            if isinstance(event, ModelStatus):
                choose.remember(self.settings.target.name)
            elif isinstance(event, Notice):
                if event in self.told:
                    continue
                self.told.add(event)
            yield event

    def _finish(self, reply: Reply, added: list[Message]) -> None:
        """Print what did not stream."""
        assert reply.done
        usage = Usage(*map(sum, zip(*map(structs.astuple, self.usages), strict=True)))
        text = reply.message.text
        code = answer.first_code_block(text) if self.options.extract else None
        text = text if code is None else code
        if self.options.json:
            thoughts = "\n\n".join(message.thinking for message in added if message.thinking)
            message = structs.replace(reply.message, thinking=thoughts)
            whole = Reply(message, [], structs.replace(reply.done, usage=usage))
            calls = {"calls": _calls(added)} if self.toolbox.offered else {}
            print_json(answer.as_json(whole, text) | calls)
        elif self.options.extract and code is None:
            # The command is about to fail, and the model may have said why.
            note(text)
        elif not self._streams:
            print(printable(text))
        if self.options.stats:
            note(answer.stats(usage))


def loaded(target: Target) -> ModelStatus:
    """Load the model with progress and notices, which counting its tokens would not show."""
    *_, status = answer.narrated(client.load(target))
    assert isinstance(status, ModelStatus)
    return status


def _calls(messages: list[Message]) -> list[dict[str, str]]:
    calls = [call for message in messages for call in message.calls]
    results = [message.text for message in messages if message.role == "tool"]
    return [
        {"name": call.name, "arguments": call.arguments, "result": result}
        for call, result in zip(calls, results, strict=True)
    ]
