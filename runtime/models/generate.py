"""The one path from a request to its events: render, run on the engine, parse."""

import asyncio
import codecs
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.config import Preset
from fireside.runtime.core.errors import Busy, InvalidRequest
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.core.settings import merged
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.ipc.jobs import Accepted, Finished, Job, Piece, Prefilled, Started
from fireside.runtime.ipc.messages import TaskReport
from fireside.runtime.models.backlog import Backlog, Backlogs
from fireside.runtime.models.client import Channel, Notify, ignore, task_ids
from fireside.runtime.models.infill import InfillParser
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.models.served import ServedModel
from fireside.templates.conversation import Conversation, Image, Message
from fireside.templates.events import Done, Event, Finish, Notice, Progress, Usage
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Picture, Prompt, Rendered
from fireside.templates.rendering.enforceable import loosened

# Requests that may wait for one model, beyond those that it runs at once.
MAX_QUEUED = 256
MAX_MESSAGES = 10_000
UNSEEN = "[An image was here, but you cannot see images.]"

log = logging.getLogger("fireside")


class Prepared(NamedTuple):
    text: str
    tokens: list[int]
    ctx: int


class Generation:
    """A reply in progress. Its events end with `Done`, or else an error is raised."""

    def __init__(
        self, status: ModelStatus, parser: ReplyParser, accepted: Accepted, backlog: Backlog
    ) -> None:
        # The model as this request found it.
        self.status = status
        self.prompt_tokens = accepted.prompt_tokens
        self._truncated = accepted.truncated
        self.batches = backlog.batches
        self._backlog = backlog
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._cached = self._decoded = self._thought = 0
        # When the prefill began, and when the first token came.
        self._began: float | None = None
        self._first: float | None = None

    async def __aiter__(self) -> AsyncIterator[Event]:
        async for events in self.batches():
            for event in events:
                yield event

    async def follow(self, channel: Channel) -> None:
        """Parse reports as they come, so that a stop string ends the job even if nobody reads."""
        try:
            while not self._backlog.error:
                events = self._events(*await channel.get())
                self._backlog.add(events)
                if events and isinstance(events[-1], Done):
                    return
        except Exception as error:
            self._backlog.fail(error)
        finally:
            channel.cancel()

    def _events(self, now: float, report: TaskReport) -> list[Event]:
        match report:
            case Piece():
                events = self._parse(report, now)
                return events if self._parser.stop is None else events + self._finish(now, False)
            case Started():
                self._began, self._cached = now, report.cached_tokens
            case Prefilled():
                return [Progress("prompt", report.fraction)]
            case Finished():
                self._decoded = report.tokens
                return self._finish(now, cut=report.reason == "length")
        return []

    def _parse(self, piece: Piece, now: float) -> list[Event]:
        self._first = self._first or now
        self._decoded += 1
        was_thinking = self._parser.thinking
        events = self._parser.feed(self._decoder.decode(piece.data), piece.special)
        self._thought += was_thinking or self._parser.thinking
        return [piece.logprob, *events] if piece.logprob else events

    def _finish(self, now: float, cut: bool) -> list[Event]:
        parser = self._parser
        events = parser.finish(cut)
        cut = cut and parser.stop is None
        finish: Finish = "length" if cut else "tool_calls" if parser.called else "stop"
        if finish == "stop" and parser.silent:
            log.warning("%s ended its turn without an answer", self.status.name)
        first = self._first or now
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self._cached,
            completion_tokens=self._decoded,
            thinking_tokens=self._thought,
            prompt_seconds=first - (self._began or first),
            completion_seconds=now - first,
        )
        return [*events, Done(finish, usage, parser.stop or None, self._truncated)]


@contextlib.asynccontextmanager
async def generate(
    registry: Registry, resolved: Resolved, requests: list[ChatRequest], notify: Notify = ignore
) -> AsyncIterator[list[Generation]]:
    """Queue the choices of one request: a fault is raised on entering. Leaving cancels the work."""
    for request in requests:
        _check_messages(request)
    with contextlib.ExitStack() as running:
        # Once the jobs are sent, they alone keep the model busy, and only until they finish.
        async with registry.hold(resolved, notify) as model:
            generations = [
                await _start(model, resolved, request, registry.backlogs, running, notify)
                for request in requests
            ]
        yield generations


