"""The request path and real engines, driven from a test without a server."""

import asyncio

import psutil
import pytest

from fireside.runtime import chat
from fireside.runtime.pool import Pool
from fireside.runtime.request import ChatRequest, Target
from fireside.runtime.settings import LoadOptions, Sampling
from fireside.templates.events import Notice
from fireside.templates.messages import Conversation, Message
from fireside.templates.reply import fold


def request(model, *content, load=None, think=None, messages=None, **fields):
    conversation = Conversation(messages or [Message("user", list(content or ["Hi"]))], think=think)
    fields.setdefault("sampling", Sampling(temperature=0))
    return ChatRequest(Target(str(model), LoadOptions(**(load or {}))), conversation, **fields)


class Session:
    def __init__(self, runner):
        self.run = runner.run
        self.pool = Pool()
        self.notices = []

    def notify(self, event):
        if isinstance(event, Notice):
            self.notices.append(event.text)

    async def reply(self, request):
        async with chat.generate(self.pool, request, self.notify) as generation:
            return fold([event async for event in generation])

    def ask(self, *arguments, **fields):
        return self.run(self.reply(request(*arguments, **fields)))

    def together(self, requests):
        async def gather():
            return await asyncio.gather(*map(self.reply, requests))

        return self.run(gather())

    def engines(self):
        children = psutil.Process().children()
        return [child for child in children if "engine.child" in " ".join(child.cmdline())]


@pytest.fixture
def session(home):
    with asyncio.Runner() as runner:
        session = Session(runner)
        yield session
        session.run(session.pool.unload())
