"""The one path from a request to its events: render, run on the engine, parse."""

import asyncio
import codecs
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.callers import Caller
from fireside.runtime.core.errors import Busy, InvalidRequest
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.core.settings import merged
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.generation.conformance import Schemas
from fireside.runtime.generation.render import Rendering, render
from fireside.runtime.ipc.jobs import (
    Accepted,
    Finished,
    Job,
    Piece,
    PrefillProgress,
    Started,
    ThoughtCut,
)
from fireside.runtime.ipc.messages import EndThought, TaskReport
from fireside.runtime.models.backlog import Backlog, Backlogs
from fireside.runtime.models.engine_client import Channel, Notify, ignore, task_ids
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.models.served import ServedModel
from fireside.templates.conversation import Conversation
from fireside.templates.events import (
    CallStarted,
    Done,
    Event,
    Finish,
    Notice,
    Progress,
    ThinkingCut,
    Usage,
)
from fireside.templates.prompt import Prompt, PromptImage
from fireside.templates.reply import fold

# Requests that may wait for one model, beyond those that it runs at once.
MAX_QUEUED = 256
MAX_MESSAGES = 10_000

log = logging.getLogger("fireside")


class TokenizedPrompt(NamedTuple):
    text: str
    tokens: list[int]
    ctx: int
    warnings: list[str]


class Generation:
    """A reply in progress. Its events end with `Done`, or else an error is raised."""

    def __init__(
        self,
        current_status: Callable[[], ModelStatus],
        rendering: Rendering,
        accepted: Accepted,
        backlog: Backlog,
        end_thought: Callable[[], None],
        warnings: list[str],
        tool_names: set[str],
    ) -> None:
        # The model's status when the request began, with the request's own `ctx`.
        self.status = current_status()
        self.current_status = current_status
        self.prompt_tokens = accepted.prompt_tokens
        self._truncated = accepted.truncated
        self._warnings = warnings
        self.batches = backlog.batches
        self._backlog = backlog
        # Makes the model answer now, if it is still thinking.
        self.end_thought = end_thought
        self._tool_names = tool_names
        self._parser = rendering.parser
        self._thinking_cut: ThinkingCut | None = rendering.thinking_cut
        self._probability: float | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_cached_tokens = self._num_completion_tokens = self._num_thinking_tokens = 0
        self._prefill_started_at: float | None = None
        self._first_token_at: float | None = None

    async def __aiter__(self) -> AsyncIterator[Event]:
        async for events in self.batches():
            for event in events:
                yield event

    async def read_reports(self, channel: Channel, schemas: Schemas | None) -> None:
        """Parse reports as they come, so that a stop string ends the job even if nobody reads."""
        all_events: list[Event] = []
        try:
            while not self._backlog.error:
                events = self._to_events(*await channel.get())
                self._warnings += (
                    f"the model called {event.name[:100]!r}, which is not an allowed tool"
                    for event in events
                    if isinstance(event, CallStarted) and event.name not in self._tool_names
                )
                if schemas:
                    all_events += events
                if not events or not isinstance(done := events[-1], Done):
                    self._backlog.add(events)
                    continue
                channel.cancel()
                if schemas and done.finish != "length":
                    violation = await schemas.find_violation(fold(all_events).message)
                    done = structs.replace(done, schema_violation=violation)
                events[-1] = structs.replace(done, warnings=tuple(self._warnings))
                self._backlog.add(events)
                return
        except Exception as error:
            self._backlog.fail(error)
        finally:
            channel.cancel()

    def _to_events(self, now: float, report: TaskReport) -> list[Event]:
        match report:
            case Piece():
                events = self._parse(report, now)
                if self._parser.stop is not None:
                    events += self._finish(now, cut=False)
                return events
            case Started():
                self._prefill_started_at, self._num_cached_tokens = now, report.cached_tokens
            case PrefillProgress():
                return [Progress("prompt", report.fraction)]
            case ThoughtCut():
                self._thinking_cut = self._thinking_cut or report.reason
            case Finished():
                self._num_completion_tokens, self._probability = report.tokens, report.probability
                return self._finish(now, cut=report.reason == "length")
        return []

    def _parse(self, piece: Piece, now: float) -> list[Event]:
        self._first_token_at = self._first_token_at or now
        self._num_completion_tokens += 1
        was_thinking = self._parser.thinking
        events = self._parser.feed(self._decoder.decode(piece.data), piece.special)
        if was_thinking or self._parser.thinking:
            self._num_thinking_tokens += 1
        return [piece.logprob, *events] if piece.logprob else events

    def _finish(self, now: float, cut: bool) -> list[Event]:
        parser = self._parser
        events = parser.finish(cut)
        cut = cut and parser.stop is None
        finish: Finish = "stop"
        if cut:
            finish = "length"
        elif parser.has_calls:
            finish = "tool_calls"
        if finish == "stop" and parser.is_empty:
            log.warning("%s ended its turn without an answer", self.status.name)
            self._warnings.append("the model ended its turn without an answer")
        first_token_at = self._first_token_at or now
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self._num_cached_tokens,
            completion_tokens=self._num_completion_tokens,
            thinking_tokens=self._num_thinking_tokens,
            prompt_seconds=first_token_at - (self._prefill_started_at or first_token_at),
            completion_seconds=now - first_token_at,
        )
        stop = parser.stop or None
        done = Done(finish, usage, stop, self._truncated, self._thinking_cut, self._probability)
        return [*events, done]


