"""A model's chat template: turns a conversation into a prompt, and makes its reply's parser."""

import json
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from fireside.templates.conversation import Conversation, Message, Tool
from fireside.templates.dialects import ThinkingStyle
from fireside.templates.errors import LimitError, TemplateError
from fireside.templates.parsing.literals import GEMMA_QUOTE
from fireside.templates.parsing.parser import ReplyFormat, ReplyParser
from fireside.templates.parsing.schema import Json
from fireside.templates.prompt import Grammar, Prompt, SpecialTokens
from fireside.templates.rendering.assistant_prefill import align_with_prefill
from fireside.templates.rendering.capabilities import Capabilities
from fireside.templates.rendering.grammar import ToolCallGrammar
from fireside.templates.rendering.instructions import AFTER_RESULTS_INSTRUCTION, add_instructions
from fireside.templates.rendering.messages import MessageAdapter, tools_as_json
from fireside.templates.rendering.placeholders import Placeholders, longest_match_pattern
from fireside.templates.rendering.probe import Probe, template_variables
from fireside.templates.rendering.relax import relax_grammar, relax_schema
from fireside.templates.rendering.thinking import apply_thinking, thinking_variables
from fireside.templates.rendering.tool_schemas import ToolSchemaAdapter
from fireside.templates.sandbox.environment import compile_template, run_template
from fireside.templates.sandbox.limits import BudgetExceededError, enforce_limits

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """A chat template, compiled and probed once, then safe to use from any thread.

    With no source it is ChatML.
    """

    def __init__(self, source: str | None, specials: SpecialTokens) -> None:
        source = CHATML if source is None else source
        self._template = compile_template(source)
        self._specials = specials
        with enforce_limits():
            self._probe = probe = Probe(self._template, source, specials)
            self._tool_adapter = ToolSchemaAdapter(probe.render_with_tool)
        self.caps = probe.caps
        self.style = probe.styles[0] if probe.styles else None
        self.thinks, self.thinks_by_default = probe.thinks, probe.thinks_by_default
        self.native_tools = probe.caps.renders_tools or probe.caps.renders_calls

        # Find the special tokens that occur in the markers of the detected formats.
        rows = [astuple(row) for row in (*probe.styles, probe.caps.call_format)]
        dialect = " ".join([GEMMA_QUOTE, *_flatten_strings(rows)])
        # Some user-defined tokens are ordinary text, such as Gemma's `<table>` and runs of spaces.
        tokens = [token for token in specials.tokens if len(token.strip()) > 2]
        self._marker_tokens = [token for token in tokens if token in dialect]
        self._marker_controls = [t for t in self._marker_tokens if t in specials.controls]
        # A model that starts the user's next turn has ended its own, even without an end token.
        turn_tokens = [token for token in specials.controls if token in probe.turn_separator]
        self._stop_tokens = [specials.controls[t] for t in turn_tokens if t not in dialect]
        # In messages, mask whatever the tokenizer or the template would take for markup.
        used = [token for token in tokens if token in probe.seen_text]
        tags = [tag for style in probe.styles for tag in (style.opener, style.closer)]
        # A tag that holds a special token is masked by that token alone.
        text_tags = [tag for tag in tags if not any(token in tag for token in self._marker_tokens)]
        masked = [*specials.controls, *self._marker_tokens, *used, *text_tags]
        self._masked = longest_match_pattern(masked)

    def render(self, conversation: Conversation, answer: Grammar | None = None) -> Prompt:
        """Render a conversation. The prompt's grammar combines `answer` with that of the tools."""
        if not conversation.messages:
            raise TemplateError("the conversation has no messages", "send at least one")
        try:
            with enforce_limits():
                return self._render(conversation, answer)
        except BudgetExceededError as error:
            hint = "send fewer or smaller schemas"
            raise LimitError(f"reading the request's schemas was stopped: {error}", hint) from None
        except RecursionError:
            hint = "flatten the tools' schemas and the calls' arguments"
            raise TemplateError("the request nests too deeply", hint) from None

    def parser(self, conversation: Conversation, prompt: Prompt, stop: list[str]) -> ReplyParser:
        """Make the streaming parser for the reply to a prompt that `render` returned."""
        thinking = prompt.thought
        style = thinking.style if thinking else None
        max_calls = None if conversation.parallel_calls else 1
        format = ReplyFormat(
            style=style,
            in_thinking=bool(thinking and thinking.open),
            in_answer=_assistant_prefill(conversation) is not None,
            closer_is_token=bool(style and style.closer in self._specials.tokens),
            tags_are_text=bool(style and _tags_are_text(conversation, prompt, style)),
            call_format=self.caps.call_format,
            tools=conversation.tools,
            max_calls=max_calls if _callable_tools(conversation) else 0,
            marker_tokens=self._marker_controls,
            control_tokens=self._specials.controls,
        )
        return ReplyParser(format, stop)

    def _render(self, conversation: Conversation, answer: Grammar | None) -> Prompt:
        placeholders = Placeholders(self._masked, self._specials.tokens)
        tools, may_call = conversation.tools, bool(_callable_tools(conversation))
        prefill = _assistant_prefill(conversation)
        history = conversation.messages[:-1] if prefill else conversation.messages
        turns = add_instructions(history, conversation, answer)
        variables = placeholders.mask(conversation.variables)
        variables |= thinking_variables(self._probe, conversation)

        def run(caps: Capabilities) -> str:
            messages = MessageAdapter(caps, self.style, placeholders).adapt(turns, tools, variables)
            adapted = []
            if caps.renders_tools:
                adapted = [self._tool_adapter.adapt(tool) for tool in tools]
            tools_json = placeholders.mask(tools_as_json(adapted))
            context = template_variables(caps, self._specials, messages, tools_json, variables)
            return run_template(self._template, context)

        caps = self.caps
        if self.thinks and conversation.thinking_enabled is not False:
            caps = replace(caps, result_suffix=AFTER_RESULTS_INSTRUCTION)
        try:
            text = run(caps)
        except TemplateError as error:
            if not tools or isinstance(error, LimitError):
                raise
            # Some templates fail on complex schemas, so describe the tools in a system message.
            text = run(replace(caps, renders_tools=False))

        thinking = None
        if self.style:
            text, thinking = apply_thinking(
                self._probe, text, conversation, has_prefill=bool(prefill), may_call=may_call
            )
        if prefill:
            text += placeholders.mask(prefill.text)
        grammar = self._grammar(conversation, answer)
        return Prompt(placeholders.restore(text), thinking, grammar, self._stop_tokens)

    def _grammar(self, conversation: Conversation, answer: Grammar | None) -> Grammar | None:
        tools, name = _callable_tools(conversation), conversation.tool_name
        if name is not None:
            tools = [tool for tool in tools if tool.name == name]
            if not tools:
                known = ", ".join(tool.name for tool in conversation.tools) or "none"
                cause = "tool_choice names a function that is not among the tools"
                raise TemplateError(cause, f"the tools are: {known}", private=repr(name))
        required = name is not None or conversation.tool_choice == "required"
        if required and not tools:
            raise TemplateError("tool_choice requires a call, but no tools are given", "add tools")
        if answer and not required:
            answer = _answer_grammar(answer, _assistant_prefill(conversation))
            # Once the answer has begun, it is too late for a call.
            if not tools or (answer.prefill and answer.kind == "schema"):
                return answer
        if not tools:
            return None
        grammar = ToolCallGrammar(
            self.caps.call_format, self.style, self._specials, self._marker_tokens
        )
        # A model with no tool training never ends a run of calls, so allow it only one.
        parallel = conversation.parallel_calls and name is None and self.native_tools
        if required:
            return grammar.calls_only([_relax_tool(tool) for tool in tools], parallel)
        if answer:
            either = grammar.calls_or_schema(tools, parallel, _parse_schema(answer))
            return replace(either, greedy=answer.greedy)
        is_constrained = self.caps.call_format.needs_grammar or any(tool.strict for tool in tools)
        return grammar.calls_or_text(tools, parallel) if is_constrained else None


