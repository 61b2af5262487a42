"""The request path and real engines, driven from a test without a server."""

import asyncio
import os

import pytest

from fireside.runtime.core import config
from fireside.runtime.core.callers import OWNER
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import LoadOptions, Sampling
from fireside.runtime.generation import generate
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolver import resolve
from fireside.runtime.store.library import Library
from fireside.templates.conversation import Conversation, Message
from fireside.templates.events import Notice
from fireside.templates.reply import fold
from tests.support.servers import engines


def request(model, *content, ctx=None, think=None, messages=None, **fields):
    conversation = Conversation(messages or [Message("user", list(content or ["Hi"]))], think=think)
    fields.setdefault("sampling", Sampling(temperature=0))
    return ChatRequest(Target(str(model), ctx), conversation, **fields)


class Session:
    def __init__(self, runner):
        self.run = runner.run
        self.registry = Registry()
        self.notices = []

    def notify(self, event):
        if isinstance(event, Notice):
            self.notices.append(event.text)

    def generate(self, *requests):
        resolved = resolve(requests[0].target, config.read(), Library())
        return generate.generate(self.registry, resolved, list(requests), OWNER, self.notify)

    async def reply(self, request):
        async with self.generate(request) as [generation]:
            return fold([event async for event in generation])

    async def load(self, model, **flags):
        resolved = resolve(Target(str(model)), config.read(), Library())
        return await self.registry.load(resolved, LoadOptions(**flags), self.notify)

    def ask(self, model, *content, load=None, **fields):
        """Chat as a command does: with load flags, after a `load` call."""
        if load:
            self.run(self.load(model, **load))
            fields["ctx"] = load.get("ctx")
        return self.run(self.reply(request(model, *content, **fields)))

    def together(self, requests):
        async def gather():
            return await asyncio.gather(*map(self.reply, requests))

        return self.run(gather())

    def engines(self):
        return engines(os.getpid())


@pytest.fixture
def session(home):
    with asyncio.Runner() as runner:
        session = Session(runner)
        yield session
        session.run(session.registry.unload_and_reset())