async def _start(
    model: ServedModel,
    resolved: Resolved,
    request: ChatRequest,
    backlogs: Backlogs,
    running: contextlib.ExitStack,
    notify: Notify,
) -> Generation:
    request = resolved.preset.limit(request)
    prompt, parser = await _render(model, resolved, request, notify)
    if prompt.unenforced:
        _warn(notify, f"these rules of the schema are not enforced: {', '.join(prompt.unenforced)}")
    if request.infill:
        parser = InfillParser(request.infill, request.stop)
    if len(model.engine.unfinished) >= model.plan.parallel + MAX_QUEUED:
        raise Busy(
            f"{MAX_QUEUED} requests are already waiting for {model.stored.name}",
            "try again in a moment",
        )
    job = Job(
        id=next(task_ids),
        parts=prompt.parts,
        tokens=request.input if isinstance(request.input, list) else [],
        sampling=merged(request.sampling, resolved.preset.sampling, model.sampling),
        max_tokens=request.max_tokens,
        ctx=model.limit(resolved.ctx),
        thought=prompt.thought,
        think_budget=request.think_budget,
        grammar=prompt.grammar,
        logit_bias=request.logit_bias,
        logprobs=request.logprobs,
        adapter=resolved.adapter,
        disk_cache=request.disk_cache and resolved.disk_cache,
        chat_id=request.chat_id,
        infill=request.infill,
    )
    channel = running.enter_context(model.engine.run(job))
    _, accepted = await channel.get()
    assert isinstance(accepted, Accepted)
    for notice in accepted.notices:
        notify(notice)
    if accepted.truncated:
        _warn(notify, f"the code around the gap was truncated to fit {model.stored.name}")
    backlog = running.enter_context(backlogs.open())
    generation = Generation(model.status(resolved.ctx), parser, accepted, backlog)
    running.callback(asyncio.create_task(generation.follow(channel)).cancel)
    return generation


async def prepare(registry: Registry, resolved: Resolved, request: ChatRequest) -> Prepared:
    """What the model would be sent, whether or not it fits."""
    _check_messages(request)
    async with registry.hold(resolved) as model:
        ctx = model.status(resolved.ctx).ctx
        if isinstance(request.input, list):
            return Prepared(await model.detokenize(request.input), request.input, ctx)
        prompt, _ = await _render(model, resolved, request)
        text = "".join("[image]" if isinstance(p, Picture) else p.text for p in prompt.parts)
        return Prepared(text, await model.tokenize(prompt.parts, True), ctx)


def _check_messages(request: ChatRequest) -> None:
    count = len(request.input.messages) if isinstance(request.input, Conversation) else 1
    if not count:
        raise InvalidRequest("there are no messages", "send at least one")
    if count > MAX_MESSAGES:
        raise InvalidRequest(
            f"the request has {count:,} messages", f"send at most {MAX_MESSAGES:,}"
        )


async def _render(
    model: ServedModel, resolved: Resolved, request: ChatRequest, notify: Notify = ignore
) -> tuple[Prompt, ReplyParser]:
    if not isinstance(request.input, Conversation):
        text = [Rendered(request.input)] if isinstance(request.input, str) else []
        grammar, left_out = request.grammar, set[str]()
        if given := request.grammar:
            grammar, left_out = await model.on_thread(lambda: loosened(given))
        return Prompt([*text], None, grammar, sorted(left_out)), ReplyParser.plain(request.stop)
    conversation = _with_preset(request.input, resolved.preset)
    if not model.status().vision and (blind := _without_images(conversation)):
        conversation = blind
        _warn(notify, f"{model.stored.name} cannot see images, so a note stands in for each")
    source = resolved.template if request.template is None else request.template

    def render() -> tuple[Prompt, ReplyParser]:
        template = model.template(source, tools=bool(conversation.tools))
        prompt = template.render(conversation, request.grammar)
        return prompt, template.parser(conversation, prompt, request.stop)

    return await model.on_thread(render)


def _with_preset(conversation: Conversation, preset: Preset) -> Conversation:
    messages = conversation.messages
    if preset.system and not any(message.role == "system" for message in messages):
        messages = [Message("system", [preset.system]), *messages]
    asked = conversation.think is not None or conversation.effort or conversation.variables
    think = conversation.think if asked else preset.think
    return structs.replace(conversation, messages=messages, think=think)


def _without_images(conversation: Conversation) -> Conversation | None:
    """The conversation with a note in place of each image, or None if it is to stay as it is.

    A plain question about an image is left for the engine to refuse. Other images come from the
    history or from an agent's tools, and a refusal would meet every later request too.
    """
    messages = conversation.messages
    pictured = [n for n, m in enumerate(messages) if any(isinstance(p, Image) for p in m.content)]
    roles = [message.role for message in messages[-2:]]
    asked = roles[-1] == "user" and "tool" not in roles and not conversation.tools
    if not pictured or (asked and pictured[-1] == len(messages) - 1):
        return None
    messages = messages[:]
    for n in pictured:
        content = [UNSEEN if isinstance(part, Image) else part for part in messages[n].content]
        messages[n] = structs.replace(messages[n], content=content)
    return structs.replace(conversation, messages=messages)


def _warn(notify: Notify, text: str) -> None:
    """The terminal shows notices. For the other protocols there is only the log."""
    log.warning("%s", text)
    notify(Notice(text, warning=True))