def _flatten_strings(values: Any) -> list[str]:
    if isinstance(values, list | tuple):
        return [text for value in values for text in _flatten_strings(value)]
    return [values] if isinstance(values, str) else []


def _relax_tool(tool: Tool) -> Tool:
    """Drop the keywords that cannot be enforced from a tool's schema, unless it is strict."""
    if tool.strict:
        return tool
    return replace(tool, parameters=relax_schema(tool.parameters, drop_malformed=True))


def _answer_grammar(answer: Grammar, message: Message | None) -> Grammar:
    prefill = message.text if message else ""
    if answer.kind != "schema":
        return replace(answer, prefill=prefill)
    answer = relax_grammar(answer)
    if not prefill:
        return answer
    schema, prefill = align_with_prefill(_parse_schema(answer), prefill)
    return replace(answer, source=json.dumps(schema), prefill=prefill)


def _parse_schema(answer: Grammar) -> Json:
    if answer.kind != "schema":
        hint = "use a JSON schema, which can hold choices as an enum, or leave the tools out"
        raise TemplateError("a grammar cannot be combined with tools", hint)
    try:
        return msgspec.json.decode(answer.source, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise TemplateError("the schema is not valid", "correct it", private=str(error)) from None


def _callable_tools(conversation: Conversation) -> list[Tool]:
    return [] if conversation.tool_choice == "none" else conversation.tools


def _tags_are_text(conversation: Conversation, prompt: Prompt, style: ThinkingStyle) -> bool:
    """Whether thinking tags in the answer are text, not markup.

    They are if a grammar constrains the answer, if the prefill has an opener, or if the
    conversation mentions the closer, so that the answer may quote it.
    """
    if prompt.grammar and not prompt.grammar.free_text:
        return True
    if (prefill := _assistant_prefill(conversation)) and style.opener in prefill.text:
        return True
    inputs = (each for each in conversation.messages if each.role != "assistant")
    return any(style.closer in message.text for message in inputs)


def _assistant_prefill(conversation: Conversation) -> Message | None:
    """The start of an answer that the client wrote, for the model to continue."""
    *earlier, last = conversation.messages
    return last if earlier and last.role == "assistant" and last.text and not last.calls else None
