"""The one path from a request to its events: render, run on the engine, parse."""

import codecs
import contextlib
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.config import Preset
from fireside.runtime.engine.job import Accepted, Finished, Job, Piece, Reading, Started
from fireside.runtime.engine.process import Channel, Notify, task_ids
from fireside.runtime.errors import Busy, InvalidRequest
from fireside.runtime.model import Model
from fireside.runtime.pool import Choice, Pool, choose, ignore
from fireside.runtime.request import ChatRequest, Embeddings, EmbedRequest
from fireside.runtime.settings import checked, merged
from fireside.templates.environment import TemplateError
from fireside.templates.events import Done, Event, Finish, Progress, Usage
from fireside.templates.messages import Conversation, Message
from fireside.templates.parser import ReplyParser
from fireside.templates.prompt import Picture, Prompt, Rendered

# Requests that may wait for one model, beyond those that it runs at once.
MAX_QUEUED = 256
MAX_LOGPROBS = 20
MAX_MESSAGES = 10_000


class Prepared(NamedTuple):
    text: str
    tokens: list[int]
    ctx: int


class Generation:
    """A reply in progress. Its events end with `Done`, or else an error is raised."""

    def __init__(
        self, model: Model, channel: Channel, parser: ReplyParser, prompt_tokens: int
    ) -> None:
        self.model = model
        self.prompt_tokens = prompt_tokens
        self._channel = channel
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._cached = self._written = self._thought = 0
        # When the prompt was taken up, and when the first token came.
        self._began: float | None = None
        self._first: float | None = None

    async def __aiter__(self) -> AsyncIterator[Event]:
        async for events in self.batches():
            for event in events:
                yield event

    async def batches(self) -> AsyncIterator[list[Event]]:
        """All the events that are ready, each time there are some."""
        events: list[Event] = []
        while True:
            if events and self._channel.must_wait:
                yield events
                events = []
            now, report = await self._channel.get()
            match report:
                case Piece():
                    events += self._read(report, now)
                    if self._parser.stop is not None:
                        self._channel.cancel()
                        yield [*events, *self._finish(now, cut=False)]
                        return
                case Started():
                    self._began, self._cached = now, report.cached_tokens
                case Reading():
                    events.append(Progress("prompt", report.fraction))
                case Finished():
                    self._written = report.tokens
                    yield [*events, *self._finish(now, cut=report.reason == "length")]
                    return

    def _read(self, piece: Piece, now: float) -> list[Event]:
        self._first = self._first or now
        self._written += 1
        was_thinking = self._parser.thinking
        events = self._parser.feed(self._decoder.decode(piece.data), piece.special)
        self._thought += was_thinking or self._parser.thinking
        return [piece.logprob, *events] if piece.logprob else events

    def _finish(self, now: float, cut: bool) -> list[Event]:
        parser = self._parser
        events = parser.finish(cut)
        cut = cut and parser.stop is None
        finish: Finish = "length" if cut else "tool_calls" if parser.called else "stop"
        first = self._first or now
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self._cached,
            completion_tokens=self._written,
            thinking_tokens=self._thought,
            prompt_seconds=first - (self._began or first),
            completion_seconds=now - first,
        )
        return [*events, Done(finish, usage, parser.stop or None)]


@contextlib.asynccontextmanager
async def generate(
    pool: Pool, request: ChatRequest, notify: Notify = ignore
) -> AsyncIterator[Generation]:
    """Check and queue a request: a fault in it is raised on entering. Leaving cancels the work."""
    async with generate_all(pool, [request], notify) as [generation]:
        yield generation


@contextlib.asynccontextmanager
async def generate_all(
    pool: Pool, requests: list[ChatRequest], notify: Notify = ignore
) -> AsyncIterator[list[Generation]]:
    """Like `generate`, for the choices of one request, which have the same target."""
    for request in requests:
        _check(request)
    target = requests[0].target
    choice = choose(target.name)
    # Held once: a reload waits for the first hold to end, and a second would wait for the reload.
    async with pool.hold(choice, target.load, notify) as model:
        with contextlib.ExitStack() as running:
            yield [await _start(model, choice, request, running) for request in requests]


