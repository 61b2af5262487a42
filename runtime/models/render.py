"""From a request to its prompt and its reply's parser, as a model and a preset shape them."""

from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.config import Preset
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.models.infill import InfillParser
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.models.served import ServedModel
from fireside.templates.conversation import Conversation, Image, Message
from fireside.templates.events import ThinkingCut
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Prompt, Rendered
from fireside.templates.rendering.enforceable import loosened

UNSEEN = "[An image was here, but you cannot see images.]"
# A reply that must be shorter than this has no use for a thought, nor tokens for its markers.
MIN_TOKENS_TO_THINK = 48


class Rendering(NamedTuple):
    prompt: Prompt
    parser: ReplyParser
    warnings: list[str]
    # Why thinking is off, where the model would otherwise have thought.
    thinking_cut: ThinkingCut | None = None


async def render(model: ServedModel, resolved: Resolved, request: ChatRequest) -> Rendering:
    if isinstance(conversation := request.input, Conversation):
        return await model.on_thread(lambda: _chat(model, resolved, request, conversation))
    return await _completion(model, request)


async def _completion(model: ServedModel, request: ChatRequest) -> Rendering:
    text = [Rendered(request.input)] if isinstance(request.input, str) else []
    grammar = None
    if given := request.grammar:
        grammar = await model.on_thread(lambda: loosened(given))
    parser = ReplyParser.plain(request.stop)
    if request.infill:
        parser = InfillParser(request.infill, request.stop)
    return Rendering(Prompt([*text], None, grammar), parser, [])


def _chat(
    model: ServedModel, resolved: Resolved, request: ChatRequest, conversation: Conversation
) -> Rendering:
    name, modelfile, warnings = model.spec.name, resolved.stored.modelfile, []
    conversation = _with_examples(_with_preset(conversation, resolved.preset), modelfile.messages)
    if unused := ", ".join(modelfile.unused):
        warnings.append(f"{name} runs without these parameters of its Modelfile: {unused}")
    if not model.vision and (blind := _without_images(conversation)):
        conversation = blind
        warnings.append(f"{name} cannot see images, so a note stands in for each")
    source = resolved.template if request.template is None else request.template
    template = model.template(source, tools=bool(conversation.tools))

    think, cut = conversation.wants_thought, None
    if think and not template.thinks:
        warnings.append(f"{name} is not a thinking model, so it answers without a thought")
    if template.thinks and think is not False and (reason := _leaves_no_thought(request)):
        conversation = structs.replace(conversation, think=False)
        cut = reason if think or template.thinks_by_default else None
    prompt = template.render(conversation, request.grammar)
    return Rendering(prompt, template.parser(conversation, prompt, request.stop), warnings, cut)


def _leaves_no_thought(request: ChatRequest) -> ThinkingCut | None:
    """The limit that does, if any. The template's own switch then gives the best answer."""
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
    return preset.think_in(structs.replace(conversation, messages=messages))


def _with_examples(conversation: Conversation, examples: list[Message]) -> Conversation:
    """A Modelfile's messages come between the system prompt and the rest."""
    system = list(takewhile(lambda message: message.role == "system", conversation.messages))
    rest = conversation.messages[len(system) :]
    return structs.replace(conversation, messages=[*system, *examples, *rest])


def _without_images(conversation: Conversation) -> Conversation | None:
    """The conversation with a note in place of each image, or None if it is to stay as it is.

    An image in the current message is left for the engine to refuse.
    """
    messages = conversation.messages
    pictured = [n for n, m in enumerate(messages) if any(isinstance(p, Image) for p in m.content)]
    if not pictured or conversation.is_current(pictured[-1]):
        return None
    messages = messages[:]
    for n in pictured:
        content = [UNSEEN if isinstance(part, Image) else part for part in messages[n].content]
        messages[n] = structs.replace(messages[n], content=content)
    return structs.replace(conversation, messages=messages)