@contextlib.asynccontextmanager
async def generate(
    registry: Registry,
    resolved: ResolvedTarget,
    requests: list[ChatRequest],
    caller: Caller,
    notify: Notify = ignore,
) -> AsyncIterator[list[Generation]]:
    """Queue each choice of one request. Entering raises any refusal, and leaving cancels."""
    for request in requests:
        _check_messages(request)
    with contextlib.ExitStack() as running:
        # Once the jobs are sent, they alone keep the model busy, and only until they finish.
        async with registry.acquire(resolved, notify) as model:
            start = partial(_start, model, resolved, caller, registry.backlogs, running, notify)
            check_lock = asyncio.Lock()
            generations = [await start(request, check_lock) for request in requests]
        yield generations


async def _start(
    model: ServedModel,
    resolved: ResolvedTarget,
    caller: Caller,
    backlogs: Backlogs,
    running: contextlib.ExitStack,
    notify: Notify,
    request: ChatRequest,
    check_lock: asyncio.Lock,
) -> Generation:
    """Render one choice, send its job to the engine, and wait until the engine accepts it."""
    request = resolved.preset.apply_limits(request)
    rendering = await render(model, resolved, request)
    if len(model.engine.unfinished) >= model.plan.num_slots + MAX_QUEUED:
        raise Busy(
            f"{MAX_QUEUED} requests are already waiting for {model.spec.name}",
            "try again in a moment",
        )
    job = build_job(model, resolved, request, rendering.prompt, caller)
    channel = running.enter_context(model.engine.run(job))
    _, accepted = await channel.get()
    assert isinstance(accepted, Accepted)
    warnings = rendering.warnings[:]
    if accepted.truncated:
        warnings.append(f"the code around the gap was truncated to fit {model.spec.name}")
    for warning in warnings:
        log.warning("%s", warning)
        # The terminal shows this now, and ignores the copy in `Done`.
        notify(Notice(warning, warning=True))
    for notice in accepted.notices:
        notify(notice)
    warnings = [*request.warnings, *warnings, *(notice.text for notice in accepted.notices)]
    backlog = running.enter_context(backlogs.open())
    end_thought = partial(model.engine.send, EndThought(job.id))
    status = partial(model.status, resolved.ctx)
    tools = request.input.tools if isinstance(request.input, Conversation) else []
    names = {tool.name for tool in tools}
    generation = Generation(status, rendering, accepted, backlog, end_thought, warnings, names)
    schemas = Schemas.from_request(request, rendering.prompt, check_lock)
    running.callback(asyncio.create_task(generation.read_reports(channel, schemas)).cancel)
    return generation


def build_job(
    model: ServedModel,
    resolved: ResolvedTarget,
    request: ChatRequest,
    prompt: Prompt,
    caller: Caller,
) -> Job:
    sampling, grammar = merged(request.sampling, resolved.preset.sampling), prompt.grammar
    if grammar and sampling.temperature is not None:
        grammar = structs.replace(grammar, greedy=False)
    return Job(
        id=next(task_ids),
        parts=prompt.parts,
        tokens=request.input if isinstance(request.input, list) else [],
        sampling=merged(sampling, model.sampling),
        max_tokens=request.max_tokens,
        ctx=model.request_ctx(resolved.ctx),
        stop_tokens=[*prompt.stop_tokens, *request.stop_tokens],
        thought=prompt.thought,
        think_budget=request.think_budget,
        think_seconds=request.think_seconds,
        grammar=grammar,
        logit_bias=request.logit_bias,
        logprobs=request.logprobs,
        adapter=resolved.adapter,
        caller=caller,
        disk_cache=request.disk_cache and resolved.disk_cache,
        chat_id=request.chat_id,
        infill=request.infill,
    )


async def tokenize_prompt(
    registry: Registry, resolved: ResolvedTarget, request: ChatRequest
) -> TokenizedPrompt:
    """Render and tokenize a chat or a text without running it, whether or not it fits."""
    _check_messages(request)
    async with registry.acquire(resolved) as model:
        ctx = model.status(resolved.ctx).ctx
        rendering = await render(model, resolved, resolved.preset.apply_limits(request))
        prompt, warnings = rendering.prompt, [*request.warnings, *rendering.warnings]
        text = "".join("[image]" if isinstance(p, PromptImage) else p.text for p in prompt.parts)
        return TokenizedPrompt(text, await model.tokenize(prompt.parts, True), ctx, warnings)


def _check_messages(request: ChatRequest) -> None:
    count = len(request.input.messages) if isinstance(request.input, Conversation) else 1
    if not count:
        raise InvalidRequest("there are no messages", "send at least one")
    if count > MAX_MESSAGES:
        raise InvalidRequest(
            f"the request has {count:,} messages", f"send at most {MAX_MESSAGES:,}"
        )
