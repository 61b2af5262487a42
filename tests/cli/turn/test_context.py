"""Which turns of a chat are sent: against the real server's limits, and for any chat at all."""

import random
import subprocess

import pytest

from fireside.cli import client
from fireside.cli.history import chats
from fireside.cli.turn import context
from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.llama.vocabulary import MAX_RUN_CHARS
from fireside.templates.conversation import Message
from tests.conftest import FIRESIDE, fireside
from tests.support.shell import shared_home
from tests.support.terminal import Terminal

SETTINGS = ChatSettings("any")


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    small = {"script": ["Hi"], "cues": {"@seen": ["Seen"]}, "context": 1024}
    with shared_home(tmp_path_factory, small=small, large=small | {"context": 16384}) as folder:
        yield folder


def turns(*questions):
    return [m for each in questions for m in (Message("user", [each]), Message("assistant", ["a"]))]


@pytest.mark.parametrize(
    ("old", "dropped", "why"),
    [
        (["x " * 3750] * 40, 0, "outgrown its 16,384 tokens"),
        (["x " * 3750] * 40, 78, "outgrown its 16,384 tokens"),
        (["x"] * 5001, 0, "outgrown its 16,384 tokens"),
        (["x" * (MAX_RUN_CHARS + 1)], 0, f"more than {MAX_RUN_CHARS:,} characters"),
        (["\x01" * 12_000_000], 0, "larger than the limit"),
    ],
    ids=["tokens", "tokens that had left", "messages", "one word", "bytes"],
)
def test_a_chat_past_a_limit_leaves_out_its_oldest_turns_only_if_told_to(old, dropped, why):
    chats.Chat("t/large", messages=turns(*old, "@seen"), dropped=dropped).save()
    refused = fireside("chat", "-c", "hi", "--no-stdin")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert why in refused.stderr and "--truncate" in refused.stderr
    for _ in range(2):
        done = fireside("chat", "-c", "hi", "--truncate", input=None, stdin=subprocess.DEVNULL)
        assert done.stdout == "Seen\n", done.stderr
        assert why in done.stderr and "no longer sees the first" in done.stderr
    assert len(chats.last().messages) == 2 * len(old) + 6


def test_a_huge_chat_resumes_and_follows_each_change_of_context():
    saved = chats.Chat("t/small", messages=turns(*["x"] * 5001, "@seen"))
    saved.save()

    def kept():
        assert terminal.say("hi").endswith("Seen")
        chat = chats.last()
        return len(chat.messages) - chat.dropped

    with Terminal([FIRESIDE, "chat", "--resume", saved.id]) as terminal:
        terminal.expect("outgrown its 1,024 tokens")
        small = kept()
        assert "outgrown its 16,384 tokens" in terminal.say("/model t/large")
        large = kept()
        assert "outgrown its 4,096 tokens" in terminal.say("/set ctx 4096")
        assert 3 * small < kept() < large / 3


@pytest.fixture
def counted_sizes(monkeypatch):
    """Fake a server on which a character is a token, and list the size of each counted prompt."""
    sizes = []

    def count(request):
        messages = request.input.messages
        sizes.append(sum(len(message.text) for message in messages))
        if len(messages) > 100:
            raise InvalidRequest("too many messages")
        if sizes[-1] > 2000:
            raise ContextOverflow("too long to count")
        return client.Count(sizes[-1], 1000)

    monkeypatch.setattr(client, "count", count)
    return sizes


def test_cuts_are_few_and_counting_does_not_grow_with_the_chat(counted_sizes):
    rng = random.Random(0)
    for longest in [2, 30, 200]:
        chat, cuts, written = chats.Chat("any"), 0, 0
        for _ in range(500):
            before, counted_sizes[:] = chat.dropped, []
            question, answer = turns("x" * rng.randint(1, longest))
            chat.messages.append(question)
            window = context.fit(chat, SETTINGS, restore=rng.random() < 0.5)
            assert (
                window.num_tokens
                == sum(len(message.text) for message in chat.prompt_messages())
                <= 875
            )
            assert (
                chat.prompt_messages()[-1] is question and chat.prompt_messages()[0].role == "user"
            )
            assert chat.dropped >= before and sum(counted_sizes) < 20_000
            if chat.dropped > before:
                cuts += 1
                assert 500 - longest - 1 <= window.num_tokens <= 500 or window.refusal
            chat.messages.append(answer)
            written += len(question.text) + 1
        # Each cut frees 375 tokens, or half of the 50 turns that the server takes.
        assert 0 < cuts <= written / 375 + 500 / 25


def test_a_question_that_is_refused_by_itself_costs_no_turn(counted_sizes):
    chat = chats.Chat("any", messages=[*turns("a", "b"), Message("user", ["x" * 3000])])
    with pytest.raises(ContextOverflow):
        context.fit(chat, SETTINGS)
    assert chat.dropped == 0
