"""Renders a request into its prompt, and makes the parser for its reply."""

from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.presets import Preset
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.generation.infill import InfillParser
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.models.served import ServedModel
from fireside.templates.conversation import Conversation, Image, Message
from fireside.templates.events import ThinkingCut
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Prompt, Rendered
from fireside.templates.rendering.relax import relax_grammar

IMAGE_PLACEHOLDER = "[An image was here, but you cannot see images.]"
# Below this `max_tokens` thinking is turned off, since it would leave no tokens for the answer.
MIN_TOKENS_TO_THINK = 48


class Rendering(NamedTuple):
    prompt: Prompt
    parser: ReplyParser
    warnings: list[str]
    # Why thinking is off, where the model would otherwise have thought.
    thinking_cut: ThinkingCut | None = None


async def render(model: ServedModel, resolved: ResolvedTarget, request: ChatRequest) -> Rendering:
    if isinstance(conversation := request.input, Conversation):
        return await model.run_in_thread(_render_chat, model, resolved, request, conversation)
    text = [Rendered(request.input)] if isinstance(request.input, str) else []
    grammar = await model.run_in_thread(relax_grammar, request.grammar) if request.grammar else None
    parser = ReplyParser.plain(request.stop)
    if request.infill:
        parser = InfillParser(request.infill, request.stop)
    return Rendering(Prompt([*text], None, grammar), parser, [])


def _render_chat(
    model: ServedModel, resolved: ResolvedTarget, request: ChatRequest, conversation: Conversation
) -> Rendering:
    name, modelfile, warnings = model.spec.name, resolved.stored.modelfile, []
    conversation = _with_examples(_with_preset(conversation, resolved.preset), modelfile.messages)
    if unused := ", ".join(modelfile.unused):
        warnings.append(f"{name} runs without these parameters of its Modelfile: {unused}")
    if not model.spec.vision and (text_only := _without_images(conversation)):
        conversation = text_only
        warnings.append(f"{name} cannot see images, so a note stands in for each")
    source = resolved.template if request.template is None else request.template
    template = model.template(source, tools=bool(conversation.tools))

    think, cut = conversation.thinking_enabled, None
    if think and not template.thinks:
        warnings.append(f"{name} is not a thinking model, so it answers without a thought")
    limit = _limit_that_prevents_thinking(request)
    if limit and template.thinks and think is not False:
        conversation = structs.replace(conversation, think=False)
        if think or template.thinks_by_default:
            cut = limit
    prompt = template.render(conversation, request.grammar)
    return Rendering(prompt, template.parser(conversation, prompt, request.stop), warnings, cut)


def _limit_that_prevents_thinking(request: ChatRequest) -> ThinkingCut | None:
    """Find a limit too tight for any thought. Turning thinking off then answers best."""
    if request.think_budget == 0:
        return "budget"
    if request.think_seconds == 0:
        return "time"
    if request.max_tokens is not None and request.max_tokens < MIN_TOKENS_TO_THINK:
        return "max_tokens"
    return None


def _with_preset(conversation: Conversation, preset: Preset) -> Conversation:
    messages = conversation.messages
    if preset.system and not any(message.role == "system" for message in messages):
        messages = [Message("system", [preset.system]), *messages]
    return preset.apply_thinking(structs.replace(conversation, messages=messages))


def _with_examples(conversation: Conversation, examples: list[Message]) -> Conversation:
    """Insert a Modelfile's example messages after the system prompt."""
    system = list(takewhile(lambda message: message.role == "system", conversation.messages))
    rest = conversation.messages[len(system) :]
    return structs.replace(conversation, messages=[*system, *examples, *rest])


def _without_images(conversation: Conversation) -> Conversation | None:
    """Replace each image with a placeholder. Returns None if nothing is to be replaced.

    An image in the current message is left for the engine to refuse.
    """
    messages = conversation.messages
    with_images = [
        n for n, m in enumerate(messages) if any(isinstance(p, Image) for p in m.content)
    ]
    if not with_images or conversation.is_in_current_turn(with_images[-1]):
        return None
    messages = messages[:]
    for n in with_images:
        content = [
            IMAGE_PLACEHOLDER if isinstance(part, Image) else part for part in messages[n].content
        ]
        messages[n] = structs.replace(messages[n], content=content)
    return structs.replace(conversation, messages=messages)
