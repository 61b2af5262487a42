"""Prefills the start of a chat request whose question is still being typed."""

from functools import partial
from os.path import commonprefix

from msgspec import structs

from fireside.runtime.core.callers import OWNER
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.generation.generate import build_job
from fireside.runtime.generation.render import render
from fireside.runtime.ipc.jobs import Finished
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.models.served import ServedModel
from fireside.templates.conversation import Conversation
from fireside.templates.prompt import Part, Prompt, Rendered

# What the prompts for two unlike questions share, the prompt for any other should start with too.
PROBE_QUESTIONS = ("Why?", "0 or 1")


async def prefill(registry: Registry, resolved: ResolvedTarget, request: ChatRequest) -> None:
    """Cache what a prompt holds before its question, which is its last message's last part."""
    if isinstance(request.input, Conversation) and request.input.messages:
        await registry.run_when_idle(resolved, partial(_prefill, resolved, request))


async def _prefill(resolved: ResolvedTarget, request: ChatRequest, model: ServedModel) -> None:
    request = resolved.preset.apply_limits(request)
    first, second = [
        (await render(model, resolved, _with_question(request, question))).prompt.parts
        for question in PROBE_QUESTIONS
    ]
    job = build_job(model, resolved, request, Prompt(shared_prefix(first, second)), OWNER)
    # A batch's shape changes its rounding, so a seeded reply would depend on when Enter came.
    if not job.parts or job.sampling.seed is not None:
        return
    with model.engine.run(structs.replace(job, prefill_only=True)) as channel:
        while not isinstance((await channel.get())[1], Finished):
            pass


def shared_prefix(first: list[Part], second: list[Part]) -> list[Part]:
    """Find the start of two prompts whose tokens, but for the last, no later text can change."""
    shared: list[Part] = []
    for one, other in zip(first, second, strict=False):
        if one == other:
            shared.append(one)
            continue
        if isinstance(one, Rendered) and isinstance(other, Rendered):
            # A run of whitespace is split into tokens according to what follows it.
            text = commonprefix([one.text, other.text]).rstrip()  # noqa: RUF071
            if text:
                shared.append(Rendered(text))
        break
    return shared


def _with_question(request: ChatRequest, question: str) -> ChatRequest:
    assert isinstance(request.input, Conversation)
    *history, last = request.input.messages
    last = structs.replace(last, content=[*last.content[:-1], question])
    return structs.replace(request, input=structs.replace(request.input, messages=[*history, last]))
