"""From a request to its prompt and its reply's parser, as a model and a preset shape them."""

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
        rendering = await model.on_thread(lambda: _chat(model, resolved, request, conversation))
    else:
        rendering = await _completion(model, request)
    if rules := ", ".join(rendering.prompt.unenforced):
        rendering.warnings.append(f"these rules of the schema are not enforced: {rules}")
    return rendering


async def _completion(model: ServedModel, request: ChatRequest) -> Rendering:
    text = [Rendered(request.input)] if isinstance(request.input, str) else []
    grammar, left_out = request.grammar, set[str]()
    if given := request.grammar:
        grammar, left_out = await model.on_thread(lambda: loosened(given))
    parser = ReplyParser.plain(request.stop)
    if request.infill:
        parser = InfillParser(request.infill, request.stop)
    return Rendering(Prompt([*text], None, grammar, sorted(left_out)), parser, [])


def _chat(
    model: ServedModel, resolved: Resolved, request: ChatRequest, conversation: Conversation
) -> Rendering:
    name, warnings = model.stored.name, []
    conversation = _with_preset(conversation, resolved.preset)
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
