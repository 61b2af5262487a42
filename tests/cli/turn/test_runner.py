"""The turn runner through the real server: what it saves, and which requests it sends."""

import pytest

from fireside.cli import client
from fireside.cli.history import chats
from fireside.cli.turn import runner
from fireside.cli.turn.frontend import Frontend
from fireside.cli.turn.runner import Turn
from fireside.cli.turn.settings import ChatSettings, Flags
from fireside.runtime.core.errors import Busy, ContextOverflow
from fireside.runtime.core.settings import LoadOptions
from fireside.templates.conversation import Message
from fireside.templates.events import Text
from tests.conftest import FIRESIDE, fireside
from tests.support.shell import shared_home
from tests.support.terminal import Terminal

PLAIN = ChatSettings("t/plain")
HI = Message("user", ["Hi"])


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    model = {"script": ["Hel", "lo"], "context": 512}
    with shared_home(tmp_path_factory, plain=model, other=model) as folder:
        yield folder


def saved_texts(chat):
    return [message.text for message in chats.load(chat.id).messages]


def test_an_answered_turn_is_saved_and_a_refused_replacement_changes_nothing():
    chat = chats.Chat("t/plain")
    assert Turn(chat, PLAIN).run(HI).text == "Hello"
    turn = Turn(chat, PLAIN, replaces_last=True)
    with pytest.raises(ContextOverflow):
        turn.run(Message("user", ["x" * 600]))
    assert not turn.answered
    assert [message.text for message in chat.messages] == saved_texts(chat) == ["Hi", "Hello"]


def test_an_interrupted_answer_is_saved_as_far_as_it_came():
    class Interrupting(Frontend):
        def show_reply(self, events):
            next(event for event in events if isinstance(event, Text))
            raise KeyboardInterrupt

    chat = chats.Chat("t/plain")
    with pytest.raises(KeyboardInterrupt):
        Turn(chat, PLAIN, Interrupting()).run(HI)
    assert saved_texts(chat) == ["Hi", "Hel"]


@pytest.mark.parametrize(
    ("flags", "num_loads"),
    [(LoadOptions(), 0), (LoadOptions(ctx=256), 0), (LoadOptions(parallel=2), 1)],
)
def test_a_first_question_makes_a_load_call_only_for_load_flags(monkeypatch, flags, num_loads):
    loads, load = [], client.load
    monkeypatch.setattr(client, "load", lambda request: loads.append(request) or load(request))
    settings = ChatSettings("t/plain", Flags(load=flags))
    assert Turn(chats.Chat("t/plain"), settings, on_overflow="refuse").run(HI).text == "Hello"
    assert len(loads) == num_loads


def test_a_full_queue_is_retried_only_on_request(monkeypatch):
    def busy_twice(request):
        if next(refusals, None):
            raise Busy("the queue is full")
        return chat(request)

    refusals, chat = iter([True, True]), client.chat
    monkeypatch.setattr(client, "chat", busy_twice)
    monkeypatch.setattr(runner, "BUSY_RETRY_S", 0)
    with pytest.raises(Busy):
        Turn(chats.Chat("t/plain"), PLAIN).run(HI)
    assert Turn(chats.Chat("t/plain"), PLAIN, retry_when_busy=True).run(HI).text == "Hello"


def test_load_flags_hold_in_a_resumed_chat_after_a_stop_and_after_a_change_of_model():
    def parallel():
        return {status.name: status.parallel for status in client.ps()}

    Turn(chats.Chat("t/plain"), PLAIN).run(HI)
    with Terminal([FIRESIDE, "chat", "-c", "--parallel", 3]) as terminal:
        terminal.ready()
        for stop in ["stop", "t/plain"], ["stop"]:
            assert parallel() == {"t/plain": 3}
            fireside(*stop)
            assert terminal.say("Hi").endswith("Hello")
        assert parallel() == {"t/plain": 3}
        terminal.say("/model t/other")
        assert parallel()["t/other"] == 3