async def _start(
    model: Model, choice: Choice, request: ChatRequest, running: contextlib.ExitStack
) -> Generation:
    prompt, parser = await _render(model, request, choice.preset)
    if len(model.engine.channels) >= model.plan.parallel + MAX_QUEUED:
        raise Busy(
            f"{MAX_QUEUED} requests are already waiting for {model.stored.name}",
            "try again in a moment",
        )
    job = Job(
        id=next(task_ids),
        parts=prompt.parts,
        tokens=request.input if isinstance(request.input, list) else [],
        sampling=merged(request.sampling, choice.preset.sampling, model.sampling),
        max_tokens=request.max_tokens,
        thought=prompt.thought,
        think_budget=request.think_budget,
        grammar=prompt.grammar or request.grammar,
        logit_bias=request.logit_bias,
        logprobs=request.logprobs,
        adapter=choice.adapter,
        disk_cache=request.disk_cache,
        chat_id=request.chat_id,
    )
    channel = running.enter_context(model.engine.run(job))
    _, accepted = await channel.get()
    assert isinstance(accepted, Accepted)
    return Generation(model, channel, parser, accepted.prompt_tokens)


async def prepare(pool: Pool, request: ChatRequest) -> Prepared:
    """What the model would be sent, whether or not it fits."""
    _check(request)
    choice = choose(request.target.name)
    async with pool.hold(choice, request.target.load, ignore) as model:
        if isinstance(request.input, list):
            return Prepared(await model.detokenize(request.input), request.input, model.plan.ctx)
        prompt, _ = await _render(model, request, choice.preset)
        text = "".join("[image]" if isinstance(p, Picture) else p.text for p in prompt.parts)
        return Prepared(text, await model.tokenize(prompt.parts, True), model.plan.ctx)


async def embed(pool: Pool, request: EmbedRequest, notify: Notify = ignore) -> Embeddings:
    async with pool.use(request.target, notify) as model:
        return await model.embed(request.inputs, request.truncate)


def _check(request: ChatRequest) -> None:
    checked(request.sampling)
    count = len(request.input.messages) if isinstance(request.input, Conversation) else 1
    if not count:
        raise InvalidRequest("there are no messages", "send at least one")
    if count > MAX_MESSAGES:
        raise InvalidRequest(
            f"the request has {count:,} messages", f"send at most {MAX_MESSAGES:,}"
        )
    ranges: dict[str, tuple[list[float | None], float, float]] = {
        "max_tokens": ([request.max_tokens], 0, math.inf),
        "the thinking budget": ([request.think_budget], 0, math.inf),
        "top_logprobs": ([request.logprobs], 0, MAX_LOGPROBS),
        "logit_bias": (list(request.logit_bias.values()), -100, 100),
    }
    for name, (values, least, most) in ranges.items():
        for value in values:
            if value is not None and not least <= value <= most:
                allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
                raise InvalidRequest(f"{name} is {value}, which is out of range", f"use {allowed}")


async def _render(model: Model, request: ChatRequest, preset: Preset) -> tuple[Prompt, ReplyParser]:
    if not isinstance(request.input, Conversation):
        text = [Rendered(request.input)] if isinstance(request.input, str) else []
        return Prompt([*text]), ReplyParser.plain(request.stop)
    conversation = _with_preset(request.input, preset)

    def render() -> tuple[Prompt, ReplyParser]:
        template = model.template(request.template, tools=bool(conversation.tools))
        prompt = template.render(conversation, request.grammar)
        return prompt, template.parser(conversation, prompt, request.stop)

    try:
        return await model.on_thread(render)
    except TemplateError as error:
        raise InvalidRequest(error.message, error.hint) from None


def _with_preset(conversation: Conversation, preset: Preset) -> Conversation:
    messages = conversation.messages
    if preset.system and not any(message.role == "system" for message in messages):
        messages = [Message("system", [preset.system]), *messages]
    asked = conversation.think is not None or conversation.effort or conversation.variables
    think = conversation.think if asked else preset.think
    return structs.replace(conversation, messages=messages, think=think)
